"""The process behind the head's port, which the GCS and remote drivers share.

It looks at the first bytes of each connection. gRPC is copied to and from the GCS untouched, TLS and all. A remote
driver's connection is handed to its proxy, so no call of a driver passes through here. Whoever has proved the token
may also ask the gateway itself to start a proxy, or to read the history.
"""

import contextlib
import errno
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from obsray.base import layout, system, versions
from obsray.base.layout import ClusterFolder, HeadInfo, NodeInfo
from obsray.runtime.remote.splice import Splice
from obsray.wire import head_port, messages, tls
from obsray.wire.connection import Connection
from obsray.wire.endpoint import Endpoint, name_of, split_host
from obsray.wire.loop import Loop, Timer, report_error
from obsray.wire.messages import control, remote
from obsray.wire.messages.base import Message, Refused
from obsray.wire.ports import listen_at
from obsray.wire.requests import Respond

_SILENCE_SECONDS = 60.0
_PAUSE_SECONDS = 0.05
_BIND_SECONDS = 10.0
_RAYLET_SECONDS = 60.0
_PACKAGE_PARENT = str(Path(__file__).absolute().parents[3])
_BOOT = "import sys; sys.path.append(sys.argv[1]); from obsray.runtime.remote.proxy import main; main()"
_GONE = "the head has no proxy for it any more: its job has ended, or the head was replaced"


class ProxyConfig(msgspec.Struct):
    """What a proxy reads from its standard input."""

    request: remote.StartProxy
    raylet_address: str
    token: str


def handover_address(proxy: str) -> str:
    return system.local_socket_address(f"{proxy}-handover")


def listen(address: str) -> socket.socket:
    """Waits for the gateway of a GCS that has just died to let go of the port."""
    deadline = time.monotonic() + _BIND_SECONDS
    while True:
        try:
            return listen_at(*split_host(address), 4096)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
            time.sleep(_PAUSE_SECONDS)


class Gateway:
    """Sorts connections on its loop. Each request that has to wait gets a thread."""

    def __init__(
        self,
        listener: socket.socket,
        gcs: str,
        folder: ClusterFolder,
        node_id: str,
        head: HeadInfo,
        token: str,
        active: Callable[[], str] | None = None,
    ) -> None:
        """`gcs` is the local socket on which the GCS listens. A standby's `active` names the active head."""
        self._active = active
        self._listener, self._gcs, self._head, self._token = listener, gcs, head, token
        self._node_file = folder.node(node_id) / "node.json"
        self._loop = Loop()
        self._endpoint = Endpoint(self._loop, token, head_port.GATEWAY, node_id)
        self._greeting = head_port.ENCRYPTED if tls.files() else head_port.PLAIN

    def run(self) -> None:
        self._listener.setblocking(False)
        self._listen()
        self._loop.run()

    def _listen(self) -> None:
        self._loop.watch(self._listener.fileno(), self._accept)

    def _accept(self, mask: int) -> None:
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # No descriptor is left.
            self._loop.unwatch(self._listener.fileno())
            self._loop.later(_PAUSE_SECONDS, self._listen)
            return
        sock.setblocking(False)
        timer = self._loop.later(_SILENCE_SECONDS, partial(self._drop, sock))
        self._loop.watch(sock.fileno(), partial(self._sort, sock, timer, bytearray()))

    def _drop(self, sock: socket.socket) -> None:
        self._loop.unwatch(sock.fileno())
        sock.close()

    def _sort(self, sock: socket.socket, timer: Timer, preamble: bytearray, mask: int) -> None:
        try:
            if preamble or sock.recv(1, socket.MSG_PEEK) in (b"", head_port.OPENING[:1]):
                preamble += (data := sock.recv(head_port.PREAMBLE_BYTES - len(preamble)))
                if not data or not head_port.OPENING.startswith(preamble[: len(head_port.OPENING)]):
                    raise ConnectionResetError
                if len(preamble) < head_port.PREAMBLE_BYTES:
                    return
            timer.cancel()
            self._loop.unwatch(sock.fileno())
            if not preamble:
                self._join_to_gcs(sock)
            elif (name := preamble.removeprefix(head_port.OPENING).decode()) == head_port.GATEWAY:
                sock.send(self._greeting, system.SEND_FLAGS)
                self._endpoint.take(sock, self._opened)
            else:
                self._hand_over(sock, name)
        except (OSError, ValueError) as error:
            if not (isinstance(error, BlockingIOError) and timer.callback):
                timer.cancel()
                self._drop(sock)

    def _join_to_gcs(self, sock: socket.socket) -> None:
        with contextlib.ExitStack() as undo:
            inner = undo.enter_context(socket.socket(socket.AF_UNIX))
            inner.setblocking(False)
            inner.connect(self._gcs)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            undo.pop_all()
        Splice(self._loop, sock, inner)

    def _hand_over(self, sock: socket.socket, proxy: str) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            try:
                channel.connect(handover_address(proxy))
            except ConnectionRefusedError:
                self._endpoint.take(sock, lambda connection, _: connection.send(Refused(_GONE)), proxy)
                return
            socket.send_fds(channel, [b"."], [sock.fileno()])
        sock.close()

    def _opened(self, connection: Connection, channel: int) -> None:
        connection.on_ask = self._asked

    def _asked(self, request: Message, answer: Respond) -> None:
        match request:
            case _ if self._active is not None:
                answer(control.Elsewhere(self._active()))
            case control.GetHead():
                why = versions.mismatch(request.obsray_version, request.python_version)
                answer(Refused(why) if why else control.Head(self._head))
            case remote.StartProxy():
                self._on_a_thread(self._run_proxy, request, answer)
            case remote.ReadHistory() | remote.CatchUpHistory():
                self._on_a_thread(self._read_history, request, answer)
            case _:
                answer(Refused(f"the gateway does not take {type(request).__name__}"))

    def _on_a_thread(self, serve: Callable[[Any, Respond], None], request: Message, answer: Respond) -> None:
        def run() -> None:
            try:
                serve(request, answer)
            except OSError as error:
                answer(Refused(f"the head could not do it: {error}"))
            except Exception:
                answer(Refused(f"internal error in the head's gateway: {report_error()}", internal=True))

        threading.Thread(target=run, daemon=True).start()

    def _raylet_address(self) -> str:
        """The port opens before the head's raylet does, and stays open while one that died is replaced."""
        deadline = time.monotonic() + _RAYLET_SECONDS
        while time.monotonic() < deadline:
            node = layout.read_json(self._node_file, NodeInfo)
            if node is not None and node.raylet_address and not node.replacing_raylet:
                with socket.socket(socket.AF_UNIX) as probe:
                    if not probe.connect_ex(system.local_socket_address(name_of(node.raylet_address))):
                        return node.raylet_address
            time.sleep(_PAUSE_SECONDS)
        raise TimeoutError("its raylet has not started")

    def _run_proxy(self, request: remote.StartProxy, answer: Respond) -> None:
        config = msgspec.msgpack.encode(ProxyConfig(request, self._raylet_address(), self._token))
        command = [sys.executable, "-P", "-c", _BOOT, _PACKAGE_PARENT, "obsray-proxy"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:
            assert proxy.stdin is not None and proxy.stdout is not None
            with proxy.stdin:
                proxy.stdin.write(config)
            said = proxy.stdout.read().partition(head_port.OPENING)[2]
            log = self._node_file.with_name("gateway.err")
            answer(
                messages.decode(said)
                if said
                else Refused(f"the driver's proxy did not start: see {log} on the head")
            )

    def _read_history(self, request: remote.ReadHistory | remote.CatchUpHistory, answer: Respond) -> None:
        from obsray.history.readers.remote import answer_for

        answer(answer_for(request, self._head, self._token))

"""A process's place on the network: it listens, and connects to others.

An address is `name@node@host:port`. Within a node, processes meet on Unix sockets, and between nodes on TCP.
"""

import contextlib
import errno
import os
import socket
import weakref
from collections.abc import Callable

from obsray.base import settings, system
from obsray.wire import tls
from obsray.wire.auth import NO_ROOM, Handshake
from obsray.wire.connection import Connection
from obsray.wire.loop import Loop
from obsray.wire.ports import Ports, tcp_socket

CONTROL, CALLS, SIDE_CALLS, BULK = range(4)
"""Channels. A worker's main thread reads CALLS; the others are answered even while it is busy.
BULK carries the bytes of large objects between raylets."""
_HANDSHAKE_SECONDS = 120.0  # the peer's thread may be waiting for the GIL
_PAUSE_SECONDS = 0.2
_ANY = Ports()


def name_of(address: str) -> str:
    return address.partition("@")[0]


def node_of(address: str) -> str:
    return address.split("@", 2)[1]


def split_host(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition("@")[2].rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise ValueError(f"{address!r} is not an address of the form host:port")
    return host.strip("[]"), int(port)


def join_host(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Endpoint:
    """One process's listening sockets and connections. Once its loop runs, only that thread touches it."""

    def __init__(self, loop: Loop, token: str, name: str, node_id: str) -> None:
        self.address = ""
        self._loop = loop
        self._token = token
        self._name = name
        self._node_id = node_id
        self._limit = settings.MAX_FRAME.get()
        self._tls = tls.files()
        self._spare: int | None = None
        """Given up for a moment when no descriptor is left, to tell a peer so."""
        self._no_socket = socket.socket(socket.AF_UNIX)
        self._no_socket.close()
        self._listeners: list[socket.socket] = []
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()

    def listen(self, host: str, on_open: Callable[[Connection, int], object], ports: Ports = _ANY) -> None:
        """`on_open` gets each peer that has proved itself, with the channel that it asked for."""
        remote, local = ports.listen(host), socket.socket(socket.AF_UNIX)
        self._listeners = [local, remote]
        self._spare = os.open(os.devnull, os.O_RDONLY)
        local.bind(system.local_socket_address(self._name))
        self.address = f"{self._name}@{self._node_id}@{join_host(host, remote.getsockname()[1])}"
        for listener in self._listeners:
            listener.listen(4096)
            listener.setblocking(False)
            self._watch(listener, on_open)

    def connect(self, address: str, channel: int = CONTROL) -> Connection:
        """Never waits. A peer that cannot be reached shows as a connection that closes."""
        host, port = split_host(address)
        local = node_of(address) == self._node_id
        handshake = Handshake(self._token, name_of(address), channel)
        try:
            sock = socket.socket(socket.AF_UNIX) if local else tcp_socket(host)
        except OSError as error:
            connection = self._wrap(self._no_socket, handshake, host)
            connection.peer, connection.refused = address, True
            limit = "; raise the hard limit, `ulimit -Hn`" if error.errno == errno.EMFILE else ""
            connection.close(f"process {os.getpid()} cannot open another socket: {error.strerror}{limit}")
            return connection
        sock.setblocking(False)
        try:
            code = sock.connect_ex(
                system.local_socket_address(name_of(address)) if local else (host.encode(), port)
            )
        except socket.gaierror:
            code = errno.EHOSTUNREACH
        connection = self._wrap(sock, handshake, host)
        connection.peer = address
        if code not in (0, errno.EINPROGRESS):
            connection.close(errno.errorcode.get(code))
        return connection

    def take(self, sock: socket.socket, on_open: Callable[[Connection, int], object], name: str = "") -> None:
        """Serve a socket that has been accepted, here or by another process. `name` is whom its peer has called."""
        sock.setblocking(False)
        connection = self._wrap(sock, Handshake(self._token, name or self._name), None)
        timer = self._loop.later(_HANDSHAKE_SECONDS, connection.close)

        def opened(connection: Connection, channel: int) -> None:
            timer.cancel()
            on_open(connection, channel)

        connection.on_open, connection.on_close = opened, timer.cancel

    def disconnect_node(self, node_id: str) -> None:
        for connection in list(self._connections):
            if connection.peer and node_of(connection.peer) == node_id:
                connection.close("its node died")

    def close(self) -> None:
        for listener in self._listeners:
            self._loop.unwatch(listener.fileno())
            listener.close()
        self._drop_spare()
        for connection in list(self._connections):
            connection.close()

    def abandon(self) -> None:
        """In a forked child, whose copies would keep peers from noticing the parent's death."""
        for listener in self._listeners:
            listener.close()
        for connection in list(self._connections):
            connection.abandon()

    def _watch(self, listener: socket.socket, on_open: Callable[[Connection, int], object]) -> None:
        def accept(mask: int) -> None:
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:
                if not self._turn_away(listener):
                    self._loop.unwatch(listener.fileno())
                    self._loop.later(_PAUSE_SECONDS, lambda: self._watch(listener, on_open))
                return
            self.take(sock, on_open)

        self._loop.watch(listener.fileno(), accept)

    def _turn_away(self, listener: socket.socket) -> bool:
        """No descriptor is left. A peer that stayed in the backlog would wait without knowing why."""
        self._drop_spare()
        try:
            with listener.accept()[0] as sock:
                with contextlib.suppress(BlockingIOError):
                    sock.recv(4096, socket.MSG_DONTWAIT)  # Unread bytes would make the close a reset.
                sock.send(NO_ROOM, system.SEND_FLAGS)
            return True
        except OSError:
            return False
        finally:
            with contextlib.suppress(OSError):
                self._spare = os.open(os.devnull, os.O_RDONLY)

    def _drop_spare(self) -> None:
        if self._spare is not None:
            os.close(self._spare)
            self._spare = None

    def _wrap(self, sock: socket.socket, handshake: Handshake, server_host: str | None) -> Connection:
        layer = None
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            layer = tls.Layer(self._tls, server_host) if self._tls else None
        connection = Connection(self._loop, sock, handshake, self._limit, layer)
        self._connections.add(connection)
        return connection

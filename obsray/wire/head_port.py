"""How a machine without a node speaks to the head's one port.

Its connection opens with a preamble in the clear, which names who is wanted: the gateway, or one driver's proxy. TLS
and the proof of the token follow as on any other socket. Whatever opens otherwise is gRPC, for the GCS.
"""

import socket
import time
from typing import Any, Self

from obsray.base import addresses, exceptions, settings, versions
from obsray.base.layout import HeadInfo
from obsray.wire import tls
from obsray.wire.auth import Handshake
from obsray.wire.connection import Connection
from obsray.wire.endpoint import CONTROL, split_host
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Message, Refused
from obsray.wire.messages.control import Elsewhere, GetHead, Head

OPENING = b"\0obsray-remote\0\1"
GATEWAY = "gateway".ljust(16, "-")
"""As long as a proxy's name, which is its worker id."""
PREAMBLE_BYTES = len(OPENING) + len(GATEWAY)
PLAIN, ENCRYPTED = b"obsray, no TLS\n", b"obsray and TLS\n"
"""The gateway's first words, so that a mistake about the port or about TLS can be named."""
LARGEST_FRAME = (1 << 32) - 1
_CONNECT_SECONDS = 15.0
_TAKEOVER_SECONDS = 60.0
_RETRY_SECONDS = 0.5


def _raise_again() -> None:
    raise


class _Broken(exceptions.ConnectionLostError):
    """A request got no answer. Another head may give one."""


class Gateway:
    """A connection to a head's gateway, on which each request waits for its answer. One thread uses it at a time."""

    def __init__(self, address: str, token: str) -> None:
        """Raises `ConnectionError`, with words for the user."""
        self.address, self._token = address, token
        self._host, port = split_host(address)
        self._tls = tls.files()
        try:
            sock = socket.create_connection((self._host, port), _CONNECT_SECONDS)
        except (OSError, UnicodeError) as error:
            raise ConnectionError(
                f"cannot reach {addresses.REMOTE}{address}: {getattr(error, 'strerror', None) or error}. "
                "Check that the head is running, and that its --host and --port can be reached from here"
            ) from None
        try:
            self._greet(sock)
            self._family, self._place = sock.family, sock.getpeername()
        except BaseException:
            sock.close()
            raise
        self._loop = Loop()
        self._loop.on_error = _raise_again
        self._connection = self._wrap(self._loop, sock, GATEWAY, b"")

    @classmethod
    def first_of(cls, address: str, token: str, patience: float = _TAKEOVER_SECONDS) -> tuple[Self, HeadInfo]:
        """The active one of a `ray://` address's heads, if it has this token and these versions.

        If only a standby answers, it may be about to take over, and gets `patience` seconds for that.
        """
        heads, has_standby = addresses.behind_remote(address), False
        if not token:
            raise exceptions.AuthenticationError(
                f"{address} needs the cluster's token. Set {settings.TOKEN.variable} to the head's token"
            )
        deadline = time.monotonic() + patience
        while True:
            faults, untried = [], list(heads)
            for head in untried:
                try:
                    gateway = cls(head, token)
                except ConnectionError as error:
                    faults.append(str(error))
                    continue
                try:
                    answer = gateway.ask(GetHead(versions.OBSRAY, versions.PYTHON), _CONNECT_SECONDS * 4)
                except BaseException as error:
                    gateway.close()
                    if not isinstance(error, _Broken):
                        raise
                    faults.append(str(error))
                    continue
                if isinstance(answer, Head):
                    return gateway, answer.info
                gateway.close()
                assert isinstance(answer, Elsewhere)
                has_standby = True
                faults.append(f"the head at {head} stands by for the one at {answer.address}")
                if answer.address not in untried:
                    untried.append(answer.address)
            if not has_standby or time.monotonic() >= deadline:
                raise ConnectionError("; ".join(faults))
            time.sleep(_RETRY_SECONDS)

    def ask(self, request: Message, timeout: float) -> Any:
        connection = self._connection
        answers: list[Message | None] = []
        connection.ask(request, answers.append)
        timer = self._loop.later(timeout, lambda: connection.close(f"it did not answer in {timeout:g} s"))
        while not answers:
            self._loop.step()
        timer.cancel()
        if isinstance(answer := answers[0], Refused):
            raise ConnectionError(answer.why)
        if answer is not None:
            return answer
        if "token" in (connection.error or ""):
            raise exceptions.AuthenticationError(
                f"the cluster at {self.address} has another token. Set {settings.TOKEN.variable} to the head's token"
            )
        hint = ". Check that the head trusts this machine's certificate" if self._tls else ""
        raise _Broken(
            f"the connection to {self.address} failed: {connection.error or 'it was closed' + hint}"
        )

    def dial(self, loop: Loop, proxy: str) -> Connection:
        """A new connection to a proxy on this head. It never waits, and works after `close` too."""
        sock = socket.socket(self._family)
        sock.setblocking(False)
        sock.connect_ex(self._place)
        return self._wrap(loop, sock, proxy, OPENING + proxy.encode())

    def close(self) -> None:
        self._connection.close()
        self._loop.close()

    def _greet(self, sock: socket.socket) -> None:
        try:
            sock.sendall(OPENING + GATEWAY.encode())
            with sock.makefile("rb") as stream:
                greeting = stream.read(len(PLAIN))
        except OSError:
            greeting = b""
        if not greeting:
            raise ConnectionError(
                f"{self.address} took the connection and gave no answer. If it is a tunnel, check that its far end "
                "reaches a running head. Otherwise, what listens there does not take remote drivers: give the "
                "--port of a head that `obsray start --head` started"
            )
        if greeting not in (PLAIN, ENCRYPTED):
            raise ConnectionError(
                f"what listens at {self.address} does not take remote drivers. Give the --port of a head that "
                "`obsray start --head` started"
            )
        if (greeting == ENCRYPTED) != bool(self._tls):
            there, here = ("has", "Set") if greeting == ENCRYPTED else ("has no", "Unset")
            raise ConnectionError(
                f"the cluster at {self.address} {there} TLS. {here} OBSRAY_TLS_CA, OBSRAY_TLS_CERT and OBSRAY_TLS_KEY"
            )

    def _wrap(self, loop: Loop, sock: socket.socket, name: str, preamble: bytes) -> Connection:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        layer = tls.Layer(self._tls, self._host) if self._tls else None
        return Connection(loop, sock, Handshake(self._token, name, CONTROL), LARGEST_FRAME, layer, preamble)

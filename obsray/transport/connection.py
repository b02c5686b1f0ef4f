"""One authenticated, framed socket. Any thread may send; its loop's thread receives."""

import contextlib
import ctypes
import errno
import itertools
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from obsray.transport import messages, tls
from obsray.transport.auth import Handshake
from obsray.transport.frames import FrameReader, frame
from obsray.transport.loop import READ, WRITE, Loop, libc
from obsray.transport.messages.base import Answer, Ask, Message

_send = libc.send
_send.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int)
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_RECEIVE = 120 << 10  # just under the size from which malloc maps fresh pages

OnAnswer = Callable[[Any], object]
"""Gets the answer, or `None` if the connection ended first."""


def _ignore(*_: object) -> None:
    pass


class Connection:
    def __init__(
        self, loop: Loop, sock: socket.socket, handshake: Handshake, limit: int, layer: tls.Layer | None
    ) -> None:
        self.on_open: Callable[[Connection, int], object] = _ignore
        self.on_message: Callable[[Any], object] = _ignore
        self.on_ask: Callable[[Any, Callable[[Message], None]], object] = _ignore
        self.on_close: Callable[[], object] = _ignore
        self.closed = False
        self.error: str | None = None
        self.peer = ""
        """The other end's address, once it is known."""
        self._loop = loop
        self._sock = sock
        self._fd = sock.fileno()
        self._handshake: Handshake | None = handshake
        self._tls = layer
        self._reader = FrameReader(limit)
        self._lock = threading.RLock()
        self._held: list[bytes] = []  # frames that wait for the handshake, or to be sent together
        self._unsent: deque[bytes | memoryview] = deque()  # what the kernel has had no room for
        self._asked: dict[int, OnAnswer] = {}
        self._numbers = itertools.count(1)
        loop.watch(self._fd, self._on_event)
        if opening := handshake.opening():
            self._write(opening)

    @property
    def authenticated(self) -> bool:
        return self._handshake is None

    @property
    def backlog(self) -> int:
        """Bytes that the kernel has not taken."""
        with self._lock:
            return sum(map(len, self._unsent))

    def send(self, message: Message) -> None:
        """Send now, without waiting. After the connection has ended this does nothing."""
        data = frame(message)
        with self._lock:
            if self._held or self._handshake is not None:
                self._held.append(data)
                self.flush()
            else:
                self._write(data)

    def post(self, message: Message) -> None:
        """Send on the loop's next turn, with whatever else piles up until then."""
        data = frame(message)
        with self._lock:
            if not self._held:
                self._loop.soon(self.flush)
            self._held.append(data)

    def flush(self) -> None:
        with self._lock:
            if self._held and self._handshake is None:
                held, self._held = self._held, []
                self._write(b"".join(held))

    def send_through(self, message: Message) -> None:
        """Return only once the kernel has the message, or the connection has ended."""
        self.send(message)
        while self._unsent and not self.closed:
            poll = select.poll()
            poll.register(self._fd, select.POLLOUT)
            poll.poll(200)
            self._drain()

    def ask(self, message: Message, on_answer: OnAnswer = _ignore) -> None:
        with self._lock:
            if self.closed:
                self._loop.soon(on_answer, None)
                return
            number = next(self._numbers)
            self._asked[number] = on_answer
            self.send(Ask(number, messages.raw(message)))

    def move_to(self, loop: Loop) -> None:
        """From `on_open`: have another loop read this connection."""
        self._loop.unwatch(self._fd)
        self._loop = loop

    def read_pending(self) -> None:
        """On the loop's thread: handle what has already arrived."""
        while not self.closed and self._receive():
            pass

    def hung_up(self) -> bool:
        """Whether the other end has gone, without reading anything."""
        poll = select.poll()
        poll.register(self._fd, select.POLLRDHUP)
        return self.closed or bool(poll.poll(0))

    def close(self, error: str | None = None) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed, self.error = True, error
            self._loop.unwatch(self._fd)
            self._sock.close()
            self._held.clear()
            self._unsent.clear()
        self._loop.soon(self._closed)

    def detach(self) -> socket.socket:
        """Stop reading, and hand over the socket, still open."""
        kept = self._sock.dup()
        self.close()
        return kept

    def abandon(self) -> None:
        """In a forked child: close this copy of the socket, and tell nobody."""
        self.closed = True
        self._lock = threading.RLock()
        self._sock.close()

    def _closed(self) -> None:
        asked, self._asked = self._asked, {}
        self.on_close()
        for on_answer in asked.values():
            on_answer(None)
        self.on_open = self.on_message = self.on_ask = self.on_close = _ignore

    def _write(self, data: bytes) -> None:
        if self.closed:
            return
        if self._tls is not None:
            data = self._tls.wrap(data)
        if not self._unsent:
            sent = _send(self._fd, data, len(data), _SEND_FLAGS)
            if sent == len(data):
                return
            self._unsent.append(memoryview(data)[max(sent, 0) :])
            with contextlib.suppress(FileNotFoundError):  # between two loops
                self._loop.modify(self._fd, READ | WRITE)
        elif data:
            self._unsent.append(data)

    def _drain(self) -> None:
        with self._lock:
            unsent = self._unsent
            while unsent:
                try:
                    sent = self._sock.sendmsg(itertools.islice(unsent, 64), (), _SEND_FLAGS)
                except OSError as error:
                    if error.errno in (errno.EAGAIN, errno.ENOTCONN) and not self.closed:
                        return
                    # What the peer said before it went is still to be read; the reader closes.
                    unsent.clear()
                    break
                while unsent and sent >= len(unsent[0]):
                    sent -= len(unsent.popleft())
                if sent:
                    unsent[0] = memoryview(unsent[0])[sent:]
            if not self.closed:
                self._loop.modify(self._fd, READ)

    def _on_event(self, mask: int) -> None:
        if mask & WRITE:
            self._drain()
        if mask != WRITE:
            self._receive()

    def _receive(self) -> bool:
        try:
            data = self._sock.recv(_RECEIVE)
            if not data:
                self.close()
            elif self._tls is None and self._handshake is None:
                self._deliver(self._reader.feed(data))
            else:
                self._receive_wrapped(data)
        except BlockingIOError:
            return False
        except (OSError, ValueError) as error:
            self.close(str(error))
        return True

    def _receive_wrapped(self, data: bytes) -> None:
        with self._lock:
            if self._tls is not None:
                data = self._tls.unwrap(data)
                self._write(b"")
            handshake = self._handshake
            if handshake is not None:
                self._write(handshake.feed(data))
                if not handshake.done:
                    return
                self._handshake, data = None, handshake.rest
                self.flush()
        found = self._reader.feed(data)
        if handshake is not None:
            loop = self._loop
            self.on_open(self, handshake.channel or 0)
            if self._loop is not loop:
                self._loop.soon(self._arrive, found)
                return
        self._deliver(found)

    def _arrive(self, found: list[Message]) -> None:
        if not self.closed:
            self._loop.watch(self._fd, self._on_event, READ | WRITE)
            self._deliver(found)

    def _deliver(self, found: list[Message]) -> None:
        for message in found:
            try:
                if type(message) is Answer:
                    self._asked.pop(message.number, _ignore)(messages.decode(message.body))
                elif type(message) is Ask:
                    self.on_ask(messages.decode(message.body), self._answerer(message.number))
                else:
                    self.on_message(message)
            except Exception:
                self._loop.on_error()

    def _answerer(self, number: int) -> Callable[[Message], None]:
        return lambda answer: self.send(Answer(number, messages.raw(answer)))

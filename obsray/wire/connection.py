"""One authenticated, framed socket. Any thread may send; its loop's thread receives."""

import ctypes
import errno
import itertools
import os
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from obsray.base import system
from obsray.wire import messages, tls
from obsray.wire.auth import Handshake, NoRoom
from obsray.wire.frames import FrameReader, Unframed, frame, too_large
from obsray.wire.loop import READ, RECEIVE_BYTES, WRITE, Loop, report_error
from obsray.wire.messages.base import Answer, Ask, Message, Refused
from obsray.wire.requests import OnAnswer, Requests, Respond, answer_to, ignore

_send = system.libc.send
_MOST_AT_ONCE = 1 << 30
"""Declared argument types would double what a call of `_send` costs. Without them, a length must fit an `int`."""
_recv = ctypes.PyDLL(None, use_errno=True).recv
_SEND_FLAGS = system.SEND_FLAGS
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_CUT_SHORT = "a signal's handler raised in the middle of a write"


class DirectWrite:
    """A frame that one thread writes, without any lock, unless the connection's own thread gets to it first."""

    __slots__ = ("_fd", "_sent", "connection", "data")

    def __init__(self, connection: "Connection", data: bytes) -> None:
        self.connection, self.data = connection, data
        self._fd = ctypes.c_int(connection.fd)
        self._sent: list[int] = []

    def attempt(self) -> bool:
        """Whether the kernel took it all."""
        size = len(data := self.data)
        # One call that holds the GIL and runs no Python code: it both writes and notes how much, or does neither.
        self._sent.extend(
            itertools.starmap(_send, ((self._fd, data, min(size, _MOST_AT_ONCE), _SEND_FLAGS),))
        )
        return self._sent[0] == size

    def stop(self) -> bool:
        """On the connection's thread, before it writes anything else. If the frame was begun, this ends it."""
        self._fd.value = -1
        if not self._sent or self._sent[0] <= 0:
            return False
        if rest := self.data[self._sent[0] :]:
            self.connection.send_frame(rest)
        return True


class DirectExchange(DirectWrite):
    """A `DirectWrite` whose answer may also be read by another thread than the connection's own."""

    __slots__ = ("_buffer", "_received")

    _received: list[int]

    def __init__(self, connection: "Connection", data: bytes) -> None:
        self.connection, self.data = connection, data
        self._fd = ctypes.c_int(connection.fd)
        self._sent = []
        self._buffer: Any = None

    @property
    def stopped(self) -> bool:
        return self._fd.value < 0

    def mute(self) -> None:
        """Keep the socket from waking the connection's loop, until that calls `watch_again`."""
        system.change_events(self.connection.loop.poller, self._fd, 0)

    def begin_reading(self, buffer: Any) -> bool:
        """False if that has been tried before, or the next bytes would not be the start of the answer."""
        if self._buffer is not None or self._sent != [len(self.data)] or not self.connection.between_frames:
            return False
        self._received = []
        self._buffer = buffer
        return True

    def read(self) -> bytes:
        """What has arrived, unless `stop` came first. It does not wait, and must give bytes only once."""
        buffer, received = self._buffer, self._received
        received.extend(itertools.starmap(_recv, ((self._fd, buffer, RECEIVE_BYTES, _DONT_WAIT),)))
        data: bytes = buffer[: received[-1]] if received[-1] > 0 else b""
        return data

    def hand_back(self) -> None:
        """After `stop`: have the connection handle whatever was read."""
        if self._buffer is not None and self._received and self._received[-1] > 0:
            self.connection.feed(self._buffer[: self._received[-1]])


class Connection:
    """A socket's state: the handshake, what waits to be written, and the requests that await an answer."""

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        handshake: Handshake,
        limit: int,
        layer: tls.Layer | None,
        preamble: bytes = b"",
    ) -> None:
        """`preamble` is sent first, outside TLS."""
        self.on_open: Callable[[Connection, int], object] = ignore
        self.on_message: Callable[[Any], object] = ignore
        self.on_ask: Callable[[Any, Respond], object] = ignore
        self.on_close: Callable[[], object] = ignore
        self.closed = False
        self.error: str | None = None
        self.was_cut = False
        """It crossed the network and broke, so the other end may live and lack what was sent."""
        self.refused = False
        """It never opened, because one end had no file descriptor left."""
        self.limit = limit
        self.backlog = 0
        """Bytes that the kernel has not taken."""
        self.peer = ""
        """The other end's address, once it is known."""
        self.loop = self._writer = loop
        self._sock = sock
        self.fd = sock.fileno()
        self._handshake: Handshake | None = handshake
        self._tls = layer
        self._reader: FrameReader | Unframed = FrameReader(limit)
        self._lock = threading.RLock()
        self._held: list[bytes] = []  # frames that wait for the handshake, or to be sent together
        self._unsent: deque[bytes | memoryview] = deque()  # what the kernel has had no room for
        self._on_drained: list[Callable[[], object]] = []
        self._requests = Requests(self.send)
        if self.fd < 0:
            return
        loop.watch(self.fd, self._on_event)
        if preamble:
            self._unsent.append(preamble)
            self.backlog = len(preamble)
            self._watch_for_room(True)
        if opening := handshake.opening():
            self._write(opening)

    @property
    def idle(self) -> bool:
        """Whether a frame could go to the kernel now, as it is."""
        return not (self._held or self._unsent or self._tls or self._handshake or self.closed)

    @property
    def is_delivered(self) -> bool:
        """Whether the other end could read all that has been sent, even if this process were killed now."""
        return not (self.backlog or system.unacknowledged_bytes(self._sock))

    @property
    def between_frames(self) -> bool:
        return self._reader.between_frames

    def send(self, message: Message) -> None:
        """Send now, without waiting. After the connection has ended this does nothing."""
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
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
                self.loop.soon(self.flush)
            self._held.append(data)

    def flush(self) -> None:
        with self._lock:
            if self._held and self._handshake is None:
                held, self._held = self._held, []
                self._write(b"".join(held))

    def wait_until_sent(self, patience: float | None = None) -> None:
        """Until the kernel has everything, the connection ends, or the peer has read nothing for `patience` seconds."""
        while self._unsent and not self.closed:
            poll = select.poll()
            poll.register(self.fd, select.POLLOUT)
            if not poll.poll(1000 * (patience or 0.2)) and patience is not None:
                return
            with self._lock:
                self._drain()

    def when_sent(self, then: Callable[[], object]) -> None:
        """Call `then`, on any thread, once the kernel has everything or the connection has ended."""
        with self._lock:
            self._on_drained.append(then)
            if not self._unsent and not self._held:
                self._drained()

    def ask(self, message: Message, on_answer: OnAnswer = ignore) -> None:
        with self._lock:
            if self.closed:
                self.loop.soon(on_answer, None)
            else:
                self._requests.ask(message, on_answer)

    def move_to(self, loop: Loop) -> None:
        """From `on_open`: have another loop read this connection. This one goes on writing what has to wait."""
        self.loop.unwatch(self.fd)
        self.loop = loop

    def read_unframed(
        self, on_readable: Callable[[], object], on_decrypted: Callable[[bytes], object]
    ) -> None:
        """From `on_open`: the peer sends bare bytes. Without TLS, the caller reads them from `fd` itself."""

        def on_event(mask: int) -> None:
            if mask & WRITE:
                self._on_room(mask)
            if mask != WRITE:
                on_readable()

        self._reader = Unframed(on_decrypted)
        if self._tls is None:
            self.loop.unwatch(self.fd)
            self.loop.watch(self.fd, on_event, READ | WRITE if self._unsent else READ)

    def read_pending(self) -> None:
        """On the loop's thread: handle what has already arrived."""
        while not self.closed and self._receive():
            pass

    def feed(self, data: bytes) -> None:
        """On the loop's thread: handle bytes that another thread has read from the socket."""
        try:
            self._deliver(self._reader.feed(data))
        except ValueError as error:
            self.close(str(error))

    def watch_again(self) -> None:
        """On the loop's thread, after `DirectExchange.mute`."""
        if not self.closed:
            self._watch_for_room(bool(self._unsent))

    def hung_up(self) -> bool:
        """Whether the other end has gone, without reading anything."""
        poll = select.poll()
        poll.register(self.fd, system.PEER_HUNG_UP)
        return self.closed or bool(poll.poll(0))

    def ends(self) -> tuple[tuple[str, int], tuple[str, int]] | None:
        """This end's IP address and port, and the other's. `None` if the connection has broken."""
        try:
            own, other = self._sock.getsockname(), self._sock.getpeername()
        except OSError:
            return None
        return (own[0].removeprefix("::ffff:"), own[1]), (other[0].removeprefix("::ffff:"), other[1])

    def close(self, error: str | None = None) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed, self.error = True, error
            # A write may have taken the socket's error, and left the reader a plain end.
            self.was_cut = self._sock.family != socket.AF_UNIX and (
                error is not None or not self.is_delivered
            )
            self.loop.unwatch(self.fd)
            self._writer.unwatch(self.fd)
            self._sock.close()
            self._held.clear()
            self._drained()
        self.loop.soon(self._closed)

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
        self.on_close()
        self._requests.fail_all()
        self.on_open = self.on_message = self.on_ask = self.on_close = ignore

    def _write(self, data: bytes) -> None:
        if self.closed:
            return
        try:
            if self._tls is not None:
                data = self._tls.wrap(data)
            size = len(data)
            if self._unsent:
                self._unsent.append(data)
                self.backlog += size
            elif (sent := _send(self.fd, data, size if size < _MOST_AT_ONCE else 0, _SEND_FLAGS)) != size:
                self._unsent.append(memoryview(data)[max(sent, 0) :])
                self.backlog = len(self._unsent[0])
                self._watch_for_room(True)
            elif self._on_drained and not self._held:
                self._drained()
        except BaseException:
            self.close(_CUT_SHORT)
            raise

    def _watch_for_room(self, wanted: bool) -> None:
        if self._writer is self.loop:
            self.loop.modify(self.fd, READ | WRITE if wanted else READ)
        elif wanted:
            self._writer.watch(self.fd, self._on_room, WRITE)
        else:
            self._writer.unwatch(self.fd)

    def _drain(self) -> None:
        unsent = self._unsent
        if not unsent:
            return
        while unsent:
            try:
                sent = self._sock.sendmsg(itertools.islice(unsent, 64), (), _SEND_FLAGS)
                self.backlog -= sent
                while unsent and sent >= len(unsent[0]):
                    sent -= len(unsent.popleft())
                if sent:
                    unsent[0] = memoryview(unsent[0])[sent:]
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.ENOTCONN):
                    return
                break  # What the peer said before it went is still to be read; the reader closes.
            except BaseException:
                self.close(_CUT_SHORT)
                raise
        self._watch_for_room(False)
        self._drained()

    def _drained(self) -> None:
        self._unsent.clear()
        self.backlog = 0
        while self._on_drained:
            self._on_drained.pop(0)()

    def _on_room(self, mask: int) -> None:
        # Whoever holds the lock may have been stopped by a finalizer that waits for this very thread.
        if self._lock.acquire(blocking=False):
            try:
                self._drain()
            finally:
                self._lock.release()

    def _on_event(self, mask: int) -> None:
        if mask & WRITE:
            self._on_room(mask)
        if mask != WRITE:
            self._receive()

    def _receive(self) -> bool:
        try:
            count = _recv(self.fd, buffer := self.loop.buffer, RECEIVE_BYTES, _DONT_WAIT)
            if count < 0:
                if (code := ctypes.get_errno()) in (errno.EAGAIN, errno.EINTR):
                    return False
                raise OSError(code, os.strerror(code))
            if not count:
                self.close()
            elif self._tls is None and self._handshake is None:
                self._deliver(self._reader.feed(buffer[:count]))
            else:
                self._receive_wrapped(buffer[:count])
        except (OSError, ValueError) as error:
            self.refused = isinstance(error, NoRoom)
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
            loop = self.loop
            self.on_open(self, handshake.channel or 0)
            if self.loop is not loop:
                self.loop.soon(self._arrive, found)
                return
        self._deliver(found)

    def _arrive(self, found: list[Message]) -> None:
        if not self.closed:
            self.loop.watch(self.fd, self._on_event)
            self._deliver(found)

    def _deliver(self, found: list[Message]) -> None:
        for message in found:
            if type(message) is Ask:
                self._serve(messages.decode(message.body), partial(self._answer, message.number))
                continue
            handler: Callable[[Any], object] = self.on_message
            if type(message) is Answer:
                handler = partial(self._requests.answered, message.number)
                message = messages.decode(message.body)
            try:
                handler(message)
            except Exception:
                self.loop.on_error()

    def _serve(self, request: Message, answer: Respond) -> None:
        try:
            self.on_ask(request, answer)
        except Exception:
            answer(Refused(f"internal error in process {os.getpid()}: {report_error()}", internal=True))

    def _answer(self, number: int, answer: Message) -> None:
        data = frame(answer_to(number, answer))
        if (why := too_large(data, self.limit, "the answer")) is not None:
            data = frame(answer_to(number, Refused(why, internal=True)))
        self.send_frame(data)

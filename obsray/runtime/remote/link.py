"""What joins a remote driver and its proxy: messages and requests, over whichever connection there is."""

import ipaddress
from collections.abc import Callable
from functools import partial
from typing import Any

from obsray.wire import messages
from obsray.wire.connection import Connection, DirectWrite
from obsray.wire.frames import frame
from obsray.wire.head_port import LARGEST_FRAME
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Answer, Ask, Message, Refused
from obsray.wire.messages.remote import Route, Segment
from obsray.wire.requests import OnAnswer, Requests, Respond, answer_to, ignore
from obsray.wire.resumable import SEGMENT_BYTES, Resumable

TICK_SECONDS = 1.0
PATIENCE_SECONDS = 5.0
"""After this much silence, a connection counts as broken although it has not closed."""


def is_direct(route: Route, own: tuple[str, int], other: tuple[str, int]) -> bool:
    """Whether the driver's machine itself is the other end of a connection that has these ends on the head.

    A tunnel changes both addresses, and NAT on one side changes one. `ssh -L` may repeat a loopback destination.
    """
    return route.source == other or (
        route.destination == own and not ipaddress.ip_address(own[0]).is_loopback
    )


class Link:
    """Either end. It belongs to its loop's thread, but any thread may call `direct_write`."""

    def __init__(self, loop: Loop) -> None:
        self.handlers: dict[type, Callable[[Any], object]] = {}
        self.servers: dict[type, Callable[[Any, Respond], object]] = {}
        self.on_change: Callable[[], object] = ignore
        """`is_up` has changed."""
        self.connection: Connection | None = None
        self.is_up = self.closed = False
        self.silence = 0.0
        """Seconds since the other end was heard. Counted in ticks, so a pause of this process adds nothing."""
        self.stream = Resumable(LARGEST_FRAME)
        self._loop = loop
        self._requests = Requests(self.send)

    def attach(self, connection: Connection) -> None:
        """Go on over this connection, in place of any other."""
        before, self.connection = self.connection, connection
        if before is not None:
            before.close()
        connection.on_message = self._receive
        connection.on_close = partial(self._connection_closed, connection)
        for segment in self.stream.opening():
            connection.send_frame(segment)

    def send(self, message: Message) -> None:
        """At the end of the loop's step, with whatever else piles up until then."""
        if not self.closed:
            if not (queued := self.stream.queued):
                self._loop.soon(self.flush)
            queued.append(frame(message))

    def ask(self, request: Message, on_answer: OnAnswer = ignore) -> None:
        """`on_answer` gets `None` if the link is closed first. A broken connection only delays the answer."""
        if self.closed:
            self._loop.soon(on_answer, None)
        else:
            self._requests.ask(request, on_answer)

    def direct_write(self, message: Message) -> DirectWrite | None:
        """For the caller's thread to send. If it does, `stream.keep` must get the data before anything else is sent."""
        if (connection := self.connection) is None or self.stream.queued:
            return None
        data = frame(message)
        return DirectWrite(connection, self.stream.draft(data)) if len(data) <= SEGMENT_BYTES else None

    def flush(self) -> None:
        for segment in self.stream.cut():
            if self.connection is not None:
                self.connection.send_frame(segment)

    def tick(self) -> None:
        self.silence += TICK_SECONDS
        if self.connection is not None:
            self.connection.send_frame(self.stream.heartbeat())
        if self.silence > PATIENCE_SECONDS:
            self.set_up(False)

    def close(self) -> None:
        self.closed, self.is_up = True, False
        if self.connection is not None:
            self.connection.close()
        self.connection, self.stream = None, Resumable(0)
        self._requests.fail_all()

    def set_up(self, is_up: bool) -> None:
        if self.is_up != is_up and not self.closed:
            self.is_up = is_up
            self.on_change()

    def _connection_closed(self, connection: Connection) -> None:
        if self.connection is connection:
            self.connection = None
            self.set_up(False)

    def _receive(self, segment: Segment | Refused) -> None:
        if self.closed:
            return
        if type(segment) is not Segment:
            self.handlers[Refused](segment)
            return
        if not self.is_up:
            self.set_up(True)
        self.silence = 0.0
        for message in self.stream.receive(segment):
            try:
                if type(message) is Ask:
                    request = messages.decode(message.body)
                    self.servers[type(request)](request, partial(self._answer, message.number))
                elif type(message) is Answer:
                    self._requests.answered(message.number, messages.decode(message.body))
                else:
                    self.handlers[type(message)](message)
            except Exception:
                self._loop.on_error()  # That ends the session. The messages that follow may be its goodbye.
        if self.stream.owes_report and self.connection is not None:
            self.connection.send_frame(self.stream.heartbeat())

    def _answer(self, number: int, answer: Message | None) -> None:
        self.send(answer_to(number, answer or Refused("the driver's proxy got no answer", internal=True)))

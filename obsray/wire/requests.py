"""The one way to send a request and match its answer, over a socket, a gRPC stream or a simulated network.

The asker wraps a request in an `Ask` with a number, and the other side returns an `Answer` with the same number.
Nothing here does I/O or reads a clock: the caller hands in the functions that send and that wait.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import msgspec

from obsray.base.tables import Index
from obsray.wire import messages
from obsray.wire.messages.base import Answer, Ask, Message

OnAnswer = Callable[[Any], object]
"""Gets the answer, or `None` if the connection ended first."""
Respond = Callable[[Message], None]
"""Sends the answer to one request. The code that serves the request calls it once."""

_ASK_AGAIN_SECONDS = 0.5


def ignore(*_: object) -> None:
    """The handler for an answer or a message that nobody needs."""


def answer_to(number: int, answer: Message) -> Answer:
    return Answer(number, messages.raw(answer))


class Requests:
    """The requests that one side has sent and that have no answer yet. It takes no lock, so one thread asks at a time.

    When the connection ends, its owner calls `fail_all`, or opens another and calls `send_again`.
    """

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._numbers = itertools.count(1)
        self._unanswered: dict[int, tuple[Ask, OnAnswer, Hashable]] = {}
        self._by_asker: Index[Hashable, int] = Index()

    def ask(
        self, request: Message | msgspec.Raw, on_answer: OnAnswer = ignore, asker: Hashable = None
    ) -> int:
        """Returns the request's number. Name an `asker` if `forget` may drop the request."""
        ask = Ask(next(self._numbers), messages.raw(request) if isinstance(request, Message) else request)
        self._unanswered[ask.number] = (ask, on_answer, asker)
        if asker is not None:
            self._by_asker.add(asker, ask.number)
        self._send(ask)
        return ask.number

    def answered(self, number: int, answer: Message | None) -> None:
        """Only the first answer to a request counts."""
        _, on_answer, asker = self._unanswered.pop(number, (None, ignore, None))
        if asker is not None:
            self._by_asker.discard(asker, number)
        on_answer(answer)

    def send_again(self) -> None:
        for ask, _, _ in self._unanswered.values():
            self._send(ask)

    def fail_all(self) -> None:
        self._send = ignore
        for number in list(self._unanswered):
            self.answered(number, None)

    def forget(self, asker: Hashable) -> None:
        for number in self._by_asker.pop(asker, ()):
            del self._unanswered[number]


class Peer(Protocol):
    def ask(self, request: Message, on_answer: OnAnswer, /) -> object: ...


def insist(
    connect: Callable[[], Peer | None],
    later: Callable[[float, Callable[[], object]], object],
    request: Message,
    on_answer: OnAnswer,
    needed: Callable[[], bool] = lambda: True,
) -> None:
    """Ask again on a new connection whenever one breaks, for as long as the request is `needed`.

    `connect` returns `None` for a peer that is dead, and then `on_answer` gets `None`.
    """

    def answered(answer: Message | None) -> None:
        if answer is not None:
            on_answer(answer)
        elif needed():
            later(_ASK_AGAIN_SECONDS, lambda: insist(connect, later, request, on_answer, needed))

    if (peer := connect()) is None:
        on_answer(None)
    else:
        peer.ask(request, answered)

"""Requests to the GCS, kept until they are answered and sent again on each new session. No I/O."""

import itertools
from collections.abc import Callable, Hashable

import msgspec

from obsray.wire import messages
from obsray.wire.messages.base import Answer, Message
from obsray.wire.messages.cluster import Relayed

OnAnswer = Callable[[Message], object]


class Outbox:
    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._numbers = itertools.count(1)
        self._unanswered: dict[int, tuple[Relayed, OnAnswer | None, Hashable]] = {}
        self._watches: dict[Hashable, set[int]] = {}

    def ask(
        self, request: Message | msgspec.Raw, on_answer: OnAnswer | None = None, watcher: Hashable = None
    ) -> None:
        """A request with a `watcher` changes nothing, and is forgotten if the watcher goes."""
        body = messages.raw(request) if isinstance(request, Message) else request
        relayed = Relayed(next(self._numbers), body)
        self._unanswered[relayed.number] = (relayed, on_answer, watcher)
        if watcher is not None:
            self._watches.setdefault(watcher, set()).add(relayed.number)
        self._send(relayed)

    def answered(self, answer: Answer) -> None:
        _, on_answer, watcher = self._unanswered.pop(answer.number, (None, None, None))
        if watcher is not None:
            self._watches[watcher].discard(answer.number)
        if on_answer is not None:
            on_answer(messages.decode(answer.body))

    def send_again(self) -> None:
        for relayed, _, _ in self._unanswered.values():
            self._send(relayed)

    def forget(self, watcher: Hashable) -> None:
        for number in self._watches.pop(watcher, ()):
            del self._unanswered[number]

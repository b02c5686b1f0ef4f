"""Spreading calls over a fixed set of actors."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import obsray

Call = Callable[[Any, Any], Any]


class ActorPool:
    """`fn(actor, value)` makes one call and returns its reference. Each actor has one call at a time."""

    def __init__(self, actors: Iterable[Any]) -> None:
        self._idle = list(actors)
        self._busy: dict[Any, Any] = {}
        self._unclaimed: dict[Any, None] = {}
        """References whose results have not been taken, in the order submitted."""
        self._queued: collections.deque[tuple[Call, Any]] = collections.deque()

    def map(self, fn: Call, values: Iterable[Any]) -> Iterator[Any]:
        return self._map(fn, values, self.get_next)

    def map_unordered(self, fn: Call, values: Iterable[Any]) -> Iterator[Any]:
        return self._map(fn, values, self.get_next_unordered)

    def submit(self, fn: Call, value: Any) -> None:
        self._queued.append((fn, value))
        self._dispatch()

    def has_next(self) -> bool:
        return bool(self._unclaimed)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """The result of the earliest submission. With `ignore_if_timedout`, a late one is given up."""
        return self._claim(self._outstanding()[:1], timeout, ignore_if_timedout)

    def get_next_unordered(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        return self._claim(self._outstanding(), timeout, ignore_if_timedout)

    def has_free(self) -> bool:
        return bool(self._idle) and not self._queued

    def pop_idle(self) -> Any:
        return self._idle.pop() if self.has_free() else None

    def push(self, actor: Any) -> None:
        if actor in self._idle or actor in self._busy.values():
            raise ValueError("the actor is already in this pool")
        self._idle.append(actor)
        self._dispatch()

    def _map(self, fn: Call, values: Iterable[Any], take: Callable[[], Any]) -> Iterator[Any]:
        while self._unclaimed:
            with contextlib.suppress(Exception):  # results of earlier submissions are not this map's
                self.get_next(0, ignore_if_timedout=True)
        for value in values:
            self.submit(fn, value)

        def results() -> Iterator[Any]:
            while self.has_next():
                yield take()

        return results()

    def _outstanding(self) -> list[Any]:
        if not self._unclaimed:
            raise StopIteration("there are no more results")
        return list(self._unclaimed)

    def _claim(self, refs: list[Any], timeout: float | None, give_up: bool) -> Any:
        ready, _ = obsray.wait(refs, timeout=timeout)
        if ready or give_up:
            ref = (ready or refs)[0]
            del self._unclaimed[ref]
            self._idle.append(self._busy.pop(ref))
            self._dispatch()
        if not ready:
            raise TimeoutError(
                f"no result within {timeout} s" + ("; the call has been given up" if give_up else "")
            )
        return obsray.get(ready[0])

    def _dispatch(self) -> None:
        while self._idle and self._queued:
            fn, value = self._queued.popleft()
            ref = fn(self._idle[-1], value)
            self._busy[ref], self._unclaimed[ref] = self._idle.pop(), None

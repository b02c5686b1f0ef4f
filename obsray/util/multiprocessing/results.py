"""What a pool's methods return. Work is done in chunks, and each chunk has a future."""

import collections
import contextvars
import itertools
import logging
import math
import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

Function = Callable[..., Any]


class AsyncResult:
    """The result of `apply_async` or `map_async`. It is ready once its callback has returned."""

    def __init__(
        self,
        chunks: list[Future[list[Any]]],
        single: bool,
        callback: Function | None,
        error_callback: Function | None,
    ) -> None:
        self._chunks, self._single, self._callbacks = chunks, single, (error_callback, callback)
        self._ended = itertools.count(1)
        self._ready = threading.Event()
        self._succeeded, self._value = False, None
        for chunk in chunks:
            chunk.add_done_callback(self._chunk_ended)
        if not chunks:
            self._finish()

    def _chunk_ended(self, _: object) -> None:
        if next(self._ended) == len(self._chunks):
            self._finish()

    def _finish(self) -> None:
        value: Any
        try:
            values = [each for chunk in self._chunks for each in _values_of(chunk)]
            self._succeeded, value = True, values[0] if self._single else values
        except Exception as error:
            value = error
        self._value = value
        try:
            if (callback := self._callbacks[self._succeeded]) is not None:
                callback(value)
        except Exception:
            logging.getLogger(__name__).exception("A pool's callback failed")
        self._ready.set()

    def ready(self) -> bool:
        return self._ready.is_set()

    def successful(self) -> bool:
        if not self.ready():
            raise ValueError("the result is not ready yet")
        return self._succeeded

    def wait(self, timeout: float | None = None) -> None:
        self._ready.wait(timeout)

    def get(self, timeout: float | None = None) -> Any:
        if not self._ready.wait(timeout):
            raise multiprocessing.TimeoutError
        if not self._succeeded:
            raise self._value  # type: ignore[misc]
        return self._value


def _values_of(chunk: Future[list[Any]]) -> list[Any]:
    if chunk.cancelled():
        raise ValueError("the pool was terminated before this call began")
    return chunk.result()


class Feeder:
    """Starts the chunks of one `imap`, only a few ahead of its reader. Any thread may use it.

    It reads the input in a daemon thread, because the input may wait for results. It is in `unfinished` until
    the input ends.
    """

    def __init__(
        self,
        start_next: Callable[[], Future[list[Any]] | None],
        ahead: int,
        ordered: bool,
        unfinished: "set[Feeder]",
    ) -> None:
        self._ahead: float = ahead
        self._ordered, self._unfinished = ordered, unfinished
        self._changed = threading.Condition()
        self._untaken, self._ended = 0, False
        self._chunks: collections.deque[Future[list[Any]]] = collections.deque()
        unfinished.add(self)
        run = contextvars.copy_context().run
        threading.Thread(None, run, "pool-input", (self._feed, start_next), daemon=True).start()

    def _feed(self, start_next: Callable[[], Future[list[Any]] | None]) -> None:
        try:
            while self._wait_for_room() and (chunk := start_next()) is not None:
                self._add(chunk)
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._untaken < self._ahead)
            return not self._ended

    def _add(self, chunk: Future[list[Any]]) -> None:
        with self._changed:
            if not self._ended:
                self._untaken += 1
                if self._ordered:
                    self._chunks.append(chunk)
                chunk.add_done_callback(self._chunk_ended)

    def _chunk_ended(self, chunk: Future[list[Any]]) -> None:
        with self._changed:
            if not self._ordered:
                self._chunks.append(chunk)
            self._changed.notify_all()

    def _end(self, error: BaseException | None) -> None:
        with self._changed:
            if error is not None:  # The reader gets this in its turn, and then the end.
                failed: Future[list[Any]] = Future()
                failed.set_exception(error)
                self._add(failed)
            self._ended = True
            self._unfinished.discard(self)
            self._changed.notify_all()

    def stop(self) -> None:
        self._end(ValueError("the pool was terminated before all of the input was read"))

    def start_all(self) -> None:
        with self._changed:
            self._ahead = math.inf
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended)

    def take(self, timeout: float | None) -> Future[list[Any]] | None:
        """The next chunk that has ended, or `None` after the last."""

        def is_known() -> bool:
            return self._chunks[0].done() if self._chunks else self._ended and not self._untaken

        with self._changed:
            if not self._changed.wait_for(is_known, timeout):
                raise multiprocessing.TimeoutError
            if not self._chunks:
                return None
            self._untaken -= 1
            self._changed.notify_all()
            return self._chunks.popleft()


class IMapIterator:
    """The results of `imap` or `imap_unordered`, for one thread to read. It keeps its pool alive."""

    def __init__(self, feeder: Feeder, pool: object) -> None:
        self._feeder, self._pool = feeder, pool
        self._values: list[Any] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.next()

    def next(self, timeout: float | None = None) -> Any:
        while not self._values:
            if (chunk := self._feeder.take(timeout)) is None:
                raise StopIteration
            self._values = _values_of(chunk)[::-1]
        return self._values.pop()

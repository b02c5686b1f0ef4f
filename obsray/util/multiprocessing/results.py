"""What a pool's methods return. Work is done in chunks, and each chunk has a future."""

import itertools
import logging
import multiprocessing
import queue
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


class IMapIterator:
    """The results of `imap` or `imap_unordered`. Its input is read only a few chunks ahead of its reader."""

    def __init__(self, start_next: Callable[[], Future[list[Any]] | None], ahead: int, ordered: bool) -> None:
        self.start_next, self._ordered = start_next, ordered
        self._started: dict[Future[list[Any]], None] = {}
        self._ended: queue.SimpleQueue[Future[list[Any]]] = queue.SimpleQueue()
        self._values: list[Any] = []
        while len(self._started) < ahead and self.start_one():
            pass

    def start_one(self) -> bool:
        if (chunk := self.start_next()) is not None:
            self._started[chunk] = None
            if not self._ordered:
                chunk.add_done_callback(self._ended.put)
        return chunk is not None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.next()

    def next(self, timeout: float | None = None) -> Any:
        while not self._values:
            if not self._started:
                raise StopIteration
            ended = self._ended
            if self._ordered:
                ended = queue.SimpleQueue()
                next(iter(self._started)).add_done_callback(ended.put)
            try:
                chunk = ended.get(timeout=timeout)
            except queue.Empty:
                raise multiprocessing.TimeoutError from None
            del self._started[chunk]
            self.start_one()
            self._values = _values_of(chunk)[::-1]
        return self._values.pop()

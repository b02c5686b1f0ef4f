"""A pool whose processes are actors."""

import contextlib
import contextvars
import functools
import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Self

import obsray
from obsray.base import exceptions
from obsray.util.copies import Copied
from obsray.util.helpers import name_of
from obsray.util.multiprocessing.results import AsyncResult, Feeder, Function, IMapIterator

Call = tuple[tuple[Any, ...], Mapping[str, Any]]


class PoolActor:
    def __init__(self, initializer: Function | None, initargs: tuple[Any, ...]) -> None:
        if initializer is not None:
            initializer(*initargs)

    def run(self, function: Function, calls: list[Call]) -> Copied:
        return Copied([function(*args, **kwargs) for args, kwargs in calls])


class _Actors:
    """A pool's actors. Each has a daemon thread here, which takes the next chunk and waits for its result."""

    def __init__(self, start_actor: Callable[[], Any], count: int, chunks_each: int | None) -> None:
        self._start_actor, self._chunks_each = start_actor, chunks_each
        self._work: queue.SimpleQueue[tuple[Future[list[Any]], Callable[[Any], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._lock = threading.Lock()
        self._handles = [start_actor() for _ in range(count)]
        self.terminated = False
        self.feeders: set[Feeder] = set()
        self.threads = [
            threading.Thread(None, self._serve, "pool", (index,), daemon=True) for index in range(count)
        ]
        for thread in self.threads:
            thread.start()

    def submit(self, function: Any, label: str, calls: list[Call]) -> Future[list[Any]]:
        def run(actor: Any) -> Any:
            return obsray.get(actor.run.options(name=label).remote(code, arguments))

        chunk: Future[list[Any]] = Future()
        try:  # The chunk may wait for an actor, and meanwhile the caller may change what it gave.
            code = function if isinstance(function, obsray.ObjectRef) else obsray.put(Copied(function))
            arguments = obsray.put(Copied(calls))
        except Exception as error:
            chunk.set_exception(error)
            return chunk
        caller = contextvars.copy_context()  # The calls are children of whatever task or span gave the work.
        self._work.put((chunk, lambda actor: caller.run(run, actor)))
        return chunk

    def _serve(self, index: int) -> None:
        done = 0
        while (work := self._work.get()) is not None:
            chunk, run = work
            if self.terminated:
                chunk.cancel()
                continue
            try:
                if done == self._chunks_each or self._handles[index] is None:
                    self._replace(index)
                    done = 0
                done += 1
                chunk.set_result(run(self._handles[index]))
            except Exception as error:
                if isinstance(error, exceptions.RayError) and not isinstance(error, exceptions.RayTaskError):
                    self._handles[index] = None
                chunk.set_exception(error)
            del work, chunk, run
        self._handles[index] = None  # With its last handle dropped, the actor exits in order.

    def _replace(self, index: int) -> None:
        with self._lock:
            if self.terminated:
                raise ValueError("the pool was terminated before this call began")
            self._handles[index] = self._start_actor()

    def finish(self) -> None:
        """Each thread ends when the work that was submitted before this is done."""
        for feeder in list(self.feeders):
            feeder.stop()
        for _ in self.threads:
            self._work.put(None)

    def terminate(self) -> None:
        with self._lock:
            self.terminated = True
        for actor in filter(None, list(self._handles)):
            with contextlib.suppress(exceptions.RayError):
                obsray.kill(actor)
        self.finish()


class Pool:
    """The standard library's `Pool`, with an actor for each process. Any thread may use it.

    `processes` is by default the number of CPUs in the cluster. `ray_remote_args` are the actors' options. An
    actor that dies fails the chunk that it was running, and is replaced.
    """

    def __init__(
        self,
        processes: int | None = None,
        initializer: Function | None = None,
        initargs: Iterable[Any] | None = None,
        maxtasksperchild: int | None = None,
        context: Any = None,
        ray_address: str | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
    ) -> None:
        for name, value in (("processes", processes), ("maxtasksperchild", maxtasksperchild)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        if not obsray.is_initialized():
            obsray.init(ray_address)
        self._processes = processes or max(int(obsray.cluster_resources().get("CPU", 1)), 1)
        options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **(ray_remote_args or {})}
        start_actor = functools.partial(
            obsray.remote(PoolActor).options(**options).remote, initializer, Copied(tuple(initargs or ()))
        )
        self._actors = _Actors(start_actor, self._processes, maxtasksperchild)
        self._closed = False
        weakref.finalize(self, self._actors.finish)

    def _starter(self, function: Function, shared: bool) -> Callable[[list[Call]], Future[list[Any]]]:
        if self._closed:
            raise ValueError("Pool not running")
        label, code = name_of(function), obsray.put(Copied(function)) if shared else function
        return functools.partial(self._actors.submit, code, label)

    def apply(
        self, func: Function, args: Iterable[Any] | None = None, kwargs: Any = None, *, kwds: Any = None
    ) -> Any:
        return self.apply_async(func, args, kwargs, kwds=kwds).get()

    def apply_async(
        self,
        func: Function,
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callback: Function | None = None,
        error_callback: Function | None = None,
        *,
        kwds: Mapping[str, Any] | None = None,
    ) -> AsyncResult:
        """Ray calls the keyword arguments `kwargs`, and the standard library `kwds`."""
        call = (() if args is None else tuple(args), kwargs or kwds or {})
        return AsyncResult([self._starter(func, shared=False)([call])], True, callback, error_callback)

    def map(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Function | None = None,
        error_callback: Function | None = None,
    ) -> AsyncResult:
        return self.starmap_async(func, zip(iterable), callback, error_callback, chunksize=chunksize)

    def starmap(self, func: Function, iterable: Iterable[Any], chunksize: int | None = None) -> Any:
        return self.starmap_async(func, iterable, chunksize=chunksize).get()

    def starmap_async(
        self,
        func: Function,
        iterable: Iterable[Any],
        callback: Function | None = None,
        error_callback: Function | None = None,
        *,
        chunksize: int | None = None,
    ) -> AsyncResult:
        start = self._starter(func, shared=True)
        calls: list[Call] = [(tuple(args), {}) for args in iterable]
        size = _checked(len(calls) // (4 * self._processes) + 1 if chunksize is None else chunksize)
        chunks = [start(calls[first : first + size]) for first in range(0, len(calls), size)]
        return AsyncResult(chunks, False, callback, error_callback)

    def imap(self, func: Function, iterable: Iterable[Any], chunksize: int | None = 1) -> IMapIterator:
        return self._imap(func, iterable, chunksize, ordered=True)

    def imap_unordered(
        self, func: Function, iterable: Iterable[Any], chunksize: int | None = 1
    ) -> IMapIterator:
        return self._imap(func, iterable, chunksize, ordered=False)

    def _imap(
        self, func: Function, iterable: Iterable[Any], chunksize: int | None, ordered: bool
    ) -> IMapIterator:
        start, items = self._starter(func, shared=True), iter(iterable)
        size = _checked(1 if chunksize is None else chunksize)

        def start_next() -> Future[list[Any]] | None:
            calls: list[Call] = [((item,), {}) for item in itertools.islice(items, size)]
            return start(calls) if calls else None

        return IMapIterator(Feeder(start_next, 4 * self._processes, ordered, self._actors.feeders), self)

    def close(self) -> None:
        """Take no more work. What has been given is still done."""
        self._closed = True

    def join(self) -> None:
        if not self._closed:
            raise ValueError("Pool is still running")
        for feeder in list(self._actors.feeders):
            feeder.start_all()
        self._actors.finish()
        for thread in self._actors.threads:
            thread.join()

    def terminate(self) -> None:
        """End the actors at once. Results that are not ready become errors."""
        self._closed = True
        self._actors.terminate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.terminate()


def _checked(chunksize: int) -> int:
    if chunksize < 1:
        raise ValueError(f"chunksize must be at least 1, not {chunksize}")
    return chunksize

"""The user's class or function, and how its methods are called."""

import asyncio
import contextvars
import dataclasses
import functools
import inspect
import types
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from obsray.base import signatures
from obsray.serve.context import ReplicaContext, RequestContext, request as current_request

MAX_THREADS = 256

_END = object()
_STREAMS = (types.GeneratorType, types.AsyncGeneratorType)


@dataclasses.dataclass(frozen=True, slots=True)
class Method:
    """One of the user's methods, and how it must be called."""

    name: str
    function: Callable[..., Any]
    blocking: bool
    takes_arguments: bool


async def _settled(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


class ContextExecutor(ThreadPoolExecutor):
    """The event loop's default executor, so that `run_in_executor` keeps a request's version and trace."""

    def __init__(self) -> None:
        super().__init__()
        self._requests: dict[Future[Any], RequestContext] = {}
        """Whose each unfinished piece of work is. Each use is one atomic operation."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(contextvars.copy_context().run, function, *args, **kwargs)
        if (request := current_request.get()) is not None:
            self._requests[future] = request
            future.add_done_callback(self._requests.pop)
        return future

    @property
    def abandoned(self) -> bool:
        """Whether a thread still works for a request that was cancelled."""
        return any(request.cancelled for request in list(self._requests.values()))


class Servable:
    """Holds the user's object, and the threads that run its plain `def` methods."""

    def __init__(self) -> None:
        self.instance: Any = None
        self._is_function = False
        self._methods: dict[str, Method] = {}
        self._threads: ThreadPoolExecutor | None = None
        self._thread_count = 0
        self.abandoned: set[Future[Any]] = set()
        """The work that threads are still doing for requests that were cancelled."""

    async def construct(
        self, definition: Any, args: Sequence[Any], kwargs: Mapping[str, Any], context: ReplicaContext
    ) -> None:
        self._is_function = not inspect.isclass(definition)
        if self._is_function:
            self.instance = context.servable_object = definition
            return
        # In two steps, since `__init__` may be a coroutine function.
        instance = context.servable_object = definition.__new__(definition)
        await _settled(instance.__init__(*args, **kwargs))
        self.instance = instance

    def allow_threads(self, count: int) -> None:
        if count != self._thread_count:
            self._thread_count = count
            self._threads = ThreadPoolExecutor(
                min(count, MAX_THREADS), thread_name_prefix="obsray-serve-call"
            )

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown(wait=False)

    def method(self, name: str) -> Method:
        if (method := self._methods.get(name)) is None:
            whole = self._is_function and name == "__call__"
            function: Any = self.instance if whole else getattr(self.instance, name, None)
            if not callable(function):
                kind = type(self.instance)
                known = [
                    n for n in dir(kind) if callable(getattr(kind, n)) and (n[0] != "_" or n == "__call__")
                ]
                raise AttributeError(
                    f"The deployment has no method {name!r}. It has: {', '.join(known) or 'none'}."
                )
            lazy = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
            blocking = not any(test(function) for test in lazy)
            takes_arguments = bool(signatures.signature(function).parameters)
            method = self._methods[name] = Method(name, function, blocking, takes_arguments)
        return method

    async def call(self, method: Method, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A plain `def` runs on a thread, so that it holds up no other request."""
        if method.blocking:
            result = await self._on_thread(functools.partial(_guarded, method.function, args, kwargs))
        else:
            result = method.function(*args, **kwargs)
        return await result if type(result) is types.CoroutineType or inspect.isawaitable(result) else result

    async def _on_thread(self, work: Callable[[], Any], context: contextvars.Context | None = None) -> Any:
        assert self._threads is not None
        future = self._threads.submit((context or contextvars.copy_context()).run, work)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.abandoned.add(future)
            future.add_done_callback(self.abandoned.discard)
            raise

    async def iterate(self, source: Iterator[Any] | AsyncIterator[Any]) -> AsyncIterator[Any]:
        if isinstance(source, AsyncIterator):
            try:
                async for item in source:
                    yield item
            finally:
                if inspect.isasyncgen(source):
                    await source.aclose()
        else:
            context = contextvars.copy_context()
            while (item := await self._on_thread(functools.partial(next, source, _END), context)) is not _END:
                yield item

    def has(self, name: str) -> bool:
        return not self._is_function and callable(getattr(type(self.instance), name, None))

    async def reconfigure(self, user_config: Any, context: ReplicaContext) -> None:
        if not self.has("reconfigure"):
            raise TypeError("user_config was given, but the deployment has no reconfigure method.")
        wants_rank = "rank" in signatures.signature(self.instance.reconfigure).parameters
        await _settled(
            self.instance.reconfigure(user_config, **({"rank": context.rank} if wants_rank else {}))
        )

    async def call_hook(self, name: str) -> Any:
        """A method that Serve calls, if there is one. It does not wait for a request's thread."""
        if not self.has(name):
            return None
        hook = getattr(self.instance, name)
        return await _settled(hook() if inspect.iscoroutinefunction(hook) else await asyncio.to_thread(hook))


def _guarded(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except StopIteration as error:  # A future cannot carry it, and would never resolve.
        raise RuntimeError("The method raised StopIteration.") from error


def is_stream(value: object) -> bool:
    return isinstance(value, _STREAMS)


def check_streaming(method: str, result: object, wanted: bool) -> None:
    if isinstance(result, _STREAMS) != wanted:
        if wanted:
            raise TypeError(f"{method} is not a generator. Call it without stream=True.")
        raise TypeError(f"{method} is a generator. Call it through handle.options(stream=True).")

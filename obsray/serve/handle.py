"""Calling a deployment from Python."""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, NoReturn, Self, TypeVar

import cloudpickle

import obsray
from obsray.serve import context, versioning, wire
from obsray.serve.context import DEFAULT_APP, DeploymentID
from obsray.serve.exceptions import RayServeException, RequestCancelledError
from obsray.serve.routing.call import Call
from obsray.serve.routing.link import ControllerLink
from obsray.serve.routing.router import Router, wake

T = TypeVar("T")

STREAM_BUFFER = 1000
"""Items that wait for a slow reader before the generator is made to wait."""


class DeploymentHandle(Generic[T]):
    """`handle.remote(...)` calls `__call__`, and `handle.name.remote(...)` another method. Picklable."""

    _call_type = Call

    def __init__(
        self,
        deployment_name: str,
        app_name: str = DEFAULT_APP,
        method_name: str = "__call__",
        multiplexed_model_id: str = "",
        stream: bool = False,
        _is_ingress: bool = False,
    ) -> None:
        """An application's handle follows it to its new ingress, if a new version has another."""
        self._is_ingress = _is_ingress
        self.deployment_id = DeploymentID(deployment_name, app_name)
        self._method = method_name
        self._model = multiplexed_model_id
        self._stream = stream
        self._router: Router | None = None

    @property
    def deployment_name(self) -> str:
        return self.deployment_id.name

    @property
    def app_name(self) -> str:
        return self.deployment_id.app_name

    def options(
        self,
        *,
        method_name: str | None = None,
        multiplexed_model_id: str | None = None,
        stream: bool | None = None,
        **others: Any,
    ) -> "DeploymentHandle[T]":
        for name in others:
            if not name.startswith("_") and not name.endswith("_serialization"):
                raise TypeError(f"The handle option {name!r} is not supported by obsray.")
        for value in (method_name, multiplexed_model_id):
            if not isinstance(value, str | None):
                raise TypeError(f"method_name and multiplexed_model_id must be strings; got {value!r}.")
        handle: DeploymentHandle[T] = type(self)(
            self.deployment_name,
            self.app_name,
            method_name or self._method,
            self._model if multiplexed_model_id is None else multiplexed_model_id,
            self._stream if stream is None else stream,
            self._is_ingress,
        )
        handle._router = self._router
        return handle

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        """A `DeploymentResponse`, or with `stream=True` a `DeploymentResponseGenerator`."""
        if self._router is None or self._router.closed:
            self._router = self._find_router()
        kind = DeploymentResponseGenerator if self._stream else DeploymentResponse
        entry = "stream" if self._stream else "call"
        return kind(
            _PendingCall(self._call_type, self._router, entry, self._method, self._model), args, kwargs
        )

    def _find_router(self) -> Router:
        key = DeploymentID(wire.INGRESS, self.app_name) if self._is_ingress else self.deployment_id
        return ControllerLink.current().router(key)

    def __getattr__(self, name: str) -> "DeploymentHandle[T]":
        if name.startswith("__") and name != "__call__":
            raise AttributeError(name)
        method = self.__dict__[name] = self.options(method_name=name)
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        return DeploymentHandle, (
            self.deployment_name,
            self.app_name,
            self._method,
            self._model,
            self._stream,
            self._is_ingress,
        )

    def __repr__(self) -> str:
        return f"DeploymentHandle(deployment={self.deployment_name!r}, app={self.app_name!r})"


class _PendingCall:
    """The task that sees a call through: on the caller's loop if it has one, else on the link's."""

    def __init__(self, kind: type[Call], router: Router, entry: str, method: str, model: str) -> None:
        self.loop = asyncio._get_running_loop() or router.loop
        self.outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._parent = parent = context.request.get()
        origin = versioning.origin_of_call(router.key.app_name)
        self.call = kind(router, self.loop, entry, method, model, parent.route if parent else "", origin)
        self._task: asyncio.Task[Any] | None = None
        if parent is not None:
            self.call.request_id = parent.request_id
            parent.call_began(self)

    def start(self, work: Callable[[], Coroutine[Any, Any, Any]], args: Any, kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(value, _Response):
                work = functools.partial(self._after_arguments, work, args, kwargs)
                break
        else:
            try:
                self.call.begin(args, kwargs)
            except BaseException as error:
                self._finish(error, None)
                if isinstance(error, RayServeException):
                    return
                raise
        if self.loop is asyncio._get_running_loop():
            self._spawn(work)
        else:
            self.loop.call_soon_threadsafe(self._spawn, work)

    async def _after_arguments(self, work: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        async def resolve(value: Any) -> Any:
            if isinstance(value, DeploymentResponseGenerator):
                raise TypeError("A streaming response cannot be an argument of another call. Pass its items.")
            if not isinstance(value, DeploymentResponse):
                return value
            result = await value._pending.wait()
            self.call.follow(value._pending.call)
            return result

        self.call.begin(
            [await resolve(arg) for arg in args], {k: await resolve(v) for k, v in kwargs.items()}
        )
        return await work()

    def _spawn(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self._task = self.loop.create_task(self._run(work))
        self._task.add_done_callback(self._ended)
        _unfinished.add(self)

    async def _run(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        try:
            value = await work()
        except Exception as error:
            self._finish(error, None)
        else:
            self._finish(None, value)
        if self._task is not None:  # `_ended` has nothing left to do, and would cost a turn of the loop.
            self._task.remove_done_callback(self._ended)
            _unfinished.discard(self)

    def _ended(self, _: object) -> None:
        _unfinished.discard(self)
        if not self.outcome.done():
            self._finish(RequestCancelledError(self.call.request_id), None)

    def _finish(self, error: BaseException | None, value: Any) -> None:
        if self._parent is not None:
            self._parent.call_ended(self)
        if error is not None and type(error) is not RequestCancelledError:
            self.call.note_error(error)
        try:
            self.call.close()
        finally:
            if error is None:
                self.outcome.set_result(value)
            else:
                self.outcome.set_exception(error)

    async def wait(self) -> Any:
        """A waiter that is cancelled leaves the call alone."""
        if not self.outcome.done():
            loop = asyncio.get_running_loop()
            woken = loop.create_future()
            self.outcome.add_done_callback(lambda _: wake(woken))
            await woken
        return self.outcome.result()

    def cancel(self) -> None:
        if not self.outcome.done():
            with contextlib.suppress(RuntimeError):
                self.loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def cancelled(self) -> bool:
        return self.outcome.done() and type(self.outcome.exception()) is RequestCancelledError


_unfinished: set[_PendingCall] = set()
"""A loop holds its tasks weakly, and a call goes on when its response is dropped."""


def _refuse_on_loop(instead: str) -> None:
    if asyncio._get_running_loop() is not None:
        raise RuntimeError(f"This would block the running event loop. Use `{instead}` instead.")


class _Response:
    """What single and streamed responses share: an id, and cancellation."""

    _pending: _PendingCall

    @property
    def request_id(self) -> str:
        return self._pending.call.request_id

    def cancel(self) -> None:
        """Take it out of the queue, or cancel the replica's coroutine and the calls that it made."""
        self._pending.cancel()

    def cancelled(self) -> bool:
        return self._pending.cancelled()

    def __reduce__(self) -> NoReturn:
        raise RayServeException(
            "A response cannot be pickled. Make it a top-level argument of a handle call, or await it."
        )


class DeploymentResponse(_Response, Generic[T]):
    """The result of a handle call, once it comes. Await it, or call `result()` from any thread."""

    def __init__(self, pending: _PendingCall, args: Any, kwargs: dict[str, Any]) -> None:
        self._pending = pending
        pending.start(pending.call.reply, args, kwargs)

    def result(self, *, timeout_s: float | None = None) -> Any:
        """Block for the result. A `TimeoutError` leaves the request running."""
        outcome = self._pending.outcome
        if not outcome.done():
            _refuse_on_loop("await response")
            try:
                outcome.exception(timeout_s)
            except TimeoutError:
                where = (
                    "is running" if self._pending.call.actor else "still waits for a replica or an argument"
                )
                raise TimeoutError(f"No result after {timeout_s} s: the request {where}.") from None
        return outcome.result()

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from self._pending.wait().__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise

    async def _to_object_ref(self) -> Any:
        return obsray.put(await self)

    def _to_object_ref_sync(self) -> Any:
        return obsray.put(self.result())


class _Buffer:
    """Items on their way from the pending's loop to a reader on any thread or loop."""

    def __init__(self, call: Call) -> None:
        self.items: collections.deque[tuple[bool, Any]] = collections.deque()
        self.changed = threading.Condition()
        self.waiters: list[asyncio.Future[None]] = []
        self._call = call
        self._room: asyncio.Future[None] | None = None

    async def fill(self) -> None:
        items = await self._call.reply()
        while True:
            self.items.extend(items)
            self.notify()
            if not self._call.more:
                return
            self._room = asyncio.get_running_loop().create_future()
            if len(self.items) >= STREAM_BUFFER:
                await self._room
            self._room = None
            items = await self._call.pull()

    def notify(self, _: object = None) -> None:
        with self.changed:
            self.changed.notify_all()
            while self.waiters:
                wake(self.waiters.pop())

    def pop(self) -> Any:
        pickled, item = self.items.popleft()
        if (room := self._room) is not None and len(self.items) <= STREAM_BUFFER // 2 and not room.done():
            wake(room)
        return cloudpickle.loads(item) if pickled else item


class DeploymentResponseGenerator(_Response, Generic[T]):
    """Iterate it with `for` or `async for`. Dropping it cancels the request."""

    def __init__(self, pending: _PendingCall, args: Any, kwargs: dict[str, Any]) -> None:
        self._pending = pending
        self._buffer = _Buffer(pending.call)
        pending.outcome.add_done_callback(self._buffer.notify)
        pending.start(self._buffer.fill, args, kwargs)

    def _ready(self) -> bool:
        return self._pending.outcome.done() or bool(self._buffer.items)

    def _next(self, end: type[Exception]) -> Any:
        if self._buffer.items and not self.cancelled():
            return self._buffer.pop()
        self._pending.outcome.result()
        raise end

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        _refuse_on_loop("async for")
        with self._buffer.changed:
            self._buffer.changed.wait_for(self._ready)
            return self._next(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while True:
            with self._buffer.changed:
                if self._ready():
                    return self._next(StopAsyncIteration)
                woken = asyncio.get_running_loop().create_future()
                self._buffer.waiters.append(woken)
            try:
                await woken
            except asyncio.CancelledError:
                self.cancel()
                raise

    def __await__(self) -> NoReturn:
        raise TypeError("A streaming response cannot be awaited. Use `async for`.")

    def __del__(self) -> None:
        if hasattr(self, "_pending"):
            self._pending.cancel()

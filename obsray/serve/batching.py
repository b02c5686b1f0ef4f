"""`@serve.batch`: callers pass one item each, and the function gets lists."""

import asyncio
import collections
import contextvars
import dataclasses
import functools
import inspect
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from opentelemetry import context as otel_context, trace
from opentelemetry.context import Context

from obsray.serve import context, telemetry, versioning
from obsray.serve.exceptions import RayServeException

_END = object()


@dataclasses.dataclass
class _Limits:
    """The options of one `@serve.batch`. The user may change them while it runs."""

    max_batch_size: int
    batch_wait_timeout_s: float
    max_concurrent_batches: int
    batch_size_fn: Callable[[list[Any]], float] | None

    def __post_init__(self) -> None:
        for name in ("max_batch_size", "max_concurrent_batches"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or value < 1 or value % 1:
                raise ValueError(f"{name} must be a positive integer; got {value!r}.")
        if not isinstance(self.batch_wait_timeout_s, int | float) or not self.batch_wait_timeout_s >= 0:
            raise ValueError(f"batch_wait_timeout_s must be 0 or more; got {self.batch_wait_timeout_s!r}.")
        if self.batch_size_fn is not None and not callable(self.batch_size_fn):
            raise TypeError("batch_size_fn must be a function of a list of items.")

    def change(self, **changes: Any) -> None:
        vars(self).update(vars(dataclasses.replace(self, **changes)))


@dataclasses.dataclass(eq=False)
class _Entry:
    """One caller's arguments, and the queue through which its results come back."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    span: trace.Span
    request: context.RequestContext
    arrived: float
    outputs: "asyncio.Queue[tuple[Any, BaseException | None]]" = dataclasses.field(
        default_factory=asyncio.Queue
    )
    gone: bool = False
    batch: "tuple[asyncio.Task[None], list[_Entry]] | None" = None

    @property
    def shape(self) -> tuple[Any, ...]:
        """Only calls of one shape, for one model and in one version, can share a batch."""
        return self.request.multiplexed_model_id, self.request.tag, len(self.args), self.kwargs.keys()

    def give(self, value: Any, error: BaseException | None = None) -> None:
        if not self.gone:
            self.outputs.put_nowait((value, error))


class _Batcher:
    """Gathers waiting calls into batches and runs them. Only its event loop may touch it."""

    def __init__(self, function: Callable[..., Any], name: str, limits: _Limits, streams: bool) -> None:
        self.loop = asyncio.get_running_loop()
        self._function = function
        self._name = name
        self._limits = limits
        self._streams = streams
        self._waiting: collections.deque[_Entry] = collections.deque()
        self._running: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._sizes = telemetry.batch_size.labels(telemetry.own_labels(function=name))

    async def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AsyncIterator[Any]:
        """This caller's outputs: one, unless the function is a generator."""
        span = telemetry.tracer.start_span(f"batched {self._name}")
        entry = _Entry(
            args, kwargs, span, context.request.get() or context.RequestContext(), time.monotonic()
        )
        try:
            if self._size([entry]) > self._limits.max_batch_size:
                raise RayServeException(
                    f"One item alone is over max_batch_size ({self._limits.max_batch_size})."
                )
            self._waiting.append(entry)
            self._dispatch(arriving=True)
            while True:
                value, error = await entry.outputs.get()
                if error is not None:
                    span.set_status(trace.StatusCode.ERROR, str(error)[:500])
                    raise error
                if value is _END:
                    return
                yield value
        finally:
            self._abandon(entry)
            span.end()

    def _abandon(self, entry: _Entry) -> None:
        entry.gone = True
        if entry.batch is None:
            if entry in self._waiting:
                self._waiting.remove(entry)
        elif self._streams and all(other.gone for other in entry.batch[1]):
            entry.batch[0].cancel()

    def _size(self, entries: Sequence[_Entry]) -> float:
        measure = self._limits.batch_size_fn
        return measure([(*e.args, *e.kwargs.values())[0] for e in entries]) if measure else len(entries)

    def _gather(self) -> tuple[list[_Entry], bool]:
        """The next batch, and whether it is full."""
        limit, shape = self._limits.max_batch_size, self._waiting[0].shape
        batch: list[_Entry] = []
        for entry in self._waiting:
            if entry.shape == shape:
                batch.append(entry)
                if (size := self._size(batch)) >= limit:
                    return batch[:-1] if size > limit and len(batch) > 1 else batch, True
        return batch, False

    def _dispatch(self, _: object = None, arriving: bool = False) -> None:
        """An arrival starts only a full batch, so that calls which are made together stay together."""
        limits = self._limits
        while self._waiting and len(self._running) < limits.max_concurrent_batches:
            left = self._waiting[0].arrived + limits.batch_wait_timeout_s - time.monotonic()
            batch: list[Any] = []
            full = False
            if left <= 0 or limits.batch_size_fn or len(self._waiting) >= limits.max_batch_size:
                try:
                    batch, full = self._gather()
                except Exception as error:
                    self._waiting.popleft().give(None, error)
                    continue
            if not full and (left > 0 or arriving):
                self._timer = self._timer or self.loop.call_later(left, self._on_timer)
                return
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            # A context of its own: the batch belongs to none of its requests, and is not cancelled with one.
            own = contextvars.Context()
            own.run(context.local_replica.set, context.local_replica.get())
            task = self.loop.create_task(self._run(batch), context=own)
            for entry in batch:
                self._waiting.remove(entry)
                entry.batch = task, batch
            self._running.add(task)
            task.add_done_callback(self._running.discard)
            task.add_done_callback(self._dispatch)

    def _on_timer(self) -> None:
        self._timer = None
        self._dispatch()

    async def _run(self, batch: list[_Entry]) -> None:
        first = batch[0]
        failure: BaseException | None = None
        model, tag = first.request.multiplexed_model_id, first.request.tag
        request = context.RequestContext(multiplexed_model_id=model, tag=tag)
        context.request.set(request)
        if tag and context.replica is not None:
            context.running[request] = None
            otel_context.attach(versioning.with_tag(context.replica.app_name, tag))
        args = [list(column) for column in zip(*(entry.args for entry in batch), strict=True)]
        kwargs = {name: [entry.kwargs[name] for entry in batch] for name in first.kwargs}
        try:
            with self._span(batch) as span:
                self._sizes.observe(len(batch))
                for entry in batch:
                    entry.span.add_link(span.get_span_context())
                if self._streams:
                    async for outputs in self._function(*args, **kwargs):
                        self._hand_out(batch, outputs)
                else:
                    self._hand_out(batch, await self._function(*args, **kwargs))
        except asyncio.CancelledError:
            failure = RayServeException(f"The batch of {self._name} was cancelled.")
        except context.STOPS:
            raise
        except BaseException as error:
            failure = error
        waited = request.finish()
        for entry in batch:
            entry.request.waited += waited
            entry.give(_END, failure)

    def _span(self, batch: list[_Entry]) -> Any:
        """A span has one parent: the first request that is sampled. It links to them all."""
        parent = next((e.span for e in batch if e.span.get_span_context().trace_flags.sampled), batch[0].span)
        return telemetry.tracer.start_as_current_span(
            f"batch {self._name}",
            context=trace.set_span_in_context(parent, Context()),
            links=[trace.Link(entry.span.get_span_context()) for entry in batch],
            attributes={"obsray.serve.batch_size": len(batch)},
        )

    def _hand_out(self, batch: list[_Entry], outputs: Any) -> None:
        if not hasattr(outputs, "__len__") or len(outputs) != len(batch):
            got = f"{len(outputs)} results" if hasattr(outputs, "__len__") else repr(outputs)[:100]
            raise RayServeException(
                f"{self._name} must give one result for each of its {len(batch)} inputs, not {got}."
            )
        for entry, output in zip(batch, outputs, strict=True):
            finished = self._streams and (output is StopIteration or output is StopAsyncIteration)
            entry.give(_END if finished else output)


def _batcher_of(function: Any, limits: _Limits, args: tuple[Any, ...]) -> tuple[_Batcher, tuple[Any, ...]]:
    """One batcher for each instance of a method's class, or one for a plain function."""
    is_method = bool(args) and any(
        callable(member := vars(base).get(function.__name__))
        and inspect.unwrap(member) is inspect.unwrap(function)
        for base in type(args[0]).__mro__
    )
    store, name = vars(args[0] if is_method else function), f"_serve_batcher_{function.__qualname__}"
    if name not in store or store[name].loop is not asyncio.get_running_loop():
        bound = functools.partial(function, args[0]) if is_method else function
        store[name] = _Batcher(bound, function.__name__, limits, inspect.isasyncgenfunction(function))
    return store[name], args[1:] if is_method else args


def batch(
    _func: Any = None,
    /,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], float] | None = None,
) -> Any:
    """Gather concurrent calls of an `async def` function, method or generator.

    It gets a list for each parameter, and returns or yields one result for each caller. A generator ends
    one caller's stream early by yielding `StopIteration` in that caller's place.
    """
    if _func is not None and not callable(_func):
        raise TypeError("Give @serve.batch its options by name, such as max_batch_size=8.")
    checked = _Limits(max_batch_size, batch_wait_timeout_s, max_concurrent_batches, batch_size_fn)

    def decorate(function: Any) -> Any:
        streams, limits = inspect.isasyncgenfunction(function), dataclasses.replace(checked)
        if not streams and not inspect.iscoroutinefunction(function):
            raise TypeError("@serve.batch works on an `async def` function, method or generator.")

        async def one(*args: Any, **kwargs: Any) -> Any:
            batcher, args = _batcher_of(function, limits, args)
            (result,) = [output async for output in batcher.submit(args, kwargs)]
            return result

        async def many(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            batcher, args = _batcher_of(function, limits, args)
            outputs: Any = batcher.submit(args, kwargs)
            try:
                async for output in outputs:
                    yield output
            finally:
                await outputs.aclose()

        wrapper: Any = functools.wraps(function)(many if streams else one)
        wrapper.set_max_batch_size = lambda size: limits.change(max_batch_size=size)
        wrapper.set_batch_wait_timeout_s = lambda seconds: limits.change(batch_wait_timeout_s=seconds)
        wrapper._get_max_batch_size = lambda: limits.max_batch_size
        wrapper._get_batch_wait_timeout_s = lambda: limits.batch_wait_timeout_s
        return wrapper

    return decorate if _func is None else decorate(_func)

"""A worker that has become an actor: its constructor, and where each of its calls runs."""

import contextlib
import gc
import inspect
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from obsray.base import stored, system
from obsray.runtime.executor import output
from obsray.runtime.executor.meter import StepMeter, ThreadMeter
from obsray.runtime.executor.running import ActorExit, Running, describe_error, running_for
from obsray.runtime.session.threads import Threads
from obsray.telemetry import context, recorder, tracing
from obsray.wire.messages.calls import Arguments, Call, Callee, Raised
from obsray.wire.messages.leases import ActorEnding, ActorReady, BecomeActor

if TYPE_CHECKING:
    from obsray.runtime.executor.executor import Executor

_IDLE_CHECK_SECONDS = 0.02


Runner = Callable[[Running, Callable[[], Callable[..., Any]]], None]
"""Has a call run on the threads or the event loop of one concurrency group."""


def _terminate() -> NoReturn:
    raise ActorExit(0)


class ActorHost:
    """The actor's instance, and the threads or event loops of its concurrency groups."""

    def __init__(self, executor: "Executor", message: BecomeActor) -> None:
        self.spec = message.spec
        self.actor_id = self.spec.actor_id
        self.incarnation = message.incarnation
        self.is_serial = not self.spec.is_async and self.spec.max_concurrency == 1
        """Its calls, apart from those of a concurrency group, run on the main thread one after another."""
        self._attempt = message.attempt
        self.instance: Any = None
        self._last_event: str | None = None
        self._executor = executor
        self._runners: dict[str | None, Runner] = {}
        self._finders: dict[str, Callable[[], Callable[..., Any]]] = {}

    def serve(self) -> None:
        """On the main thread, for the rest of the process's life."""
        spec, executor = self.spec, self._executor
        system.name_process(f"obsray:{spec.class_name}")
        output.label = spec.name or spec.class_name
        executor.sampler.observer.actor = (self.actor_id, spec.class_name)
        executor.loop.stopped = False
        if spec.is_async:
            from obsray.runtime.executor import async_runner

            for name, count in spec.concurrency_groups.items():
                self._runners[name] = async_runner.on_new_thread(executor, count, name).submit
            runner = async_runner.AsyncRunner(executor, spec.max_concurrency)
            self._runners[None] = runner.submit
            runner.run_on_main_thread(self._construct_on_loop)
            return
        for name, count in spec.concurrency_groups.items():
            self._runners[name] = partial(Threads(count, name).submit, executor.run)
        if spec.max_concurrency > 1:
            self._runners[None] = partial(Threads(spec.max_concurrency, "actor").submit, executor.run)
        self._construct()
        executor.loop.run()

    def dispatch(self, running: Running) -> None:
        name = running.callee.target
        find = self._finders.get(name) or self._finders.setdefault(name, partial(self._method, name))
        if self._runners and (runner := self._runners.get(running.callee.group)) is not None:
            runner(running, find)
        else:
            context.on_main_thread = running
            self._executor.run(running, find)
            context.on_main_thread = None

    def exit_when_idle(self) -> None:
        """Runs between calls on the main thread. The raylet sets the time limit."""
        executor = self._executor

        def check() -> None:
            if executor.running:
                executor.session.later(_IDLE_CHECK_SECONDS, self.exit_when_idle)
            else:
                executor.ending.request(0)

        executor.loop.soon(check)

    def shut_down(self) -> None:
        instance, self.instance = self.instance, None
        if (hook := getattr(instance, "__ray_shutdown__", None)) is not None:
            hook()
        del hook, instance
        gc.collect()  # An instance that is part of a cycle, too, ends while it can still print and make calls.

    def _method(self, name: str) -> Callable[..., Any]:
        if name.startswith("__ray_"):
            built_in: dict[str, Callable[..., Any]] = {
                "__ray_ready__": lambda: True,
                "__ray_terminate__": _terminate,
                "__ray_call__": lambda function, /, *args, **kwargs: function(self.instance, *args, **kwargs),
            }
            if name in built_in:
                return built_in[name]
        method: Callable[..., Any] = getattr(self.instance, name)
        return method

    def _construct(self) -> None:
        with self._constructing() as running:
            kind = stored.loads(self.spec.code)
            args, kwargs = self._executor.arguments_of(running)
            self.instance = kind(*args, **kwargs)

    async def _construct_on_loop(self) -> None:
        """No call is read until the constructor has returned, even if it is `async` and waits."""
        with self._constructing() as running:
            kind = stored.loads(self.spec.code)
            args, kwargs = self._executor.arguments_of(running)
            if inspect.iscoroutinefunction(kind.__init__):
                instance = kind.__new__(kind, *args, **kwargs)
                await instance.__init__(*args, **kwargs)
                self.instance = instance
            else:
                self.instance = kind(*args, **kwargs)

    @contextlib.contextmanager
    def _constructing(self) -> Iterator[Running]:
        spec, executor, session = self.spec, self._executor, self._executor.session
        given = spec.arguments or Arguments(b"")
        callee = Callee(f"{spec.class_name}.__init__", "__init__", recorded=spec.recorded)
        call = Call(spec.task_id, self._attempt, b"", given.data, given.inputs, spec.trace, 0, 0)
        running = running_for(call, callee, session.raylet, self.actor_id)
        submitted = self._record(running, "task.submitted", {})
        executor.begin(running)
        context.on_main_thread = running
        token, entered, raised = context.running.set(running), tracing.enter(running), None
        try:
            yield running
        except SystemExit as request:
            executor.ending.exit_from_code(request)
        except BaseException as error:
            executor.ending.end_if_forked(1, error)
            raised = describe_error(session, running, error, None)
        executor.ending.end_if_forked(0)
        executor.meter.stop(running)
        executor.progress.running[0] -= 1
        if spec.is_async or self._runners:
            executor.meter = StepMeter() if spec.is_async else ThreadMeter()
            executor.progress.calls_overlap = True
        tracing.leave(entered)
        context.running.reset(token)
        context.on_main_thread = None
        output.flush_lines()
        del executor.running[running.task_id]
        times = {
            "submitted": submitted, "started": running.started, "ended": running.ended,
            "run_seconds": round(max(running.ended - running.started, 0) / 1e9, 6),
            "cpu_seconds": round(running.cpu, 6), "peak_memory_bytes": running.peak_memory or None,
        }  # fmt: skip
        if raised is not None:
            self._fail(running, raised, times)
        self._record(running, "task.finished", times)
        session.tell_raylet(ActorReady())

    def _fail(self, running: Running, raised: Raised, times: dict[str, Any]) -> NoReturn:
        failure = raised.value.failure
        assert failure is not None
        details = {
            **times,
            "will_retry": False,
            "error_type": raised.error_type,
            "traceback": raised.traceback,
        }
        self._record(running, "task.failed", details, reason=failure.reason, message=failure.message)
        failure = replace(
            failure, message=f"its constructor raised {failure.message}", caused_by=self._last_event
        )
        self._executor.ending.announce(ActorEnding(failure, raised.value.data, raised.traceback))
        self._executor.ending.exit(0)

    def _record(self, running: Running, name: str, attributes: dict[str, Any], **fields: Any) -> int:
        """No other process sees the constructor begin or end, so this one writes all of its events."""
        spec, now = self.spec, time.time_ns()
        attributes = {
            **attributes,
            "actor": self.actor_id,
            "parent": spec.parent,
            "arguments": spec.makers or None,
        }
        if name != "task.submitted":
            attributes["parent_span"] = spec.trace and spec.trace.span_id
            attributes["sampled"] = None if running.sampled else False
            fields["span_id"] = running.span_id
        if spec.recorded:
            self._last_event = recorder.record(
                name, running.task_id, label=running.label, attempt=running.attempt, trace_id=running.trace_id,
                attributes={key: value for key, value in attributes.items() if value is not None}, **fields,
            )  # fmt: skip
        return now

"""An async actor's calls, as tasks of an event loop."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from obsray.base.event_loops import new_event_loop
from obsray.base.exceptions import AsyncioActorExit
from obsray.runtime.executor.meter import Steps
from obsray.runtime.executor.running import CANCELLED, NONE, ActorExit, Running, describe_error, pack_results
from obsray.runtime.owner.refs import Ref
from obsray.runtime.session import arguments, awaiting
from obsray.runtime.session.threads import HostThread
from obsray.telemetry import context, tracing
from obsray.wire.loop import crash
from obsray.wire.messages.calls import Raised, Value

if TYPE_CHECKING:
    from obsray.runtime.executor.executor import Executor

Find = Callable[[], Callable[..., Any]]


class AsyncRunner:
    """One event loop, the calls that run on it, and those that wait for their turn."""

    def __init__(self, executor: "Executor", limit: int) -> None:
        self.loop = new_event_loop()
        self.thread_id = threading.get_ident()
        self._executor = executor
        self._free = limit
        self._tasks: set[object] = set()  # the loop holds its tasks only weakly
        self._queued: deque[tuple[Running, Find]] = deque()
        executor.sampler.observer.coroutines.append(self._coroutines)

    def _coroutines(self) -> list[Any]:
        """On the sampler's thread."""
        return [task.get_coro() for task in asyncio.all_tasks(self.loop)]

    def run_on_main_thread(self, construct: Callable[[], Awaitable[None]]) -> None:
        """The event loop reads the calls itself, so they pass through no other thread."""
        calls = self._executor.loop

        async def main() -> None:
            try:
                await construct()
            except Exception:
                crash()
            self.loop.add_reader(calls.fileno(), calls.step, False)
            calls.step(False)

        asyncio.set_event_loop(self.loop)
        self._tasks.add(self.loop.create_task(main()))
        self.run()

    def run(self) -> None:
        ending = self._executor.ending
        try:
            while ending.code is None:  # The actor's code may stop the loop, and later calls still need it.
                self.loop.run_forever()
        except SystemExit as request:  # from a task that the actor's code has spawned, or from `Ending`
            self._exit(request)
        self._wind_down()

    def _exit(self, request: SystemExit) -> None:
        with contextlib.suppress(SystemExit):
            self._executor.ending.exit_from_code(request)
        if self.loop.is_running():
            self.loop.stop()

    def _wind_down(self) -> None:
        """As `asyncio.run` does: tasks that are left are cancelled, and their `finally` blocks run."""
        self.loop.remove_reader(self._executor.loop.fileno())
        self._queued.clear()
        for task in (tasks := asyncio.all_tasks(self.loop)):
            task.cancel()
        if tasks:
            with contextlib.suppress(SystemExit, RuntimeError):
                self.loop.run_until_complete(asyncio.wait(tasks))

    def submit(self, running: Running, find: Find) -> None:
        if threading.get_ident() != self.thread_id:
            self.loop.call_soon_threadsafe(self.submit, running, find)
        elif self._free:
            self._free -= 1
            self._start(running, find)
        else:
            self._queued.append((running, find))

    def _start(self, running: Running, find: Find) -> None:
        self._tasks.add(self.loop.create_task(self._run(running, find), context=contextvars.Context()))

    async def _run(self, running: Running, find: Find) -> None:
        executor = self._executor
        values: list[Value] = []
        inner: list[Ref] = []
        raised: Raised | None = CANCELLED
        task = running.coroutine = asyncio.current_task()
        entered = None
        if executor.begin(running):
            context.running.set(running)
            entered = tracing.enter(running)
            try:
                values, raised = await Steps(running, self._call(running, find, inner)), None
            except SystemExit as request:
                self._exit(request)
            except AsyncioActorExit:
                self._exit(ActorExit(0))
            except BaseException as error:
                executor.ending.end_if_forked(1, error)
                if running.clock is not None and running.clock.is_spent():
                    raised = running.clock.outcome()
                elif not running.cancelled and executor.ending.code is None:
                    raised = _or_crash(describe_error, executor.session, running, error, inner)
            executor.progress.running[0] -= 1
        running.coroutine = running.maker = None
        try:
            tracing.leave(entered)
            if raised is None or executor.ending.code is None:
                executor.replies.reply(running, values, raised, inner, False)
        except Exception:
            crash()
        executor.running.pop(running.task_id, None)
        if executor.limits is not None:
            executor.limits.end(running)
        self._tasks.discard(task)
        if self._queued and executor.ending.code is None:
            self._start(*self._queued.popleft())
        else:
            self._free += 1

    async def _call(self, running: Running, find: Find, inner: list[Ref]) -> list[Value]:
        session, call, fetched = self._executor.session, running.call, None
        if call.inputs is not None:
            running.inputs = arguments.references_among(session, call.inputs)
            fetched = [await awaiting.value_of(ref) for ref in running.inputs]
            running.inputs = None
        if call.inputs is None:
            args, kwargs = self._executor.arguments_of(running)
        elif any(each.value and each.value.direct for each in call.inputs):
            args, kwargs = await asyncio.to_thread(arguments.unpack, call.data, call.inputs, fetched)
        else:
            args, kwargs = arguments.unpack(call.data, call.inputs, fetched)
        running.maker = find()
        if (clock := running.clock) is None:
            result = running.maker(*args, **kwargs)
            del args, kwargs, fetched
            if type(result) is CoroutineType:
                result = await result
        else:
            with clock:
                result = clock.awaited = running.maker(*args, **kwargs)
                del args, kwargs, fetched
                if inspect.iscoroutine(result):
                    result = await result
        if session.ended is not None:
            self._executor.ending.end_if_forked(0)
        if running.callee.returns < 0:
            running.maker = result
            await self._stream(running, result if hasattr(result, "__aiter__") else _asynchronously(result))
            return [NONE]
        if clock is not None and inspect.isgenerator(result) and running.callee.returns:
            result = clock.each(result)
        running.ended = time.time_ns()
        return pack_results(session, running, result, inner)

    async def _stream(self, running: Running, items: Any) -> None:
        count, timed = 0, items if running.clock is None else running.clock.each_awaited(items)
        try:
            async for item in timed:
                self._executor.replies.send_item(running, count, item)
                del item
                count += 1
                await asyncio.sleep(0)
                while running.callee.backpressure or running.caller.backlog:
                    room = awaiting.FutureSignal()
                    if not self._executor.replies.must_pause(running, count, room.set):
                        break
                    await room.future
                if running.caller.closed:
                    raise asyncio.CancelledError
        finally:
            if timed is not items:
                await timed.aclose()
            if inspect.isasyncgen(items):
                await items.aclose()


def _or_crash(function: Callable[..., Any], *args: Any) -> Any:
    """asyncio would keep an exception of our own code in the task, and the caller would wait for ever."""
    try:
        return function(*args)
    except Exception:
        crash()


async def _asynchronously(items: Any) -> Any:
    for item in items:
        yield item


def on_new_thread(executor: "Executor", limit: int, name: str) -> AsyncRunner:
    runner = AsyncRunner(executor, limit)

    def run() -> None:
        asyncio.set_event_loop(runner.loop)
        runner.run()

    thread = HostThread(run, name)
    thread.start()
    runner.thread_id = thread.ident or 0
    return runner

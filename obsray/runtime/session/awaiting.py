"""References as futures, for asyncio and `concurrent.futures`. Imported when first needed."""

import asyncio
import concurrent.futures
import contextlib
import time
import weakref
from collections import deque
from typing import Any

from obsray.runtime.owner.references import Waiter
from obsray.runtime.owner.refs import Ref
from obsray.runtime.session import blocking
from obsray.runtime.session.objects import content_of
from obsray.telemetry import context


class _Inbox:
    """Wakes futures of one event loop from the session's thread, with one wake-up for all that pile up."""

    def __init__(self) -> None:
        self._due: deque[tuple[asyncio.Future[Any], object]] = deque()
        self._woken = False

    def put(self, future: asyncio.Future[Any], result: object) -> None:
        self._due.append((future, result))
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                future.get_loop().call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        while self._due:
            future, result = self._due.popleft()
            if not future.done():
                future.set_result(result)


_inboxes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Inbox] = weakref.WeakKeyDictionary()


class FutureSignal:
    """A future of the running loop that any thread may set."""

    __slots__ = ("_inbox", "future")

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self._inbox = _inboxes.get(loop) or _inboxes.setdefault(loop, _Inbox())
        self.future: asyncio.Future[Any] = loop.create_future()

    def set(self, result: object = None) -> None:
        self._inbox.put(self.future, result)


async def _outcome(ref: Ref, signal: FutureSignal) -> Any:
    """Raises if the session ends first."""
    session = ref._session
    session.blocking.signals.add(signal)
    try:
        if session.ended is None:
            result = await signal.future
    finally:
        session.blocking.signals.discard(signal)
    session.check_alive(ref)
    return result


async def _lending_cpu(ref: Ref, signal: FutureSignal) -> None:
    """A task that awaits gives its CPU back, as in `get`: what it waits for may need that very CPU."""
    session, loan, lent_at = ref._session, blocking.Signal(), 0.0

    def lend() -> None:
        nonlocal lent_at
        lent_at = time.monotonic()
        session.loop.post(session.blocking.lend, loan, False)

    timer = signal.future.get_loop().call_later(blocking.KEEP_CPU_SECONDS, lend)
    try:
        await _outcome(ref, signal)
        timer.cancel()
        if lent_at and "CPU" in session.job.terms.limits:
            await _cpu_again(ref, loan)
    finally:
        timer.cancel()
        if lent_at:
            blocking.count_lent(lent_at)
            session.loop.post(session.blocking.stop_lending, loan)


async def _cpu_again(ref: Ref, loan: blocking.Signal) -> None:
    """Until the job may hold the CPU again. If this is cancelled, as by a timeout, it takes the CPU at once."""
    session, resumed, task, reported = ref._session, FutureSignal(), context.current(), False

    def report() -> None:
        nonlocal reported
        if task is not None and task.recorded:
            reported = True
            session.blocking.report_limit(task)

    timer = resumed.future.get_loop().call_later(blocking.REPORT_AFTER, report)
    session.loop.post(session.blocking.ask_for_cpu, loan, resumed)
    try:
        await _outcome(ref, resumed)
    except BaseException:
        session.loop.post(session.blocking.take_cpu)
        raise
    finally:
        timer.cancel()
        if reported and task is not None:
            blocking.report_unblocked(task)


async def ready(ref: Ref) -> None:
    session, signal = ref._session, FutureSignal()
    waiter = Waiter([ref], 1, signal.set, False)
    session.objects.when_ready(ref, waiter)
    task, timer, reported = context.running.get(), None, False
    # Only the call's own coroutine counts: one that it has spawned does not hold the call up.
    if task is not None and task.recorded and getattr(task, "coroutine", None) is asyncio.current_task():

        def report() -> None:
            nonlocal reported
            reported = True
            blocking.report_blocked(task, blocking.lacking([ref], 1, None, awaited=True))

        timer = signal.future.get_loop().call_later(blocking.REPORT_AFTER, report)
    lends = session.blocking.lends_cpu and context.on_main_thread is not None
    try:
        await (_lending_cpu if lends else _outcome)(ref, signal)
    except asyncio.CancelledError:
        session.post(session.references.stop_waiting, waiter)
        raise
    finally:
        if timer is not None:
            timer.cancel()
        if reported and task is not None:
            blocking.report_unblocked(task)


async def value_of(ref: Ref) -> Any:
    while True:
        ref._session.check_alive(ref)
        if (value := ref._value) is None:
            await ready(ref)
        elif value.direct:
            return await asyncio.to_thread(ref._session.objects.get_one, ref, None)
        elif value.data is not None:
            return content_of(value)
        else:
            signal = FutureSignal()
            ref._session.post(ref._session.objects.open, [ref], signal.set)
            if isinstance(views := await _outcome(ref, signal), Exception):
                raise views
            if (view := views.get(ref)) is not None:
                return content_of(value, view)


def concurrent_future(ref: Ref) -> concurrent.futures.Future[Any]:
    """Its callbacks are the user's, so they run on a thread of their own and may block."""
    session = ref._session
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def settle() -> None:
        if future.set_running_or_notify_cancel():
            try:
                session.check_alive(ref)
                future.set_result(session.objects.get_one(ref, None))
            except BaseException as error:
                future.set_exception(error)

    session.check_alive(ref)
    session.post(session.references.when_ready, ref, lambda _: session.run_callback(settle))
    return future

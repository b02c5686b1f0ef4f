"""From a capture to samples: which threads ran, which call each one served, and what is worth keeping."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from obsray.base import consumption
from obsray.telemetry import context
from obsray.telemetry.context import TaskContext
from obsray.telemetry.profiling import capture, frames, stillness
from obsray.telemetry.profiling.capture import Capture, RawStack
from obsray.telemetry.profiling.frames import PACKAGE, USER
from obsray.telemetry.profiling.samples import Place, Samples
from obsray.telemetry.profiling.shares import Shares, State

_NOWHERE = Place(0, "")
"""For a thread that serves nobody, such as an idle worker's. Its time is shared out too, and then dropped."""
_CACHED_STACKS = 500
_AWAITING_A_SAMPLE = 2
_KEPT_GIL_SECONDS = 0.2
_OWN_THREADS = ("obsray-sampler", "obsray-io", "obsray-output")
_EVENT_LOOP = "event loop"


def _is_at_socket(raw: RawStack) -> bool:
    return bool(raw) and frames.origin_of(raw[0][1])[0].startswith("obsray/wire/")


class _Thread:
    """What was last read of one thread."""

    def __init__(self, thread: threading.Thread, native_id: int, born_in: str | None) -> None:
        self.name, self.native_id = thread.name[:100], native_id
        self.born_in = born_in
        """The task that was running when it started."""
        self.cpu = self.runnable = 0.0
        self.shares: Shares[Place] = Shares()
        self.stack: RawStack = ()
        self.ran_at = time.monotonic()
        self.is_asleep: bool | None = None
        """Found out once in each long wait."""
        self.children_cpu: float | None = None
        """While it waits for a child process."""


class Observer:
    """The threads and event loops of this process, as of the last capture. It belongs to the sampler's thread."""

    def __init__(self, samples: Samples, is_driver: bool) -> None:
        self.actor: tuple[str, str] | None = None
        """The id and class of the actor that this process is."""
        self.coroutines: list[Callable[[], Sequence[Any]]] = []
        """Each gives the coroutines of one event loop's tasks."""
        self.places: list[Place] = []
        """What the last capture showed that is worth keeping."""
        self.used_cpu = self.crowded = False
        """Whether any thread computed since the capture before, and whether several did."""
        self.between_steps = False
        """Whether an event loop that was busy since the capture before was found in none of its coroutines."""
        self.own_threads: set[int] = set()
        """They run none of the user's code, and are not worth the cost of a look."""
        self._samples, self._is_driver = samples, is_driver
        self._threads: dict[int, _Thread | None] = {}
        self._stacks: dict[RawStack, int] = {}
        self._waits: set[RawStack] = set()
        """The innermost frames in which threads have been seen asleep."""
        self._main, self._pid = threading.main_thread().ident, os.getpid()
        self.looked_at = self._seen_at = self._all_cpu = 0.0
        self._turn = 0
        self._awaited_since: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()

    def start_afresh(self) -> None:
        """Leave out the time up to now."""
        self._threads.clear()
        self.own_threads = {each.ident or 0 for each in threading.enumerate() if each.name in _OWN_THREADS}
        self._meet_threads(None)
        for thread in filter(None, self._threads.values()):
            thread.cpu = consumption.cpu_seconds(thread.native_id) or 0.0
            thread.runnable = consumption.runnable_seconds(self._pid, thread.native_id) or 0.0
        self.looked_at = time.monotonic()

    def take(self, seen: Capture, interval: float | None, known: float) -> None:
        """`interval` is the time that this capture speaks for, if that is less than the time since the last.

        `known` seconds of it have been sampled by the raylet.
        """
        now, self._seen_at = time.monotonic(), time.time()
        elapsed, self.looked_at = now - self.looked_at, now
        interval, before = min(interval or elapsed, elapsed), self._seen_at - elapsed
        if self._samples.is_due_to_forget() or len(self._stacks) > _CACHED_STACKS:
            self._stacks.clear()
            if self._samples.is_due_to_forget():
                self._samples.forget()
        used, kept = self._cpu_used(seen), max(1 - known / interval, 0.0) if interval else 1.0
        most, before_all, self._all_cpu = max(used.values(), default=0.0), self._all_cpu, time.process_time()
        self.used_cpu, self.places = most > elapsed / 100, []
        # Threads without a clock here, such as those of BLAS, take no part in the GIL. A driver's I/O thread does.
        others = (self._all_cpu - before_all if self._is_driver else sum(used.values())) - most
        self.crowded = others > elapsed / 10
        kept_gil = not self.crowded and (seen.gil_wait or 0.0) > _KEPT_GIL_SECONDS
        unmoved = (seen.gil_wait or 0.0) if kept_gil else 0.0
        for ident, cpu in used.items():
            thread, runnable = self._threads[ident], 0.0
            assert thread is not None
            if cpu > 0.95 * elapsed:  # It is not worth a look at the rest.
                runnable = max(elapsed - cpu, 0.0)
                thread.runnable += runnable
            elif cpu:
                total = consumption.runnable_seconds(self._pid, thread.native_id) or thread.runnable
                runnable, thread.runnable = max(total - thread.runnable, 0.0), total
            held_gil = seen.gil_wait is not None and cpu == most and cpu + runnable > elapsed / 50
            has_waited = cpu + runnable < 0.8 * (unmoved or elapsed)
            state = self._state(thread, seen.stacks[ident], cpu, held_gil, has_waited)
            place = self._place(ident, thread, seen, state is State.COMPUTING)
            if ident == self._main and self.coroutines:
                self.between_steps = place is _NOWHERE and cpu + runnable > elapsed / 2
            for at, *amounts in thread.shares.add(place, state, elapsed, cpu, runnable, interval, unmoved):
                if at is not _NOWHERE:
                    self._samples.add(
                        at,
                        amounts[0] * kept,
                        amounts[1] * kept,
                        amounts[2] * kept,
                        self._seen_at if at is place else before,
                    )
            thread.stack = seen.stacks[ident]
            if cpu or state is not State.WAITING:
                thread.ran_at, thread.is_asleep, thread.children_cpu = now, None, None
            if place is not _NOWHERE:
                self.places.append(place)
                self._note_stillness(thread, place)
        if self.coroutines:
            self._take_awaiting(seen.on_threads.values(), interval)

    def go_on_if_still(self) -> bool:
        """If no thread has run since the last capture, each still waits where it did, and no capture is needed."""
        threads = list(filter(None, self._threads.values()))
        if self._samples.is_due_to_forget() or any(
            each.shares.state is not State.WAITING or consumption.cpu_seconds(each.native_id) != each.cpu
            for each in threads
        ):
            return False
        now, self._seen_at = time.monotonic(), time.time()
        elapsed, self.looked_at = now - self.looked_at, now
        self.places = []
        for thread in threads:
            if (place := thread.shares.place) and place is not _NOWHERE:
                self.places.append(place)
                self._samples.add(place, 0, 0, elapsed, self._seen_at)
                self._note_stillness(thread, place)
        if self.coroutines:
            self._take_awaiting((), elapsed)
        return True

    def _note_stillness(self, thread: _Thread, place: Place) -> None:
        if (seconds := self.looked_at - thread.ran_at) >= stillness.WORTH_TELLING:
            if thread.is_asleep is None:
                thread.is_asleep = stillness.is_asleep(self._pid, thread.native_id, thread.stack) or (
                    self._is_driver and stillness.stands_by(thread.stack)
                )
            if thread.is_asleep:
                return
            if not self._is_driver and self._child_has_run(thread):
                thread.ran_at = self.looked_at
            else:
                self._samples.stuck[place] = round(seconds, 1)

    def _child_has_run(self, thread: _Thread) -> bool:
        """A download or a database dump may need very little CPU, and still be getting on."""
        if not stillness.waits_for_child(thread.stack):
            return False
        before = thread.children_cpu
        thread.children_cpu = consumption.children_cpu_seconds(self._pid, thread.native_id)
        return before not in (None, thread.children_cpu)

    def _state(self, thread: _Thread, raw: RawStack, cpu: float, held_gil: bool, has_waited: bool) -> State:
        """Whoever held the GIL now waits for it. Any other thread that the kernel would run is in C code."""
        if not cpu and thread.shares.state is State.WAITING:
            return State.WAITING
        if not (held_gil or consumption.is_running(self._pid, thread.native_id)):
            if not self.crowded and len(self._waits) < _CACHED_STACKS:
                self._waits.add(raw[:1])
            return State.WAITING
        # On a busy machine, a thread is often found in a call that has returned, waiting for its turn.
        in_finished_wait = _is_at_socket(raw) or (has_waited and raw[:1] in self._waits)
        return State.READY if in_finished_wait else State.COMPUTING

    def _cpu_used(self, seen: Capture) -> dict[int, float]:
        """By each thread since the last capture."""
        if seen.stacks.keys() != self._threads.keys():
            self._meet_threads(seen.on_main_thread)
            self._threads = {ident: self._threads.get(ident) for ident in seen.stacks}
        used = {}
        for ident, thread in list(self._threads.items()):
            if thread is None:  # It was not started by `threading`, and its clock cannot be found.
                continue
            if (cpu := consumption.cpu_seconds(thread.native_id)) is None:
                del self._threads[ident]  # It has ended, and another may have its ident.
            else:
                used[ident], thread.cpu = cpu - thread.cpu, cpu
        return used

    def _meet_threads(self, task: TaskContext | None) -> None:
        for thread in threading.enumerate():
            if thread.ident and thread.native_id and self._threads.get(thread.ident) is None:
                # After a fork, Python 3.11 still gives the parent's id for the main thread.
                native_id = self._pid if thread.ident == self._main else thread.native_id
                born_in = task.task_id if task and native_id not in context.left_threads else None
                self._threads[thread.ident] = _Thread(thread, native_id, born_in)

    def _place(self, ident: int, thread: _Thread, seen: Capture, running: bool) -> Place:
        is_main, raw = ident == self._main, seen.stacks[ident]
        task = seen.on_threads.get(ident) or (seen.on_main_thread if is_main else None)
        if task is not None and _is_at_socket(raw) and not self._has_users_code(raw[:-1], True):
            return _NOWHERE  # The call is over, and this is its reply.
        if task is None and is_main and not self._is_driver:
            # Between calls. Only an event loop runs the user's code then.
            if not self.coroutines or not self._has_users_code(raw[:-1], running):
                return _NOWHERE
        elif task is None and not is_main:
            helped = seen.on_main_thread
            helps = running or ident in context.awaited_threads
            task = helped if helped and (helps or thread.born_in == helped.task_id) else None
            if not self._has_users_code(raw, running) or not (
                task or running or self.actor or self._is_driver
            ):
                return _NOWHERE
        return self._place_of(raw, thread.name, task, is_main)

    @staticmethod
    def _has_users_code(raw: RawStack, running: bool) -> bool:
        """A package's thread counts only while it runs: most of them wait for ever, and for nothing of the user's."""
        wanted = (USER, PACKAGE) if running else (USER,)
        return any(frames.origin_of(frame[1])[1] in wanted for frame in raw)

    def _place_of(self, raw: RawStack, thread: str, task: TaskContext | None, is_main: bool = False) -> Place:
        if (stack_id := self._stacks.get(raw)) is None:
            stack = frames.stored(raw)
            stack = frames.from_program_start(stack) if is_main and not self._is_driver else stack
            stack_id = self._stacks[raw] = self._samples.define(stack)
        if task is None:
            actor_id, label = self.actor or (None, None)
            return Place(stack_id, thread, None, None, label, actor_id)
        if not task.recorded:
            return Place(stack_id, thread, None, None, task.label, task.actor_id)
        return Place(stack_id, thread, task.task_id, task.attempt, task.label, task.actor_id)

    def _take_awaiting(self, stepped: Collection[TaskContext], interval: float) -> None:
        """A few of the suspended coroutines in turn, each standing for its share of them all."""
        waiting = sorted((each for source in self.coroutines for each in source()), key=id)
        chosen = min(len(waiting), _AWAITING_A_SAMPLE)
        for _ in range(chosen):
            self._turn += 1
            with contextlib.suppress(AttributeError):
                coroutine = waiting[self._turn % len(waiting)]
                raw, task, future = capture.awaiting(coroutine)
                stepping = coroutine.cr_running or any(task is each for each in stepped)
                if not stepping and self._has_users_code(raw, task is not None):
                    self.places.append(place := self._place_of(raw, _EVENT_LOOP, task))
                    self._samples.add(place, 0, 0, interval * len(waiting) / chosen, self._seen_at)
                    if stillness.may_never_end(raw, future):
                        seconds = self.looked_at - self._awaited_since.setdefault(future, self.looked_at)
                        if seconds >= stillness.WORTH_TELLING:
                            self._samples.stuck[place] = round(seconds, 1)

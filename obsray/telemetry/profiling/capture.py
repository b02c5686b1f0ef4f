"""Copying every thread's stack in one step, at a moment that the program did not choose.

A capture is a single call into C: it sleeps, takes the GIL, and copies names and line numbers. No bytecode runs
in between, so no other thread does. No frame is therefore held while the program runs on, and no local variable
lives longer for having been sampled.

A thread that asks for the GIL is made to wait for the switch interval, 5 ms, unless the holder lets go first.
Work that lets go more often would only ever be seen where it does so, which for short tasks is at the socket.
A *prompt* capture lowers the switch interval while it sleeps, and puts it back as soon as it has its copy.
"""

import gc
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, filterfalse, islice, repeat, takewhile
from operator import attrgetter, call
from typing import Any, NamedTuple

from obsray.telemetry import context
from obsray.telemetry.context import TaskContext

RawFrame = tuple[str, str, int | None, int]
"""A function, its file, the line that it is at, and its first line."""
RawStack = tuple[RawFrame, ...]
"""The innermost frame comes first."""

DEEPEST = 200

_PROMPT = 60.5e-6
_HALF_A_MICROSECOND = 0.5e-6
"""Python rounds the switch interval down to whole microseconds."""

_describe = attrgetter("f_code.co_name", "f_code.co_filename", "f_lineno", "f_code.co_firstlineno")
# `ag_running` stays true while an async generator awaits. Its frame has a caller only while it executes.
_SUSPENDED = {
    kind: (
        attrgetter(f"{at}_frame"),
        attrgetter(f"{at}_running" if at != "ag" else "ag_frame.f_back"),
        attrgetter(
            f"{at}_code.co_name", f"{at}_code.co_filename", f"{at}_frame.f_lineno", f"{at}_code.co_firstlineno",
            f"{at}_{awaited}",
        ),
    )
    for kind, at, awaited in (
        ("coroutine", "cr", "await"), ("async_generator", "ag", "await"), ("generator", "gi", "yieldfrom"),
    )
}  # fmt: skip
_own_usage = partial(resource.getrusage, resource.RUSAGE_THREAD)


class Capture(NamedTuple):
    stacks: dict[int, RawStack]
    """By thread ident."""
    on_main_thread: TaskContext | None
    on_threads: dict[int, TaskContext]
    at: float
    """By the monotonic clock."""
    gil_wait: float | None
    """Seconds for which another thread kept the GIL after the sleep. `None` if the GIL was free."""


class Capturer:
    """Takes captures, on the sampler's thread. It remembers the switch interval that the program has chosen."""

    def __init__(self) -> None:
        self.switch_interval = sys.getswitchinterval()

    def after(
        self, sleep: Callable[[float], Any], seconds: float, prompt: bool, skipped: Iterable[int]
    ) -> Capture:
        """The threads in `skipped` are left out."""
        frames: dict[int, Any] = {}
        stacks: dict[int, RawStack] = {}
        # The iterators keep the last frame that they saw, so they too must be dropped within the step.
        walks = [zip(_lazily(frames.keys), _walk(_lazily(frames.values)), strict=True)]
        copy: list[Callable[[], Any]] = [
            partial(list, map(frames.update, map(call, [sys._current_frames]))),
            partial(list, map(bool, map(frames.pop, skipped, repeat(None)))),
            partial(list, map(stacks.update, map(call, [walks.pop]))),
            frames.clear,
        ]
        copying = _without_collection(copy)
        steps: list[Callable[[], Any]] = [
            _own_usage, time.monotonic, partial(sleep, seconds), _own_usage, time.monotonic,
            partial(getattr, context, "on_main_thread"), context.on_threads.copy,
        ]  # fmt: skip
        if not _is_prompt(interval := sys.getswitchinterval()):
            self.switch_interval = interval
        if prompt:
            sys.setswitchinterval(_PROMPT)
        try:
            done: list[Any] = list(map(call, chain(steps, copying)))
        finally:
            self.restore()
        before, began, _, after, ended, on_main_thread, on_threads, *_ = done
        waited = after.ru_nvcsw - before.ru_nvcsw > 1  # The sleep itself is one voluntary switch.
        return Capture(stacks, on_main_thread, on_threads, ended, ended - began - seconds if waited else None)

    def restore(self) -> None:
        """Put the program's switch interval back, unless it has set another meanwhile."""
        if _is_prompt(sys.getswitchinterval()):
            sys.setswitchinterval(self.switch_interval + _HALF_A_MICROSECOND)


def awaiting(coroutine: Any) -> tuple[RawStack, TaskContext | None, Any]:
    """Where a suspended coroutine waits, the call that it is, and the future that it awaits.

    Raises `AttributeError` if it has ended, or is running.
    """
    frames: list[RawFrame] = []
    task = future = None
    while coroutine is not None and len(frames) < DEEPEST:
        kind = type(coroutine).__name__
        if isinstance(coroutine, context.Stepped):
            task, coroutine = coroutine.task, coroutine.coroutine
        elif kind in _SUSPENDED:
            frame, coroutine = _suspended(coroutine, *_SUSPENDED[kind])
            frames.append(frame)
        elif kind == "FutureIter":
            future, coroutine = next(iter(gc.get_referents(coroutine)[-1:]), None), None
        else:  # `async for` waits on a helper, which alone refers to the generator.
            coroutine = (
                next(iter(gc.get_referents(coroutine)), None) if kind == "async_generator_asend" else None
            )
    return tuple(reversed(frames)), task, future


def _suspended(
    coroutine: Any, frame_of: "attrgetter[Any]", is_running: "attrgetter[Any]", describe: "attrgetter[Any]"
) -> tuple[RawFrame, Any]:
    """Its frame, and what it awaits.

    Asking a running coroutine what it awaits can crash Python 3.11. So the check and the question are one call into
    C, during which no other thread can resume it.
    """
    found: list[Any] = []
    waiting = filterfalse(is_running, filter(frame_of, [coroutine]))
    list(map(call, _without_collection([partial(found.extend, map(describe, waiting))])))
    if not found:
        raise AttributeError("it is not suspended")
    return found[0][:4], found[0][4]


def _without_collection(steps: list[Callable[[], Any]]) -> Iterator[Callable[[], Any]]:
    """A collection would run the program's finalizers, and so other threads, and in Python 3.11 could deadlock."""
    by_state = {True: [gc.disable, *steps, gc.enable], False: steps}
    return chain.from_iterable(map(by_state.__getitem__, map(call, [gc.isenabled])))


def _is_prompt(interval: float) -> bool:
    return 0 <= _PROMPT - interval < 2 * _HALF_A_MICROSECOND


def _lazily(source: Callable[[], Any]) -> Iterator[Any]:
    return chain.from_iterable(map(call, [source]))


def _walk(innermost: Iterator[Any]) -> Iterator[RawStack]:
    """Each frame's stack, by following `f_back`, without any Python code."""
    paths = map(accumulate, map(chain, zip(innermost), repeat(repeat("f_back"))), repeat(getattr))
    frames = map(islice, map(takewhile, repeat(bool), paths), repeat(DEEPEST))
    return map(tuple, map(map, repeat(_describe), frames))

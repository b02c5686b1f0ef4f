"""Which task the calling code runs in, for whatever is recorded or submitted from there."""

from contextvars import ContextVar
from typing import Any

import msgspec


class TraceParent(msgspec.Struct, array_like=True, gc=False):
    """The trace context that travels in a call's envelope."""

    trace_id: str
    span_id: str | None
    """The span that was current at `.remote()`; `None` if the task starts a trace."""
    sampled: bool = True
    baggage: dict[str, str] | None = None
    link: tuple[str, str] | None = None
    """The trace and span that this one was split from, because that span has too many children."""


class TaskContext(msgspec.Struct, gc=False):
    """The attempt of a task that some code runs in, with its place in a trace."""

    task_id: str
    attempt: int
    label: str
    actor_id: str | None
    trace_id: str
    span_id: str
    """This attempt's span. For a call that records no events, the caller's."""
    sampled: bool = True
    baggage: dict[str, str] | None = None
    recorded: bool = True
    """False for a call made with `enable_task_events=False`."""
    children: int = 0
    blocked: float = 0.0
    """For how many seconds it has lent its CPUs to others while it waited."""
    blocked_until: float = 0.0


running: ContextVar[TaskContext | None] = ContextVar("obsray_task", default=None)

on_main_thread: TaskContext | None = None
"""The task of a worker that runs one at a time. Threads which that task starts inherit no context."""

on_threads: dict[int, TaskContext] = {}
"""In an actor whose calls overlap, the call that each thread is executing, for the sampler to read."""


awaited_threads: set[int] = set()
"""Threads that do the work of the main thread's call, which only waits for them. Their waits are that call's."""


left_threads: set[int | None] = set()
"""The native ids of the threads that were alive when the main thread's last call ended. No later call started them."""


def current() -> TaskContext | None:
    return running.get() or on_main_thread


class Stepped:
    """An async call's coroutine, wrapped so that its steps can be timed. The sampler looks through it."""

    __slots__ = ("coroutine", "task")
    coroutine: Any
    task: TaskContext

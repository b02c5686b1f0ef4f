"""For libraries: several requests in one unrecorded actor call, each running as if it had a call of its own."""

import contextvars

from msgspec.structs import replace

from obsray.base import current
from obsray.runtime.executor.running import Running
from obsray.telemetry import context

Trace = tuple[str, str, bool, dict[str, str] | None]
"""A trace's id, the id of the sender's span, whether that is sampled, and its baggage."""


def new_part(trace: Trace) -> contextvars.Context:
    """A context in which code is in that trace, and the tasks that it submits are its own children."""
    call, part = context.running.get(), contextvars.Context()
    assert isinstance(call, Running) and not call.recorded
    running = replace(
        call, task_id=current.require_session().task_ids.next(), trace_id=trace[0], span_id=trace[1],
        sampled=trace[2], baggage=trace[3], coroutine=None,
    )  # fmt: skip
    part.run(context.running.set, running)
    return part


def cancel_part(part: contextvars.Context) -> None:
    """Cancel the tasks that it has submitted. Its own code is the library's to stop."""
    running, session = part[context.running], current.require_session()
    assert isinstance(running, Running)
    running.cancelled = True
    session.post(session.owner.cancel_children, running.task_id)

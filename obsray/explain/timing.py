"""Where an attempt's time went, from the times in its final event."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from obsray.history.model import Record

TIMES = ("submitted", "ready", "leased", "sent", "started", "ended")


class Phases(NamedTuple):
    """The nanoseconds that an attempt waited for arguments, resources and a worker, and then ran."""

    arguments: int
    resources: int
    """For an actor's call, the time until its actor could take it."""
    worker: int
    running: int

    @property
    def total(self) -> int:
        return self.arguments + self.resources + self.worker + self.running


def phases(times: Mapping[str, Any], final_time: int) -> Phases | None:
    """A time that is absent equals the one before it, or the end if the attempt got no further."""
    submitted = times.get("submitted")
    if submitted is None:
        return None
    started = times.get("started")
    ended = times.get("ended") or final_time
    ready = times.get("ready") or submitted
    placed = times.get("leased") or times.get("sent") or (ready if started else ended)
    begun = started or ended
    if times.get("actor"):
        placed = begun
    spans = (ready - submitted, placed - ready, begun - placed, ended - begun)
    return Phases(*(max(span, 0) for span in spans))


_NOT_YET_RUNNING = ("PENDING", "WAITING", "STARTING", "DEPLOYING")


def waited_and_ran(record: Record, now: int) -> tuple[int, int | None]:
    """The nanoseconds before it first began, and since then. The second is `None` if it has not begun."""
    end = now if record.open else record.ended or (record.transitions[-1].time if record.transitions else now)
    steps = record.transitions if record.open else record.transitions[:-1]
    began = next((step.time for step in steps if step.state not in _NOT_YET_RUNNING), None)
    submitted = record.started
    if record.entity == "task":
        times = record.attributes
        submitted, began, end = (
            times.get("submitted") or submitted,
            times.get("started") or began,
            times.get("ended") or end,
        )
    return max((began or end) - submitted, 0), None if began is None else max(end - began, 0)

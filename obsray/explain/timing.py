"""Where an attempt's time went, from the times in its final event."""

from collections.abc import Mapping
from typing import Any, NamedTuple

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

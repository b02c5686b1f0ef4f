"""The accounts of one execution."""

import os
from dataclasses import dataclass, field
from typing import Any

SETBACKS = {
    "retries": ("task", "retried"),
    "rebuilds": ("task", "run again for lost blocks"),
    "bad_rows": ("bad row", "set aside"),
    "errored_blocks": ("block", "dropped after an error"),
    "resumed_inputs": ("input", "already written by an earlier run"),
}


class ExecutionId(str):
    """`obsray.why` takes whatever has an `id` with a `hex()`."""

    def hex(self) -> str:
        return str(self)


def new_id() -> str:
    return os.urandom(8).hex()


@dataclass
class StageStats:
    """The rows, bytes and time of one stage, summed over its tasks."""

    name: str
    rows_in: int = 0
    rows: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def add(self, other: "StageStats", sign: int = 1) -> None:
        self.rows_in += sign * other.rows_in
        self.rows += sign * other.rows
        self.nbytes += sign * other.nbytes
        self.seconds += sign * other.seconds
        self.cpu_seconds += sign * other.cpu_seconds


@dataclass(frozen=True)
class Wait:
    """Why an operator that has work runs none of it."""

    reason: str
    message: str
    cause: str | None = None
    """The task or actor that waits."""


@dataclass(frozen=True)
class Incident:
    """Something that went wrong in an operator or was noticed there, and did not end it."""

    event: str
    message: str
    task: str | None = None
    figures: dict[str, Any] | None = None
    """The event's attributes, if they are not the operator's counts of setbacks."""


@dataclass
class OperatorStats:
    """The state and figures of one operator."""

    name: str
    id: str = field(default_factory=new_id)
    state: str = "PENDING"
    stages: list[StageStats] = field(default_factory=list)
    row_by_row: frozenset[str] = frozenset()
    """The stages that call a function for each row."""
    tasks: int = 0
    running: int = 0
    planned_tasks: int | None = None
    """How many tasks it will have run in the end, once that is known."""
    finished_tasks: int = 0
    blocks: int = 0
    rows: int = 0
    nbytes: int = 0
    queued_bytes: int = 0
    seconds: float = 0.0
    """From its first task until now, or its end."""
    unreported_seconds: float = 0.0
    """What running tasks have spent since their last report."""
    held_back_seconds: float = 0.0
    starting_seconds: float = 0.0
    """Time with work and no task running: workers start, and inputs are fetched or restored."""
    waited_seconds: float = 0.0
    """The part of that in stretches long enough to be reported."""
    slots: int = 1
    """How many of its tasks could run at once."""
    limited_by: str = "CPU"
    """What sets `slots`: a resource, `concurrency`, `actors`, or `borrowing`."""
    wait: Wait | None = None
    follows_keys: bool = False
    """It is a read that starts only when a join has the keys of its other side."""
    failed_task: str | None = None
    retries: int = 0
    rebuilds: int = 0
    """Tasks that ran again because their blocks were lost."""
    bad_rows: int = 0
    errored_blocks: int = 0
    resumed_inputs: int = 0
    """Inputs that it skips, since an earlier run wrote their rows."""
    untold: list[Incident] = field(default_factory=list)
    """Those that have no event yet."""

    @property
    def reported_seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)

    @property
    def busy_seconds(self) -> float:
        return self.reported_seconds + self.unreported_seconds

    def setbacks(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in SETBACKS}

    def summary(self) -> dict[str, Any]:
        return {
            "rows": self.rows, "bytes": self.nbytes, "blocks": self.blocks, "tasks": self.tasks,
            "seconds": round(self.seconds, 4), "busy_seconds": round(self.busy_seconds, 4),
            "held_back_seconds": round(self.held_back_seconds, 4), "slots": self.slots,
            **self.setbacks(),
            "stages": [
                {"name": s.name, "rows": s.rows, "bytes": s.nbytes, "seconds": round(s.seconds, 4)}
                for s in self.stages
            ],
        }  # fmt: skip


@dataclass
class ExecutionStats:
    """The figures of one execution and of its operators."""

    label: str
    operators: list[OperatorStats] = field(default_factory=list)
    id: str = field(default_factory=new_id)
    seconds: float = 0.0
    consumer_seconds: float = 0.0
    """Time between the consumer's getting a block and its asking for the next."""
    iterated: bool = False
    """The consumer is the user's loop, not a method of the dataset."""

"""What workers and their controller say to each other.

Workers meet at every `report` and collective. Each sends an `Arrival` and waits; once all have, the controller
answers each with the same `Release`.
"""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from obsray.train.checkpoint import Checkpoint


class CheckpointUploadMode(enum.Enum):
    """Whether `report` uploads a checkpoint before it returns, in the background, or not at all."""

    SYNC = "SYNC"
    ASYNC = "ASYNC"
    NO_UPLOAD = "NO_UPLOAD"


class CheckpointConsistencyMode(enum.Enum):
    """Both mean the same here, since checkpoints are not validated."""

    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


class ReportedCheckpointStatus(enum.Enum):
    """How far a reported checkpoint has got."""

    COMMITTED = "COMMITTED"


@dataclass(frozen=True)
class ReportedCheckpoint:
    """A checkpoint with the metrics that were reported with it."""

    checkpoint: Checkpoint
    metrics: dict[str, Any]
    status: ReportedCheckpointStatus = ReportedCheckpointStatus.COMMITTED


class Step(NamedTuple):
    """The seconds between two reports of one rank, and how many of them went to waiting for gradients."""

    seconds: float
    waited: float


@dataclass
class Arrival:
    """A worker's word that it has reached a call that all ranks must make."""

    call: str
    """`report`, `barrier` or `broadcast_from_rank_zero`."""
    value: Any = None
    step: Step = field(default=Step(0, 0))
    staged: str | None = None
    """The token under which this rank uploaded checkpoint files."""
    checkpoint_name: str | None = None
    upload_seconds: float = 0


class Release(NamedTuple):
    """The controller's answer, once all ranks have reached that call."""

    value: Any = None
    kept: list[ReportedCheckpoint] | None = None
    """Every checkpoint that is kept, if that has changed."""


class Ended(NamedTuple):
    """The training function has returned or raised, at this time."""

    time: float


class Whereabouts(NamedTuple):
    """Where a worker that has not reached the call is now."""

    stack: str
    in_collective: bool

"""A new head takes over the submitted jobs of the head before it.

A job that had not started is started. One whose command runs on another node is followed again. One whose
command ran on that head has died with it, and is never run a second time.
"""

import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from obsray.base import ids, layout
from obsray.jobs.model import JobErrorType, JobStatus
from obsray.jobs.registry import Registry
from obsray.jobs.submission import State, Submission
from obsray.wire.messages.base import Failure

if TYPE_CHECKING:
    from obsray.history.readers.history import History

_RECENT = 600 * 10**9
"""A job that ended longer ago than this has had its last event stored, and its resources freed."""


def copy_from(registry: Registry, root: Path, epoch: int) -> None:
    """This disk may have folders from an earlier turn as the head. The registry is newer than they are."""
    names = registry.names("state")
    for stale in set(root.glob("*/")) - {root / name for name in names}:
        shutil.rmtree(stale, ignore_errors=True)
    stopped = set(registry.names("stop"))
    for submission in (Submission(root / name) for name in names):
        state = msgspec.json.decode(registry.get("state", submission.folder) or b"", type=State)
        if (here := submission.load()) is not None and here.epoch == epoch:
            continue
        if here is not None and here.entity_id != state.entity_id:
            shutil.rmtree(submission.folder, ignore_errors=True)
        layout.make_private(submission.folder)
        submission.output_owed_path.touch()
        if submission.folder.name in stopped:
            layout.write_bytes(submission.stop_path, registry.get("stop", submission.folder) or b"")
        submission.write(state)


def inherited(submissions: Iterator[Submission], epoch: int) -> list[tuple[Submission, State]]:
    """Those that may still need something done, in the order of their submission."""
    found = [(each, state) for each in submissions if (state := each.load()) and state.epoch < epoch]
    recent = [(each, state) for each, state in found if time.time_ns() - (state.ended or 1 << 63) < _RECENT]
    return sorted(recent, key=lambda pair: pair[1].submitted)


def can_go_on(state: State) -> bool:
    return state.status is JobStatus.PENDING or (state.status is JobStatus.RUNNING and bool(state.actor_id))


def end_with_its_head(submission: Submission, state: State, deaths: Mapping[str, Failure | None]) -> None:
    if submission.stop_path.exists():
        submission.end_as_asked(state)
        return
    state.error_type = JobErrorType.JOB_SUPERVISOR_ACTOR_DIED
    message = (
        f"The command ran on the head, node {ids.short(state.node_id or '')}, which was lost. It was not seen to "
        "finish, and its last output may be missing. It has not been run again."
    )
    death = deaths.get(state.node_id or "")
    submission.move(state, JobStatus.FAILED, message, "NODE_DIED", death.caused_by if death else None)


def repeat_lost_endings(ended: Iterable[tuple[Submission, State]], history: "History") -> None:
    """A job's last event may have been only on the disk of the head that was lost."""
    for submission, state in ended:
        record = next(iter(history.lookup(state.entity_id)), None)
        if record is None or record.open or record.inferred:
            submission.announce(state)

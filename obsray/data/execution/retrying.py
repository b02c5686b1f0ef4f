"""What becomes of a task whose attempt has failed."""

import enum
import time
from collections.abc import Sequence
from typing import Any

import obsray
from obsray.data.execution import failures
from obsray.data.execution.attempts import Attempt, Task
from obsray.data.execution.bisection import Witness
from obsray.data.execution.launchers import beside_me, remote
from obsray.data.execution.losses import Losses
from obsray.data.execution.reporter import error_text
from obsray.data.work.lineage import Block

_UNSTARTED_RETRIES = 30
"""A task that was only queued behind a crash uses none of its retries. But it may be what crashes."""
_CRASHES_PER_BAD_ROW = 12


class Fate(enum.Enum):
    RETRY = enum.auto()
    WAIT_FOR_INPUTS = enum.auto()
    DROP = enum.auto()
    FAIL = enum.auto()


def decide(task: Task, attempt: Attempt, error: Exception, losses: Losses) -> Fate:
    started = attempt.reported_at is not None
    if not started and _lost_any(task.inputs, attempt.sent):
        task.failures["inputs"] += 1
        return Fate.WAIT_FOR_INPUTS
    if not failures.is_crash(error):
        verdict = failures.verdict_on(error)
        if _spend(task, "errors", verdict.retries):
            task.not_before = time.monotonic() + failures.RETRY.delay(task.failures["errors"])
            return Fate.RETRY
        dropped = verdict.droppable and not task.rebuilds and losses.may_drop_block(task.unit)
        return Fate.DROP if dropped else Fate.FAIL
    recipe = task.lineage.job.recipe
    searches = recipe.tolerance.sets_rows_aside and task.lineage.final
    if searches and any(stage.calls_user for stage in recipe.stages) and _narrowed_down(task, error):
        return Fate.RETRY
    retries = recipe.tolerance.retries
    if started or retries <= 0:
        return Fate.RETRY if _spend(task, "crashes", retries) else Fate.FAIL
    return Fate.RETRY if _spend(task, "unstarted", retries + _UNSTARTED_RETRIES) else Fate.FAIL


def _spend(task: Task, kind: str, most: int) -> bool:
    task.failures[kind] += 1
    return most < 0 or task.failures[kind] <= most


def _lost_any(blocks: Sequence[Block], sent: Sequence[Any]) -> bool:
    """Find out which inputs are lost, all at once, so that their rebuilds can share work."""
    lost = [block.value is not value or block.probe() for block, value in zip(blocks, sent, strict=True)]
    return any(lost)


def _narrowed_down(task: Task, error: Exception) -> bool:
    """Whether the next attempt will know more than this one about the row that crashes it."""
    if task.witness is None:
        task.witness = remote(Witness).options(num_cpus=0, scheduling_strategy=beside_me()).remote()
        return True
    call = obsray.get(task.witness.swap.remote(None))
    if call is None:
        return False
    crashes = task.lineage.assignment.crashes
    crashes.add(call, error_text(error))
    return _spend(task, "searches", _CRASHES_PER_BAD_ROW * (1 + len(crashes.fatal)))

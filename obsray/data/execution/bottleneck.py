"""Names what limits an execution, and what to change. No I/O."""

from dataclasses import dataclass

from obsray.base import formatting
from obsray.data.work.stats import (
    SETBACKS,
    ExecutionStats,
    OperatorStats,
    StageStats,
)

_SMALL_READS = ("ReadCSV", "ReadJSON", "ReadText")
_EXCHANGES = ("Sort", "RandomShuffle", "Repartition", "Join", "Group", "Aggregate")


@dataclass(frozen=True)
class Bottleneck:
    """What limits an execution, in words for the user."""

    name: str
    """A stage, a whole operator if its tasks have not reported yet, or `consumer`."""
    operator_id: str | None
    summary: str
    advice: str


def find(stats: ExecutionStats) -> Bottleneck | None:
    if waiting := next((op for op in stats.operators if op.wait), None):
        assert waiting.wait is not None
        advice = "Free or add those resources, or ask for fewer with num_cpus, num_gpus or resources."
        return Bottleneck(waiting.name, waiting.id, waiting.wait.message, advice)
    slowest = max(stats.operators, key=_load, default=None)
    load = _load(slowest) if slowest else 0.0
    if stats.iterated and stats.consumer_seconds > max(load, stats.seconds / 2):
        return Bottleneck(
            "consumer",
            None,
            f"The loop that consumes the dataset took {formatting.seconds(stats.consumer_seconds)} of "
            f"{formatting.seconds(stats.seconds)}.",
            "The dataset keeps up. Speed up the loop, or share it among workers with streaming_split.",
        )
    if slowest is None or not load:
        return None
    if slowest.waited_seconds > load / 2:
        return Bottleneck(
            slowest.name,
            slowest.id,
            f"{slowest.name} waited {formatting.seconds(slowest.waited_seconds)} for its "
            f"{'actors' if slowest.limited_by == 'actors' else 'tasks'} to start.",
            "Free or add resources; if a constructor is slow, give each actor more data or reuse the result.",
        )
    stage = max(slowest.stages, key=lambda s: s.seconds, default=None)
    if stage is None or slowest.unreported_seconds > stage.seconds:
        only = stage.name if stage and len(slowest.stages) == 1 else slowest.name
        stage = StageStats(only, seconds=slowest.busy_seconds, cpu_seconds=slowest.busy_seconds)
    share = stage.seconds / max(sum(op.busy_seconds for op in stats.operators), 1e-9)
    summary = (
        f"{stage.name} took {formatting.seconds(stage.seconds)}, {share:.0%} of all task time, with "
        f"{formatting.count(_width(slowest), 'task')} at a time."
    )
    return Bottleneck(stage.name, slowest.id, summary, _advice(slowest, stage))


def _width(operator: OperatorStats) -> int:
    return max(1, min(operator.slots, operator.tasks))


def _load(operator: OperatorStats) -> float:
    """How long the operator would take if it never lacked input or room for output."""
    return operator.busy_seconds / _width(operator) + operator.waited_seconds


def _advice(operator: OperatorStats, stage: StageStats) -> str:
    if stage.name.startswith(_EXCHANGES):
        if operator.starting_seconds > max(1, operator.busy_seconds / _width(operator)):
            return (
                f"Its tasks waited {formatting.seconds(operator.starting_seconds)} more for workers and inputs. "
                "If those spilled, raise object_store_memory, or drop rows and columns before it."
            )
        return "Drop rows and columns before it, or add nodes."
    if operator.tasks < operator.slots and operator.state != "RUNNING":
        return (
            f"It had {formatting.count(operator.tasks, 'block')} for {operator.slots} slots: read with "
            f"override_num_blocks={2 * operator.slots}, split the files, or repartition before it."
        )
    if operator.limited_by == "actors":
        return f"Its pool has {formatting.count(operator.slots, 'actor')}: raise concurrency, or the pool's size."
    if operator.limited_by == "concurrency":
        return f"concurrency={operator.slots} holds it back: raise it, or leave it out."
    if operator.limited_by == "borrowing":
        return "Actors hold the CPUs that its tasks need: make the actor pool smaller, or add CPUs."
    if stage.cpu_seconds < stage.seconds / 4:
        return "It is mostly off the CPU: if it waits for I/O, run more at once with num_cpus=0.25."
    if stage.name in operator.row_by_row:
        return "It calls Python for each row: use map_batches with numpy or pyarrow, or an expression."
    if stage.name in _SMALL_READS:
        return "Parsing text is slow: keep the data as Parquet, or add CPUs."
    if stage.name.startswith("Read"):
        return "Read less, with select_columns or a partition_filter, or add CPUs."
    return f"It uses all the {operator.limited_by} that it can get: make it cheaper, or add nodes."


def describe(stats: ExecutionStats) -> str:
    """The text of `Dataset.stats()`."""
    lines = []
    for number, op in enumerate(stats.operators, 1):
        lines.append(
            f"Operator {number} {op.name}: {formatting.count(op.tasks, 'task')}, "
            f"{formatting.count(op.blocks, 'block')}, "
            f"{formatting.count(op.rows, 'row')}, {formatting.size(op.nbytes)} in {formatting.seconds(op.seconds)}"
        )
        lines += [
            f"  {s.name}: {formatting.seconds(s.seconds)} (CPU {formatting.seconds(s.cpu_seconds)}), "
            f"{formatting.count(s.rows, 'row')} and {formatting.size(s.nbytes)} out"
            for s in op.stages
        ]
        lines += [
            f"  {formatting.count(count, SETBACKS[name][0])} {SETBACKS[name][1]}"
            for name, count in op.setbacks().items()
            if count
        ]
        if op.held_back_seconds >= 0.05:
            lines.append(
                f"  held back for {formatting.seconds(op.held_back_seconds)}, as its output was not taken"
            )
    lines.append(f"Dataset {stats.id[:8]}: {formatting.seconds(stats.seconds)}")
    if found := find(stats):
        lines += [f"Bottleneck: {found.summary}", found.advice]
    return "\n".join(lines)

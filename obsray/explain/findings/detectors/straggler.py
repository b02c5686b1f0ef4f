"""STRAGGLER: a task that runs far longer than others of its label, or a node on which they all do.

Long attempts are found in the small tables of usage and samples. Events are read only for their labels.
"""

import collections
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from obsray.explain import wording
from obsray.explain.evidence import Record
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import Culprit, Window, is_importing, where
from obsray.explain.model import Finding
from obsray.explain.profiles import stacks
from obsray.explain.wording import SECOND

LEAST_SECONDS, LEAST_PEERS = 10, 3
TIMES_THE_MEDIAN, TIMES_THE_SLOW = 6, 3
"""The slow peer is the one that is slower than nine in ten, so that tasks which are all uneven do not count."""
_SPAN, _PEERS_SPAN, _MOST_PEERS, _MOST_LONG = 30, 900, 200, 100


class Attempt(NamedTuple):
    seconds: float
    cpu_seconds: float | None
    input_bytes: int
    node_id: str | None


def _long_attempts(window: Window) -> list[Record]:
    """Those that were seen over several seconds, the earliest first."""
    rows = pa.concat_tables(
        window.rows(table, _SPAN, ["task_id", "time"]) for table in ("usage", "samples")
    ).drop_null()
    seen = rows.group_by("task_id", use_threads=False).aggregate([("time", "min"), ("time", "max")])
    seen = seen.filter(pc.greater(pc.subtract(seen["time_max"], seen["time_min"]), SECOND)).sort_by(
        "time_min"
    )
    # On one node nothing shorter matters.
    if len({process.node_id for process in window.processes}) < 2:
        seen = seen.filter(
            pc.greater(pc.subtract(seen["time_max"], seen["time_min"]), (LEAST_SECONDS - 3) * SECOND)
        )
    found = window.evidence.several(seen["task_id"][:_MOST_LONG].to_pylist()).values()
    return [record for record in found if record.state in ("RUNNING", "FINISHED") and record.label]


def _began(task: Record) -> int:
    return next((step.time for step in task.transitions if step.state == "RUNNING"), task.started)


def _seconds(task: Record, window: Window) -> float:
    return float(task.attributes.get("run_seconds") or ((task.ended or window.now) - _began(task)) / SECOND)


def _slow(seconds: Sequence[float]) -> float:
    return sorted(seconds)[int(0.9 * len(seconds) - 0.1)]


def _peers(tasks: list[Record], window: Window) -> dict[str | None, Attempt]:
    span = (window.now - _began(tasks[0])) / SECOND + _PEERS_SPAN
    return {
        event.entity_id: Attempt(
            details["run_seconds"], details.get("cpu_seconds"), details.get("input_bytes", 0), event.node_id
        )
        for event in window.events("task.finished", span, label=tasks[0].label, limit=_MOST_PEERS)
        if event.job_id == tasks[0].job_id and "run_seconds" in (details := event.attributes)
    }  # fmt: skip


def _slow_nodes(tasks: list[Record], peers: list[Attempt], window: Window) -> Iterator[Finding]:
    for node_id in {task.node_id for task in tasks}:
        here = [peer.seconds for peer in peers if peer.node_id == node_id]
        others = [peer for peer in peers if peer.node_id != node_id]
        if len(here) < 2 or len(others) < LEAST_PEERS or sum(here) < LEAST_SECONDS:
            continue
        elsewhere, inputs = (
            [peer.seconds for peer in others],
            [peer.input_bytes for peer in peers if peer.node_id == node_id],
        )
        if min(here) < TIMES_THE_SLOW * _slow(elsewhere) or min(inputs) > 2 * max(
            peer.input_bytes for peer in others
        ):
            continue
        own, usual = statistics.median(here), statistics.median(elsewhere)
        there = [task for task in tasks if task.node_id == node_id]
        yield Finding(
            key=f"{tasks[0].label} {node_id}",
            entity="node",
            entity_id=node_id or "",
            label=tasks[0].label,
            job_id=tasks[0].job_id,
            node_id=node_id,
            since=_began(there[0]),
            affected=[task.entity_id for task in there],
            until=None if any(task.open for task in there) else max(task.ended or 0 for task in there),
            summary=f"Node {wording.short(node_id or '')} is to blame for slow {tasks[0].label} tasks. They take "
            f"{wording.duration(own * SECOND)} there, and {wording.duration(usual * SECOND)} on other nodes.",
            advice=_NODE_ADVICE.format(wording.short(node_id or "")),
            evidence={"seconds": own, "median_seconds": usual, "peers": len(others), "blame": "node"},
        )


_NODE_ADVICE = (
    "See what else runs on that machine, and how its disk and network do. `obsray drain {}` takes it out."
)
_INPUT_ADVICE = "Look at the arguments that it was given. Split large inputs, so that tasks get equal work."


def _blame(task: Record, seconds: float, peers: list[Attempt], window: Window) -> tuple[str, str]:
    """`input`, `node` or `unknown`, and the reason in words."""
    size, usual_size = (
        task.attributes.get("input_bytes", 0),
        statistics.median(peer.input_bytes for peer in peers),
    )
    if size > 3 * max(usual_size, 1024):
        return (
            "input",
            f"Its input is to blame: it is {wording.size(size)}, and theirs "
            f"{wording.size(usual_size) if usual_size else 'under 1 KiB'}.",
        )
    spent = window.spent(seconds + _SPAN, "task_id", [task.entity_id])
    cpu = task.attributes.get("cpu_seconds") or sum(each.cpu_seconds for each in spent)
    usual_cpu = statistics.median(peer.cpu_seconds or 0 for peer in peers)
    lacking = sum(each.seconds - each.cpu_seconds - each.waiting_seconds for each in spent)
    if cpu > max(3 * usual_cpu, seconds / 50):
        times = f"{wording.duration(cpu * SECOND)} of CPU time, and they used {wording.duration(usual_cpu * SECOND)}"
        return "input", f"Its input is to blame, not its node: it has used {times}."
    if lacking > seconds / 2:
        return (
            "node",
            f"Node {wording.short(task.node_id or '')} is to blame: the task has mostly waited for a CPU.",
        )
    here = [peer.seconds for peer in peers if peer.node_id == task.node_id]
    if here and statistics.median(here) < seconds / TIMES_THE_MEDIAN:
        return (
            "input",
            "Its input is to blame, or what it waits for: the same node ran others at the usual speed.",
        )
    if here:
        return "unknown", ""
    return "node", f"Node {wording.short(task.node_id or '')} may be to blame: none of the others ran there."


def _is_excused(task: Record, seconds: float, window: Window) -> bool:
    """It waits for other tasks, is stalled, or is a process's first call and loads what later ones use."""
    spent = window.spent(seconds + _SPAN, "task_id", [task.entity_id])
    in_obsray = sum(each.waiting_seconds for each in spent if stacks.ends_in_obsray(each.stack))
    if (
        in_obsray > seconds / 2
        or is_importing(spent, seconds / 4)
        or (not spent and window.count("task.blocked", seconds + _SPAN, entity_id=task.entity_id))
    ):
        return True
    if any(
        each.task_id == task.entity_id and each.stuck_seconds > seconds / 2 for each in window.stuck_threads
    ):
        return True
    if not task.attributes.get("actor"):
        return False
    earlier = window.events(
        "task.finished",
        (window.now - _began(task)) / SECOND + _PEERS_SPAN,
        label=task.label,
        worker=task.worker_id,
        limit=_MOST_PEERS,
    )
    return not task.open and bool(earlier) and earlier[0].entity_id == task.entity_id and len(earlier) > 1


def _stragglers(
    tasks: list[Record], finished: dict[str | None, Attempt], window: Window
) -> Iterator[Finding]:
    long = [task for task in tasks if _seconds(task, window) >= LEAST_SECONDS]
    for task in long:
        seconds, peers = (
            _seconds(task, window),
            [peer for key, peer in finished.items() if key != task.entity_id],
        )
        # The first to finish are the quickest, and say little while many still run.
        if len(peers) < LEAST_PEERS * len(long):
            return
        times = [peer.seconds for peer in peers]
        usual = statistics.median(times)
        if seconds < max(TIMES_THE_MEDIAN * usual, TIMES_THE_SLOW * _slow(times)) or _is_excused(
            task, seconds, window
        ):
            continue
        blame, because = _blame(task, seconds, peers, window)
        busy = where(window.spent(seconds + _SPAN, "task_id", [task.entity_id]))
        yield Finding(
            **Culprit.of(task)._asdict(),
            key=task.label or "",
            since=_began(task),
            until=task.ended,
            summary=wording.paragraph(
                f"{wording.titled(task)} {'has run' if task.open else 'ran'} for {wording.duration(seconds * SECOND)}. "
                f"The median of {len(peers)} others with its label is {wording.duration(usual * SECOND)}.",
                because,
                busy and f"Its time goes {busy}.",
            ),
            advice=_NODE_ADVICE.format(wording.short(task.node_id or ""))
            if blame == "node"
            else _INPUT_ADVICE,
            evidence={
                "seconds": round(seconds, 1),
                "median_seconds": usual,
                "peers": len(peers),
                "blame": blame,
            },
        )


def find(window: Window) -> Iterator[Finding]:
    groups = collections.defaultdict(list)
    for task in _long_attempts(window):
        groups[task.job_id, task.label].append(task)
    for tasks in groups.values():
        finished = _peers(tasks, window)
        yield from list(_slow_nodes(tasks, list(finished.values()), window)) or _stragglers(
            tasks, finished, window
        )


DETECTORS = [Detector("STRAGGLER", "stragglers", find, "task", needs="usage")]

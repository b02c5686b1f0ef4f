"""MEMORY_GROWTH: a process whose memory keeps rising.

A span of time is cut into equal parts. The least memory of each part must be above that of the part before.
So a model that is loaded once does not count, and neither does a buffer that is filled and freed.
"""

import itertools
from collections.abc import Iterator, Sequence

import pyarrow.compute as pc

from obsray.explain import wording
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import SUSTAINED, Culprit, Window, is_importing, where
from obsray.explain.model import Finding
from obsray.explain.profiles.usage import Process
from obsray.explain.wording import SECOND
from obsray.history.store.selection import one_of

LEAST_GROWTH = {SUSTAINED: 32 << 20, 60: 48 << 20, 300: 64 << 20, 1800: 128 << 20}
"""In bytes, for each span in seconds."""
PARTS = 5
_BYTES_A_PENDING_TASK = 8 << 10
_URGENT_SECONDS = 600


def steady_rate(levels: Sequence[tuple[int, float]], seconds: float, least: float) -> float | None:
    """The rise in each second, if these times and levels rose all through their last `seconds`, by `least`."""
    (end, latest), part = levels[-1], seconds * SECOND / PARTS
    floors: dict[int, tuple[float, int]] = {}
    for time, level in levels:
        if (index := int((end - time) // part)) < PARTS:
            floors[index] = min(floors.get(index, (level, -time)), (level, -time))
    if len(floors) < PARTS:
        return None
    rising = [floors[index][0] for index in reversed(range(PARTS))]
    rises = [after - before for before, after in itertools.pairwise(rising)]
    usual = sorted(rises)[len(rises) // 2]
    a_part_ago = next(level for time, level in reversed(levels) if time <= end - part)
    if min(latest - rising[0], usual * PARTS) < least or min(*rises, latest - a_part_ago) < usual / 5:
        return None
    # The first part is left out of the rate: it may hold the process's start.
    (first, began), (last, ended) = floors[PARTS - 2], floors[0]
    return (last - first) / (began - ended) * SECOND


def _growing(window: Window, spans: Sequence[int]) -> Iterator[tuple[Process, int, float]]:
    living = {process.last.worker_id or "": process for process in window.processes}
    columns = ["worker_id", "time", "memory_bytes", "child_memory_bytes"]
    rows = window.rows("usage", max(spans) + 5, columns, one_of("worker_id", living))
    rows = rows.append_column(
        "level", pc.add(rows["memory_bytes"].fill_null(0), rows["child_memory_bytes"].fill_null(0))
    )
    ranges = rows.group_by("worker_id", use_threads=False).aggregate([("level", "min"), ("level", "max")])
    for each in ranges.to_pylist():
        if each["level_max"] - each["level_min"] < LEAST_GROWTH[spans[0]]:
            continue
        own = rows.filter(pc.equal(rows["worker_id"], each["worker_id"])).sort_by("time")
        levels = list(zip(own["time"].to_pylist(), own["level"].to_pylist(), strict=True))
        for span in spans:
            if rate := steady_rate(levels, span, LEAST_GROWTH[span]):
                process = living[each["worker_id"]]
                if not _is_explained(process, span, rate, window):
                    yield process, span, rate
                    break


def _is_explained(process: Process, span: int, rate: float, window: Window) -> bool:
    """Loading takes memory for a while, and so does a backlog of tasks in the driver that submits them."""
    row = process.last
    if row.role == "driver":
        ended = window.count(["task.finished", "task.failed", "task.cancelled"], span)
        if (window.count("task.submitted", span) - ended) * _BYTES_A_PENDING_TASK > rate * span:
            return True
    if span > 60:
        return False
    if span == SUSTAINED and (actor := window.evidence.record(row.actor_id or "")) and actor.state != "ALIVE":
        return True
    return is_importing(window.spent(span, "worker_id", [row.worker_id or ""]), span / 4)


def _findings(window: Window, spans: Sequence[int]) -> Iterator[Finding]:
    growing = sorted(_growing(window, spans), key=lambda each: -each[2])
    for process, span, rate in growing:
        row, culprit = process.last, Culprit.of_process(process, window)
        memory = (row.memory_bytes or 0) + (row.child_memory_bytes or 0)
        limit, used = (
            window.level("obsray_node_memory_bytes", node_id=process.node_id, state=s)
            for s in ("limit", "used")
        )
        on_node = sum(rate for other, _, rate in growing if other.node_id == process.node_id)
        left = max(limit - used, 0) / on_node if limit else None
        busy = where(window.spent(SUSTAINED, "worker_id", [row.worker_id or ""]))
        summary = wording.paragraph(
            f"{culprit} keeps growing: process {row.pid} holds {wording.size(memory)} of memory, and gains "
            f"{wording.size(rate)} a second.",
            ""
            if left is None
            else f"At this rate node {wording.short(process.node_id)} runs out in {wording.duration(left * SECOND)}.",
            busy and f"Its time goes {busy}.",
        )
        remedy = {"actor": "restart the actor", "job": "work in smaller parts"}.get(
            culprit.entity, "set max_calls on the task"
        )
        yield Finding(
            **culprit._asdict(),
            key=f"{row.role} {culprit.label}",
            since=row.time - span * SECOND,
            summary=summary,
            severity="error" if left is not None and left < _URGENT_SECONDS else "warning",
            advice=f"Look for a list, dict or cache that is added to and never emptied. Until it is fixed, {remedy}.",
            affected=[row.worker_id or ""],
            evidence={
                "pid": row.pid,
                "memory_bytes": memory,
                "bytes_per_second": round(rate),
                "seconds_left": left and round(left),
            },
        )


def fast(window: Window) -> Iterator[Finding]:
    return _findings(window, (SUSTAINED, 60))


def slow(window: Window) -> Iterator[Finding]:
    """Only what is too slow for `fast` to see, so that a fast leak clears soon after it stops."""
    too_slow = 1.5 * LEAST_GROWTH[60] / 60
    return (each for each in _findings(window, (300, 1800)) if each.evidence["bytes_per_second"] < too_slow)


DETECTORS = [
    Detector("MEMORY_GROWTH", "memory growth", fast, needs="usage"),
    Detector("MEMORY_GROWTH", "memory growth", slow, needs="usage", every=25),
]

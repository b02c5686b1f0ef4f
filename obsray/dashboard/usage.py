"""Who has reserved which resources, and charts of what tasks and processes did over time."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from obsray.dashboard import drawing
from obsray.explain import wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.pages.blocks import Chart, Series
from obsray.explain.pages.page import View
from obsray.explain.pages.periods import SECOND, Count, Level, Period, Points
from obsray.history.readers.attempt_table import AttemptTable, equal
from obsray.history.store.selection import Selection, one_of

MOST_LINES = 5
_LONGEST_ROW = 65 * SECOND
_USERS_ROLES = ("driver", "worker", "actor")
_NEXT_ROW_WITHIN = (7 * SECOND, 35 * SECOND)
"""For a driver or a worker, and for a daemon."""


def attempts_of(evidence: Evidence) -> AttemptTable:
    return AttemptTable(evidence.history, evidence.now)


def visible(resources: Mapping[str, float] | None) -> dict[str, float]:
    """Without the resources that only name a node, or that nobody asks for."""
    return {
        name: quantity
        for name, quantity in (resources or {}).items()
        if quantity and not name.startswith("node:") and name != "object_store_memory"
    }


def held(evidence: Evidence) -> dict[str | None, Counter[str]]:
    """For each node. What runs inside a placement group is counted once, in the group's bundles."""
    used: dict[str | None, Counter[str]] = defaultdict(Counter)
    for group in evidence.records("placement_group", states=["CREATED"], limit=None):
        nodes, bundles = group.attributes.get("bundle_nodes") or (), group.attributes.get("bundles") or ()
        for node_id, bundle in zip(nodes, bundles, strict=False):
            used[node_id].update(bundle)
    for holder in [*evidence.running(), *evidence.records("actor", states=["ALIVE"], limit=None)]:
        if not holder.attributes.get("placement_group") and not holder.attributes.get("actor"):
            resources = dict(holder.attributes.get("resources") or {})
            if holder.entity_id in evidence.blocked():
                resources.pop("CPU", None)
            used[holder.node_id].update(resources)
    return used


def task_charts(evidence: Evidence, period: Period, job_id: str | None = None) -> list[Chart]:
    coarse = Period.between(period.start, period.end, 2 * period.width)
    finished, failed, running, waiting = Count(coarse), Count(coarse), Level(period), Level(period)
    for rows in evidence.once(attempts_of).parts():
        rows = rows.select(["job_id", "state", "submitted", "started", "ended"])
        if job_id is not None and not pc.all(own := equal(rows["job_id"], job_id).fill_null(False)).as_py():
            rows = rows.filter(own)
        finished.add(rows["ended"].filter(equal(rows["state"], "FINISHED")))
        failed.add(rows["ended"].filter(equal(rows["state"], "FAILED")))
        running.add(rows["started"], rows["ended"])
        waiting.add(rows["submitted"], pc.coalesce(rows["started"], rows["ended"]))
    cpus = _while_alive(evidence.records("node", limit=None), "CPU", period)
    ended = [Series("finished", finished.per_second(), "ok"), Series("failed", failed.per_second(), "error")]
    chart = functools.partial(Chart, step=True, filled=True)
    return [
        chart("Tasks ended each second", ended),
        chart(
            "Tasks running",
            [Series("running", running.points()), Series("CPUs in the cluster", cpus, "quiet")],
        ),
        chart("Tasks waiting", [Series("waiting", waiting.points(), "warning")]),
    ]


def _while_alive(nodes: Iterable[Record], resource: str, period: Period) -> Points:
    lives = [(n.started, n.ended, (n.attributes.get("resources") or {}).get(resource, 0)) for n in nodes]
    level, kinds = Level(period), (pa.int64(), pa.int64(), pa.float64())
    level.add(*(pa.array([life[place] for life in lives], kind) for place, kind in enumerate(kinds)))
    return level.points()


def process_charts(view: View, period: Period, by: str, **having: str) -> list[Chart]:
    """CPU, memory and GPUs from the table `usage`, with a line for each value of the column `by`.

    There are none if no process was measured. `having` holds values that columns must have.
    """
    rows = _process_rows(view.evidence, period, having)
    if not len(rows):
        return []
    names = pc.coalesce(rows[by], rows["role"]) if by == "label" else rows[by]
    memory = pc.add(rows["memory_bytes"].fill_null(0), rows["child_memory_bytes"].fill_null(0))
    figures = [
        ("CPU in use, in cores", "", pc.divide(rows["cpu_seconds"], rows["seconds"])),
        ("Memory of processes", "bytes", memory),
        ("GPU memory", "bytes", rows["gpu_memory_bytes"]),
    ]
    charts: list[Chart] = []
    tones: dict[str, str] = {}
    for title, unit, weights in figures:
        if weights.null_count < len(weights):
            series = _lines(rows, names, weights, period)
            for line in series:
                line.tone = line.tone or tones.setdefault(line.name, f"c{len(tones) % drawing.COLOURS}")
            for line in series if by == "node_id" else ():
                line.name = line.name if line.name == "all" else f"node {wording.short(line.name)}"
            charts.append(
                Chart(title, series, step=True, filled=len(series) == 1, unit="bytes" if unit else "")
            )
    return charts


def _process_rows(evidence: Evidence, period: Period, having: Mapping[str, str]) -> pa.Table:
    """With the interval that each row covers. A living process's last row holds until its next is due."""
    tests = [one_of(column, [value]) for column, value in having.items()]
    selection = Selection(since=period.start - _LONGEST_ROW, until=period.end + _LONGEST_ROW, tests=tests)
    columns = "cursor time seconds node_id pid role label cpu_seconds memory_bytes child_memory_bytes gpu_memory_bytes"
    rows = evidence.history.snapshot.collect("usage", selection, columns.split())
    rows = rows.filter(pc.greater(rows["seconds"], 0))
    opened = pc.subtract(rows["time"], pc.multiply(rows["seconds"], 1e9).cast(pa.int64(), safe=False))
    closed = rows["time"]
    if evidence.live:
        last = rows.group_by(["node_id", "pid"], use_threads=False).aggregate([("cursor", "max")])[
            "cursor_max"
        ]
        due = pc.add(closed, pc.if_else(pc.is_in(rows["role"], pa.array(_USERS_ROLES)), *_NEXT_ROW_WITHIN))
        holds = pc.and_(pc.is_in(rows["cursor"], last.combine_chunks()), pc.greater(due, evidence.now))
        closed = pc.if_else(holds, due, closed)
    return rows.append_column("opened", opened).append_column("closed", closed)


def _lines(rows: pa.Table, names: pa.ChunkedArray, weights: pa.ChunkedArray, period: Period) -> list[Series]:
    """The sum, and the parts of it that used the most."""
    rows = pa.table(
        {"name": names, "weight": weights, **{name: rows[name] for name in ("opened", "closed", "seconds")}}
    )
    rows = rows.append_column(
        "used", pc.multiply(rows["weight"].cast(pa.float64(), safe=False), rows["seconds"])
    )
    totals = (
        rows.group_by("name", use_threads=False)
        .aggregate([("used", "sum")])
        .sort_by([("used_sum", "descending")])
    )

    def line(name: str, part: pa.Table, tone: str | None = None) -> Series:
        (level := Level(period)).add(part["opened"], part["closed"], part["weight"])
        return Series(name, level.points(), tone)

    largest = sorted(filter(None, totals["name"][:MOST_LINES].to_pylist()))
    lines = [line(name, rows.filter(pc.equal(rows["name"], name))) for name in largest]
    return [*lines, line("all", rows, "quiet")] if len(totals) > 1 else lines

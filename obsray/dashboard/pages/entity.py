"""The page of one entity: why it is as it is, its transitions, its work, its output and its events."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from obsray.dashboard import pages, usage
from obsray.dashboard.pages import lists, streams, tasks
from obsray.explain import chain, render, subjects, timing
from obsray.explain.answers import Explanation
from obsray.explain.evidence import Record
from obsray.explain.pages.blocks import (
    Block,
    Cell,
    Duration,
    Facts,
    Heading,
    Href,
    Ref,
    Size,
    State,
    Table,
    Time,
    Why,
)
from obsray.explain.pages.page import View, url
from obsray.explain.profiles import scope
from obsray.telemetry import parts

RELATED_AT_ONCE = 10
LINES_AT_ONCE = 25

_SAID_ELSEWHERE = (
    "earlier",
    "version",
    "traceback",
    "stderr",
    "holders",
    "nodes",
    "largest",
    "remaining",
    "links",
    "packages",
    "run_seconds",
    *timing.TIMES,
)
_NOT_AN_ENTITY = ("parent_span", "digest", "runtime_env", "namespace")
_TASKS_OF = {
    "task": ("Tasks that it submitted", "parent"),
    "actor": ("Calls", "actor"),
    "queue": ("Tasks", "queue"),
    "worker": ("Tasks", "worker"),
    "node": ("Tasks", "node"),
}
"""A title, and the filter of the list of tasks that takes this entity's id."""
_USAGE_BY = {"actor": ("actor_id", "label"), "worker": ("worker_id", "role"), "node": ("node_id", "label")}
"""The column of `usage` that holds this entity's id, and the one that gives a line for each value."""
_WITH_OUTPUT = ("task", "actor", "worker", "job", "node")


@functools.cache
def _panels() -> list[tuple[str, Callable[[Record, View], Sequence[Block]]]]:
    return [
        pair
        for module in parts.load("pages", pages.__name__)
        for pair in getattr(module, "PANELS", {}).items()
    ]


def blocks_of(record: Record, view: View) -> list[Block]:
    answer = view.settled(("why", record.entity_id), lambda: _why(record, view))
    beside: list[Cell] = [lists.state_of(record), answer.reason and State(answer.reason, "plain")]
    panels = [
        block for entity, panel in _panels() if entity == record.entity for block in panel(record, view)
    ]
    output = _output(record, view)
    failed = record.entity == "task" and record.state == "FAILED"
    return [
        Heading(
            record.label or record.entity_id,
            record.entity.replace("_", " "),
            [*filter(None, beside), *_views(record)],
        ),
        Why(answer),
        *(output if failed else ()),
        *panels,
        *_usage(record, view),
        _facts(record, view),
        _transitions(record, view),
        *_related(record, view),
        *(() if failed else output),
        streams.event_table("Events", view, {"entity_id": record.entity_id}, RELATED_AT_ONCE),
    ]


def _why(record: Record, view: View) -> Explanation:
    """`obsray why` explains a result by its task, but an object's own page is about the object."""
    return (
        chain.explain(record, view.evidence)
        if record.entity == "object"
        else subjects.explain(record.entity_id, view.evidence)
    )


def _views(record: Record) -> list[Href]:
    """The other pages that can show this entity alone."""
    entity, own, links = record.entity, record.entity_id, []
    if entity == "job":
        links += [
            Href("Tasks", url("/tasks", job=own)),
            Href("Failed tasks", url("/tasks", job=own, state="FAILED", sort="Submitted")),
        ]
    if entity in ("job", "node", "worker"):
        links.append(Href("Timeline", url("/timeline", **{entity: own})))
    elif entity in ("task", "actor") and record.worker_id:
        margin = max(((record.ended or record.started) - record.started) // 2, 10**6)
        zoom = {"from": record.started - margin, "to": record.ended and record.ended + margin}
        links.append(Href("Timeline", url("/timeline", worker=record.worker_id, **zoom)))
    if entity not in (*scope.WITHOUT_CODE, "finding"):
        links.append(Href("Flame graph", url("/profile", of=own)))
    if entity in _WITH_OUTPUT:
        links.append(Href("Logs", url("/logs", **{"for": own})))
    return links


def _usage(record: Record, view: View) -> Sequence[Block]:
    if record.entity not in _USAGE_BY:
        return []
    column, by = _USAGE_BY[record.entity]
    return usage.process_charts(
        view, view.period(record.started, record.ended), by, **{column: record.entity_id}
    )


def _value(name: str, value: Any) -> Cell:
    if render.is_id(value) and name not in _NOT_AN_ENTITY:
        return Ref(None, value)
    if isinstance(value, list):
        return [
            *(_value(name, each) for each in value[:20]),
            *([f"and {len(value) - 20} more"] if value[20:] else []),
        ]
    if name == "deadline":
        return Time(value)
    if name.endswith(("_bytes", "size", "memory")) and isinstance(value, int):
        return Size(value)
    if name.endswith("_seconds") and isinstance(value, float):
        return Duration(value * 1e9)
    return str(value) if name == "pid" else value


def _facts(record: Record, view: View) -> Facts:
    places = [("job", record.job_id), ("node", record.node_id), ("worker", record.worker_id)]
    items: list[tuple[str, Cell]] = [("id", record.entity_id)]
    items += [(entity, Ref(entity, key)) for entity, key in places if key and entity != record.entity]
    if record.entity in ("task", "actor"):
        items += zip(
            ("waited", "ran"), map(Duration, timing.waited_and_ran(record, view.evidence.now)), strict=True
        )
    items += [("trace", record.trace_id)] if record.trace_id else []
    items += [
        (name.removesuffix("_bytes").replace("_seconds", " time").replace("_", " "), _value(name, value))
        for name, value in record.attributes.items()
        if name not in _SAID_ELSEWHERE and value not in (None, "", [], {})
    ]
    return Facts("Details", items)


def _transitions(record: Record, view: View) -> Table:
    attempts = [each for each in view.history.lookup(record.entity_id) if each.entity == record.entity]
    rows = []
    for each in sorted(attempts, key=lambda each: each.attempt or 0):
        ends = [*(step.time for step in each.transitions[1:]), view.evidence.now if each.open else None]
        for step, end in zip(each.transitions, ends, strict=False):
            row = [Time(step.time), State(step.state), step.reason and State(step.reason, "plain")]
            row.append(end and Duration(end - step.time))
            rows.append([(each.attempt or 0) + 1, *row] if len(attempts) > 1 else row)
    columns = [*(["Attempt"] if len(attempts) > 1 else []), "Time", "State", "Reason", "For"]
    return Table("Transitions", columns, rows, page_size=RELATED_AT_ONCE)


def _related(record: Record, view: View) -> list[Block]:
    tables: list[Table] = []
    if record.entity in _TASKS_OF:
        title, name = _TASKS_OF[record.entity]
        tables.append(
            tasks.table(title, tasks.Choice(view.evidence, {name: record.entity_id}), view, RELATED_AT_ONCE)
        )
    for entity in (
        ("actor", "worker") if record.entity == "node" else ("actor",) if record.entity == "job" else ()
    ):
        found = view.evidence.records(
            entity, attributes={f"{record.entity}_id": record.entity_id}, limit=None
        )
        tables.append(lists.table(f"{entity.title()}s", entity, found[::-1], view, RELATED_AT_ONCE))
    return [table for table in tables if table.rows or view.asked(table.title, ()).words]


def _output(record: Record, view: View) -> list[Block]:
    source = record.entity_id if record.entity in _WITH_OUTPUT else record.attributes.get("actor")
    if not render.is_id(source) and record.entity != "job":
        return []
    return [streams.log_table("Output", view, {"for_id": source}, LINES_AT_ONCE)]

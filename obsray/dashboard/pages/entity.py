"""The page of one entity: why it is as it is, its transitions, its work, its output and its events."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from obsray.dashboard import pages
from obsray.dashboard.pages import lists, streams
from obsray.explain import chain, render, timing
from obsray.explain.evidence import Record
from obsray.explain.pages.blocks import (
    Block,
    Cell,
    Duration,
    Facts,
    Heading,
    Href,
    Ref,
    State,
    Table,
    Time,
    Why,
)
from obsray.explain.pages.page import View, url
from obsray.telemetry import parts

MOST_RELATED = 10
MOST_EVENTS = 50

_SAID_ELSEWHERE = (
    "version",
    "traceback",
    "stderr",
    "holders",
    "nodes",
    "largest",
    "remaining",
    "links",
    *timing.TIMES,
)
_NOT_AN_ENTITY = ("parent_span", "digest", "runtime_env")
_RELATED = {
    "task": [("Tasks that it submitted", "task", "parent", "parent")],
    "actor": [("Calls", "task", "actor", "actor")],
    "queue": [("Tasks", "task", "queue", "queue")],
    "worker": [("Tasks", "task", "worker", "worker_id")],
    "node": [("Tasks", "task", "node", "node_id"), ("Actors", "actor", "node", "node_id")],
    "job": [("Tasks", "task", "job", "job_id"), ("Actors", "actor", "job", "job_id")],
}
"""A title, the entity that is listed, its filter in a URL, and the field that holds this entity's id."""
_WITH_OUTPUT = ("task", "actor", "worker", "job", "node")


@functools.cache
def _panels() -> list[tuple[str, Callable[[Record, View], Sequence[Block]]]]:
    return [
        pair
        for module in parts.load("pages", pages.__name__)
        for pair in getattr(module, "PANELS", {}).items()
    ]


def blocks_of(record: Record, view: View) -> list[Block]:
    answer = chain.explain(record, view.evidence)
    beside: list[Cell] = [lists.state_of(record), answer.reason and State(answer.reason, "plain")]
    if record.entity == "job":
        beside.append(Href("timeline", url("/timeline", job=record.entity_id)))
    return [
        Heading(
            record.label or record.entity_id,
            record.entity.replace("_", " "),
            [cell for cell in beside if cell],
        ),
        Why(answer),
        *(block for entity, panel in _panels() if entity == record.entity for block in panel(record, view)),
        _facts(record),
        _transitions(record, view),
        *_related(record, view),
        *_output(record, view),
        _events(record, view),
    ]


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
    return str(value) if name == "pid" else value


def _facts(record: Record) -> Facts:
    places = [("job", record.job_id), ("node", record.node_id), ("worker", record.worker_id)]
    items: list[tuple[str, Cell]] = [("id", record.entity_id)]
    items += [(entity, Ref(entity, key)) for entity, key in places if key and entity != record.entity]
    items += [("trace", record.trace_id)] if record.trace_id else []
    items += [
        (name.replace("_", " "), _value(name, value))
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
    note = f"The last {MOST_EVENTS} of {len(rows):,}." if len(rows) > MOST_EVENTS else ""
    return Table("Transitions", columns, rows[-MOST_EVENTS:], note=note)


def _related(record: Record, view: View) -> list[Block]:
    if record.entity == "task" and not _may_have_children(record, view):
        return []
    tables: list[Block] = []
    for title, entity, parameter, field in _RELATED.get(record.entity, ()):
        if found := view.evidence.records(entity, attributes={field: record.entity_id}, limit=MOST_RELATED):
            table = lists.table(title, entity, found[::-1], view.evidence)
            table.links = [Href("All of them", url(f"/{entity}s", **{parameter: record.entity_id}))]
            tables.append(table)
    return tables


def _may_have_children(task: Record, view: View) -> bool:
    """Diagnosis them reads every task's attributes, so first ask whether its worker submitted anything."""
    began = next((step.time for step in task.transitions if step.state == "RUNNING"), None)
    window = {"since": began, "until": task.attributes.get("ended")}
    return bool(began and view.history.count_events(name="task.submitted", worker=task.worker_id, **window))


def _output(record: Record, view: View) -> list[Block]:
    source = record.entity_id if record.entity in _WITH_OUTPUT else record.attributes.get("actor")
    if not render.is_id(source) and record.entity != "job":
        return []
    found = list(view.history.logs(for_id=source, limit=MOST_EVENTS))
    table = streams.log_table("Logs", found)
    table.links = (
        [Href("Earlier lines", url("/logs", **{"for": source}))] if len(found) == MOST_EVENTS else []
    )
    return [table]


def _events(record: Record, view: View) -> Table:
    found = view.evidence.events(record.entity_id, limit=MOST_EVENTS)
    table = streams.event_table("Events", found, with_entity=False)
    more = Href("Earlier events", url("/events", **{"for": record.entity_id}))
    table.links = [more] if len(found) == MOST_EVENTS else []
    return table

"""The list of any kind of entity but tasks, with filters."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

from obsray.dashboard import usage
from obsray.dashboard.pages import tasks
from obsray.explain import timing, waits, wording
from obsray.explain.entities import process
from obsray.explain.evidence import Evidence, Record
from obsray.explain.pages.blocks import (
    Bar,
    Block,
    Cell,
    Duration,
    Field,
    Filters,
    Href,
    Paged,
    Ref,
    Size,
    State,
    Table,
    Time,
)  # fmt: skip
from obsray.explain.pages.page import Page, View, url

PAGE_SIZE = 50

Column = Callable[[Record, Evidence], Cell]

_FILTERS = {"label": "label", "reason": "reason", "job": "job_id", "node": "node_id", "id": "entity_id"}
_BY_LINK_ONLY = {"worker": "worker_id", "parent": "parent"}
_MOST_NAMED = 10


def state_of(record: Record) -> State:
    return State(record.state, "error" if record.severity == "error" else None)


def _in_use(record: Record, evidence: Evidence) -> Cell:
    total = usage.visible(record.attributes.get("resources"))
    if record.state == "DEAD":
        return f"None. It had {wording.resources(total)}." if total else None
    used = evidence.once(usage.held)[record.entity_id]
    return [
        Bar(
            used[name],
            quantity,
            f"{name} {wording.amount(name, used[name])} of {wording.amount(name, quantity)}",
        )
        for name, quantity in total.items()
    ]


def _drain(record: Record, evidence: Evidence) -> Cell:
    details = record.attributes
    if not any(step.state == "DRAINING" for step in record.transitions):
        return None
    words = [wording.sentence(details.get("drain_reason")) or "No reason was given."]
    if record.state == "DRAINING" and details.get("deadline"):
        words.append(f"Deadline in {wording.duration(details['deadline'] - evidence.now)}.")
    work = [
        Ref(entity, entity_id, label) for entity_id, entity, label in process.work_left_on(record, evidence)
    ]
    if work:
        words.append("Still there:" if record.state == "DRAINING" else "Stopped:")
    return [
        " ".join(words),
        *work[:_MOST_NAMED],
        *([f"and {len(work) - _MOST_NAMED} more"] if work[_MOST_NAMED:] else []),
    ]


def _attribute(name: str, show: Callable[..., Cell] = lambda value: value) -> Column:
    return lambda record, _: None if record.attributes.get(name) is None else show(record.attributes[name])


_COLUMNS: dict[str, Column] = {
    "State": lambda record, _: state_of(record),
    "Reason": lambda record, _: State(record.reason, "plain"),
    "Node": lambda record, _: Ref("node", record.node_id),
    "Placed on": lambda r, _: (
        Ref("node", r.node_id) if any(t.state == "ALIVE" for t in r.transitions) else None
    ),
    "Job": lambda record, _: Ref("job", record.job_id),
    "Started": lambda record, _: Time(record.started),
    "Waited": lambda record, evidence: Duration(timing.waited_and_ran(record, evidence.now)[0]),
    "Ran": lambda record, evidence: Duration(timing.waited_and_ran(record, evidence.now)[1]),
    "Lived": lambda record, evidence: Duration(evidence.lasted(record)),
    "Waiting": lambda record, evidence: Duration(evidence.now - waits.began(record)) if record.open else None,
    "Message": lambda record, _: wording.first_line(record.message, 120) or None,
    "Reserved": _in_use,
    "Drain": _drain,
    "Holds": _attribute("resources", wording.resources),
    "Restarts": _attribute("restarts"),
    "Address": _attribute("host"),
    "Pid": _attribute("pid", str),
    "Size": _attribute("size", Size),
    "Strategy": _attribute("strategy"),
    "Bundles": _attribute("bundles", len),
    "Tasks": lambda record, _: Href("tasks", url("/tasks", job=record.entity_id)),
}
_SHOWN = {
    "actor": (
        "State",
        "Reason",
        "Holds",
        "Restarts",
        "Placed on",
        "Job",
        "Started",
        "Waited",
        "Ran",
        "Message",
    ),
    "node": ("State", "Reason", "Address", "Reserved", "Drain", "Started", "Lived"),
    "job": ("State", "Reason", "Tasks", "Started", "Waited", "Ran", "Message"),
    "worker": ("State", "Reason", "Pid", "Node", "Job", "Started", "Lived", "Message"),
    "placement_group": ("State", "Reason", "Strategy", "Bundles", "Job", "Started", "Waited", "Ran"),
    "object": ("State", "Reason", "Size", "Node", "Job", "Started", "Lived"),
    "queue": ("State", "Reason", "Holds", "Waiting", "Job", "Message"),
    "finding": ("State", "Reason", "Job", "Started", "Lived", "Message"),
}
_USUAL = ("State", "Reason", "Job", "Started", "Waited", "Ran", "Message")


def table(title: str, entity: str, records: Sequence[Record], view: View, size: int = PAGE_SIZE) -> Table:
    """Unless the URL sorts or searches, only the rows of one page are made."""
    shown, noun = _SHOWN.get(entity, _USUAL), wording.noun(entity)
    columns = [noun.capitalize(), *shown]
    asked, paged = view.asked(title, columns), None
    if not (asked.sort or asked.words):
        records, paged = records[(asked.page - 1) * size : asked.page * size], Paged(len(records))
    rows = [
        [Ref(entity, each.entity_id, each.label), *(_COLUMNS[name](each, view.evidence) for name in shown)]
        for each in records
    ]
    return Table(title, columns, rows, f"No {noun} matches.", paged=paged, page_size=size)


def listing(entity: str, view: View) -> list[Block]:
    if entity == "task":
        return tasks.listing(view)
    where = {
        key: view.query[name] for name, key in {**_FILTERS, **_BY_LINK_ONLY}.items() if name in view.query
    }
    records = list(view.history.records(entity, where=where, newest_first=True))
    chosen, counts = (
        view.query.get("state", "").upper(),
        Counter(each.state for each in records if each.state),
    )
    shortcuts = [Href(f"all {len(records):,}", view.but(state=None, page=None), not chosen)]
    shortcuts += [
        Href(f"{state.lower()} {number:,}", view.but(state=state, page=None), state == chosen)
        for state, number in sorted(counts.items())
    ]
    shortcuts += [
        Href(
            f"{name} {wording.short(view.query[name])} \N{MULTIPLICATION X}",
            view.but(**{name: None, "page": None}),
            True,
        )
        for name in (*_BY_LINK_ONLY, "id")
        if name in view.query
    ]
    typed = [name for name in _FILTERS if name not in ("id", entity)]
    kept = {name: value for name, value in view.query.items() if name not in (*typed, "page")}
    result = table("", entity, [each for each in records if chosen in ("", each.state)], view)
    charts = usage.process_charts(view, view.period(), "node_id") if entity == "node" else []
    return [Filters([Field(name, name) for name in typed], shortcuts, kept), result, *charts]


def _page(entity: str, title: str, place: int, always: bool = True) -> Page:
    path = f"/{entity.replace('_', '-')}s"
    return Page(path, title, functools.partial(listing, entity), () if always else (entity,), place)


PAGES = [
    _page("node", "Nodes", 1),
    _page("job", "Jobs", 2),
    _page("actor", "Actors", 4),
    _page("placement_group", "Placement groups", 5, always=False),
    _page("worker", "Workers", -1),
    _page("object", "Objects", -1),
]

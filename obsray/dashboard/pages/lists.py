"""The list of any kind of entity, with filters and paging."""

import functools
from collections.abc import Callable, Sequence

from obsray.dashboard import usage
from obsray.explain import waits, wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.pages.blocks import (
    Bar,
    Block,
    Cell,
    Duration,
    Field,
    Filters,
    Href,
    Ref,
    State,
    Table,
    Time,
)
from obsray.explain.pages.page import Page, View, url

PAGE_SIZE = 50

Column = Callable[[Record, Evidence], Cell]

_FILTERS = {"label": "label", "reason": "reason", "job": "job_id", "node": "node_id", "id": "entity_id"}
_BY_LINK_ONLY = {
    "state": "state",
    "worker": "worker_id",
    "actor": "actor",
    "parent": "parent",
    "queue": "queue",
}


def state_of(record: Record) -> State:
    return State(record.state, "error" if record.severity == "error" else None)


def _reason(record: Record, evidence: Evidence) -> Cell:
    """A queued task's reason is written once, for its queue."""
    reason = record.reason
    if record.entity == "task" and record.state == "PENDING":
        wait = evidence.wait_of(record.attributes.get("queue") or "")
        reason = reason or (wait.reason if wait else None)
    return reason and State(reason, "plain")


def _lasted(record: Record, evidence: Evidence) -> Cell:
    return Duration((record.ended or evidence.now) - record.started)


def _in_use(record: Record, evidence: Evidence) -> Cell:
    total = usage.visible(record.attributes.get("resources"))
    if record.state == "DEAD":
        return wording.resources(total)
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
    remaining = details.get("remaining") or () if record.reason != "DRAINED" else ()
    return [
        " ".join(words),
        *(Ref(each["entity"], each["entity_id"], each.get("label")) for each in remaining[:5]),
    ]


def _attribute(name: str, show: Callable[..., Cell] = lambda value: value) -> Column:
    return lambda record, _: None if record.attributes.get(name) is None else show(record.attributes[name])


_COLUMNS: dict[str, Column] = {
    "Attempt": lambda record, _: (record.attempt or 0) + 1,
    "State": lambda record, _: state_of(record),
    "Reason": _reason,
    "Node": lambda record, _: Ref("node", record.node_id),
    "Placed on": lambda r, _: (
        Ref("node", r.node_id) if any(t.state == "ALIVE" for t in r.transitions) else None
    ),
    "Worker": lambda record, _: Ref("worker", record.worker_id),
    "Job": lambda record, _: Ref("job", record.job_id),
    "Started": lambda record, _: Time(record.started),
    "Lasted": _lasted,
    "Waiting": lambda record, evidence: Duration(evidence.now - waits.began(record)) if record.open else None,
    "Message": lambda record, _: wording.first_line(record.message, 120) or None,
    "Resources": _in_use,
    "Drain": _drain,
    "Holds": _attribute("resources", wording.resources),
    "Restarts": _attribute("restarts"),
    "Address": _attribute("host"),
    "Pid": _attribute("pid", str),
    "Size": _attribute("size", wording.size),
    "Strategy": _attribute("strategy"),
    "Bundles": _attribute("bundles", len),
    "Tasks": lambda record, _: Href("tasks", url("/tasks", job=record.entity_id)),
}
_SHOWN = {
    "task": ("Attempt", "State", "Reason", "Node", "Worker", "Job", "Started", "Lasted", "Message"),
    "actor": ("State", "Reason", "Holds", "Restarts", "Placed on", "Job", "Started", "Lasted", "Message"),
    "node": ("State", "Reason", "Address", "Resources", "Drain", "Started", "Lasted"),
    "job": ("State", "Reason", "Tasks", "Started", "Lasted", "Message"),
    "worker": ("State", "Reason", "Pid", "Node", "Job", "Started", "Lasted", "Message"),
    "placement_group": ("State", "Reason", "Strategy", "Bundles", "Job", "Started", "Lasted"),
    "object": ("State", "Reason", "Size", "Node", "Job", "Started", "Lasted"),
    "queue": ("State", "Reason", "Holds", "Waiting", "Job", "Message"),
}
_USUAL = ("State", "Reason", "Job", "Started", "Lasted", "Message")


def table(title: str, entity: str, records: Sequence[Record], evidence: Evidence) -> Table:
    shown = _SHOWN.get(entity, _USUAL)
    rows = [
        [Ref(entity, record.entity_id, record.label), *(_COLUMNS[name](record, evidence) for name in shown)]
        for record in records
    ]
    return Table(
        title, [wording.noun(entity).capitalize(), *shown], rows, f"No {wording.noun(entity)} matches."
    )


def listing(entity: str, view: View) -> list[Block]:
    where = {
        key: view.query[name] for name, key in {**_FILTERS, **_BY_LINK_ONLY}.items() if name in view.query
    }
    page = max(view.number("page") or 1, 1)
    chosen = where.get("state", "").upper()
    others = {key: value for key, value in where.items() if key != "state"}
    counts = {state: number for (state,), number in view.history.count(entity, where=others).items() if state}
    total = counts.get(chosen, 0) if chosen else sum(counts.values())
    offset = min((page - 1) * PAGE_SIZE, total)
    records = list(
        view.history.records(entity, where=where, limit=PAGE_SIZE, offset=offset, newest_first=True)
    )
    shortcuts = [Href(f"all {sum(counts.values()):,}", view.but(state=None, page=None), not chosen)]
    shortcuts += [
        Href(f"{state.lower()} {number:,}", view.but(state=state, page=None), state == chosen)
        for state, number in sorted(counts.items())
    ]
    kept = {name: view.query[name] for name in _BY_LINK_ONLY if name in view.query}
    shortcuts += [
        Href(
            f"{name} {wording.short(value)} \N{MULTIPLICATION X}",
            view.but(**{name: None, "page": None}),
            True,
        )
        for name, value in kept.items()
        if name != "state"
    ]
    result = table("", entity, records, view.evidence)
    result.note = f"{offset + 1:,} to {offset + len(records):,} of {total:,}." if records else ""
    last = (total - 1) // PAGE_SIZE + 1
    moves = [
        ("Newest", 1, page > 2),
        ("Newer", page - 1, page > 1),
        ("Older", page + 1, page < last),
        ("Oldest", last, page < last - 1),
    ]
    result.links = [
        Href(text, view.but(page=to if to > 1 else None)) for text, to, offered in moves if offered
    ]
    return [Filters([Field(name, name) for name in _FILTERS], shortcuts, kept), result]


def _page(entity: str, title: str, place: int, always: bool = True) -> Page:
    path = f"/{entity.replace('_', '-')}s"
    return Page(path, title, functools.partial(listing, entity), () if always else (entity,), place)


PAGES = [
    _page("node", "Nodes", 1),
    _page("job", "Jobs", 2),
    _page("task", "Tasks", 3),
    _page("actor", "Actors", 4),
    _page("placement_group", "Placement groups", 5, always=False),
    _page("worker", "Workers", 6, always=False),
    _page("object", "Objects", 7, always=False),
]

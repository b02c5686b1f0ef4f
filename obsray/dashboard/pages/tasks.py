"""Task attempts: the list, and totals by label. They are filtered, sorted and searched as columns."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from obsray.dashboard import usage
from obsray.explain import wording
from obsray.explain.evidence import Evidence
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
from obsray.history.store.selection import Selection, Test

PAGE_SIZE = 50

_SORTED_BY = {
    "Task": "label", "Attempt": "attempt", "State": "state", "Reason": "reason", "Submitted": "submitted",
    "Waited": "waited", "Ran": "ran", "CPU": "cpu_seconds", "Peak memory": "peak_memory_bytes", "Node": "node_id",
    "Worker": "worker_id", "Job": "job_id", "Message": "message",
}  # fmt: skip
_IDS = {"id": "entity_id", "job": "job_id", "node": "node_id", "worker": "worker_id"}
_RELATIONS = ("actor", "parent", "queue")
_TYPED = ("label", "reason", "job", "node")
_FILTERS = ("state", *_TYPED, "id", "worker", *_RELATIONS)
_WORDS = ("label", "state", "reason", "message")


class Choice:
    """Conditions on attempts, as SQL whose values are all parameters."""

    def __init__(self, evidence: Evidence, filters: Mapping[str, str]) -> None:
        self._evidence = evidence
        self._conditions = ["true"]
        self._values: dict[str, Any] = {}
        self._tables: dict[str, pa.Table] = {}
        for name, value in filters.items():
            if name in _IDS:
                self.require(f"starts_with({_IDS[name]}, ?)", value.lower())
            elif name in _RELATIONS:
                self._tables[f"of_{name}"] = self._submitted_with(name, value.lower())
                self.require(
                    f"entity_id in (from of_{name})" + f" or starts_with({name}, ?)" * (name != "queue"),
                    value.lower(),
                )
            elif name in ("state", "reason", "label"):
                self.require(f"{name} = ?", value if name == "label" else value.upper())

    def require(self, condition: str, value: object = None) -> "Choice":
        """Each `?` stands for the value."""
        name = f"v{len(self._values)}"
        self._values |= {name: value} if "?" in condition else {}
        self._conditions.append(f"({condition.replace('?', f'${name}')})")
        return self

    def select(self, columns: str, rest: str = "") -> list[dict[str, Any]]:
        statement = f"select {columns} from attempts where {' and '.join(self._conditions)} {rest}"
        return self._evidence.once(usage.attempts_of).query(statement, self._values, **self._tables)

    def _submitted_with(self, attribute: str, prefix: str) -> pa.Table:
        """Only its submission names a task's queue, or the actor or parent of one that has not ended."""
        snapshot, text = self._evidence.history.snapshot, f'"{attribute}":"{prefix}'
        after = (
            None if attribute == "queue" else (snapshot.manifest.open_from or snapshot.last("events") + 1) - 1
        )
        named = Test(["attributes"], lambda rows: pc.match_substring(rows["attributes"], text))
        return snapshot.collect(
            "events", Selection(["task.submitted"], after=after, tests=[named]), ["entity_id"]
        )


def table(title: str, choice: Choice, view: View, size: int = PAGE_SIZE, key: str | None = None) -> Table:
    asked = view.asked(title if key is None else key, _SORTED_BY)
    for word in asked.words:
        texts = [f"contains(lower({name}), ?)" for name in _WORDS]
        choice.require(" or ".join([*texts, *(f"starts_with({name}, ?)" for name in _IDS.values())]), word)
    total = choice.select("count(*) as number")[0]["number"]
    order = (
        f"{_SORTED_BY[asked.sort]} {'desc' if asked.descending else 'asc'} nulls last, " if asked.sort else ""
    )
    skipped = (asked.page - 1) * size
    window = f"order by {order}submitted desc, cursor limit {size} offset {skipped}"
    found = choice.select("* exclude (arguments)", window) if skipped < total else []
    _borrow_reasons_of_queues(found, view.evidence)
    rows = list(map(_row, found))
    return Table(
        title, list(_SORTED_BY), rows, "No task matches.", paged=Paged(total), page_size=size, key=key
    )


def _borrow_reasons_of_queues(rows: list[dict[str, Any]], evidence: Evidence) -> None:
    """A queued task's reason is written once, for its queue."""
    queued = [row for row in rows if row["state"] == "PENDING" and not row["reason"]]
    records = evidence.several([row["entity_id"] for row in queued])
    for row in queued:
        record = records.get(row["entity_id"])
        if wait := record and evidence.wait_of(record.attributes.get("queue") or ""):
            row["reason"], row["message"] = wait.reason, wait.message


def _seconds(value: float | None) -> Duration:
    return Duration(None if value is None else value * 1e9)


def _row(row: Mapping[str, Any]) -> list[Cell]:
    return [
        Ref("task", row["entity_id"], row["label"]), row["attempt"] + 1,
        State(row["state"], "warning" if row["will_retry"] else None), State(row["reason"], "plain"),
        Time(row["submitted"]), Duration(row["waited"]), Duration(row["ran"]), _seconds(row["cpu_seconds"]),
        Size(row["peak_memory_bytes"]), Ref("node", row["node_id"]), Ref("worker", row["worker_id"]),
        Ref("job", row["job_id"]), wording.first_line(row["message"], 120),
    ]  # fmt: skip


def listing(view: View) -> list[Block]:
    filters = {name: view.query[name] for name in _FILTERS if name in view.query}
    chosen, afresh = filters.get("state", "").upper(), {"page": None}
    others = Choice(view.evidence, {name: value for name, value in filters.items() if name != "state"})
    counts = {
        row["state"]: row["number"] for row in others.select("state, count(*) as number", "group by all")
    }
    shortcuts = [Href(f"all {sum(counts.values()):,}", view.but(state=None, **afresh), not chosen)]
    shortcuts += [
        Href(f"{state.lower()} {number:,}", view.but(state=state, **afresh), state == chosen)
        for state, number in sorted(counts.items())
    ]
    shortcuts += [
        Href(f"{name} {wording.short(value)} \N{MULTIPLICATION X}", view.but(**{name: None}, **afresh), True)
        for name, value in filters.items()
        if name not in ("state", *_TYPED)
    ]
    kept = {name: value for name, value in view.query.items() if name not in (*_TYPED, "page")}
    result = table("", others.require("state = ?", chosen) if chosen else others, view)
    return [Filters([Field(name, name) for name in _TYPED], shortcuts, kept), result]


def by_label(evidence: Evidence, job_id: str | None = None) -> list[dict[str, Any]]:
    """For each label, its attempts in each state and their totals. Those that ran longest come first."""
    states = ("PENDING", "RUNNING", "FINISHED", "FAILED", "CANCELLED")
    columns = [
        "label", "count(*) as attempts", *(f"count(*) filter (state = '{state}') as {state}" for state in states),
        "count(*) filter (will_retry) as retries", "avg(waited) as waited", "avg(ran) as ran",
        "coalesce(sum(ran), 0)::double as ran_in_all", "sum(cpu_seconds) as cpu_seconds",
        "coalesce(sum(waited) filter (started is not null), 0)::double as waited_to_start",
        "max(peak_memory_bytes) as peak_memory_bytes", "coalesce(sum(input_bytes), 0)::bigint as input_bytes",
    ]  # fmt: skip
    choice = Choice(evidence, {}) if job_id is None else Choice(evidence, {}).require("job_id = ?", job_id)
    return choice.select(", ".join(columns), "group by label order by ran_in_all desc, label")


def progress(totals: list[dict[str, Any]], job_id: str | None = None) -> Table:
    def row(each: dict[str, Any]) -> list[Cell]:
        label, tasks = each["label"], each["attempts"] - each["retries"]

        def count(state: str, number: int) -> Href | None:
            return (
                Href(f"{number:,}", url("/tasks", label=label, job=job_id, state=state)) if number else None
            )

        return [
            Href(label or "(none)", url("/tasks", label=label, job=job_id)),
            Bar(each["FINISHED"], tasks, f"{each['FINISHED']:,} of {tasks:,}"),
            count("PENDING", each["PENDING"]), count("RUNNING", each["RUNNING"]),
            count("FAILED", each["FAILED"] - each["retries"]), count("FAILED", each["retries"]),
            count("CANCELLED", each["CANCELLED"]), Duration(each["waited"]), Duration(each["ran"]),
            _seconds(each["cpu_seconds"]), Size(each["peak_memory_bytes"]),
            Href("flame graph", url("/profile", of=label, job=job_id)) if label and each["ran"] else None,
        ]  # fmt: skip

    columns = [
        "Label", "Finished", "Pending", "Running", "Failed", "Retried", "Cancelled", "Mean wait", "Mean run", "CPU",
        "Peak memory", "",
    ]  # fmt: skip
    return Table(
        "Progress by label", columns, list(map(row, totals)), "No task has been submitted.", page_size=12
    )


PAGES = [Page("/tasks", "Tasks", listing, place=3)]

"""Which samples belong to an entity.

A library's entity is found by its events alone. It has the actors that its changes of state name in the attribute
`actor` or `actors`, and the entities that name it in an attribute called after its kind. If it has neither, it has
the tasks that carry its label while it lasts.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from obsray.explain import wording
from obsray.explain.evidence import Evidence, Record
from obsray.history import merge
from obsray.history.model import QueryError
from obsray.history.store.selection import Selection, Test, one_of

_COLUMN_OF = {
    "task": "task_id",
    "actor": "actor_id",
    "job": "job_id",
    "worker": "worker_id",
    "node": "node_id",
}
WITHOUT_CODE = ("queue", "object", "placement_group", "runtime_env")
_CLOCKS_MAY_DIFFER = 60 * 10**9
_EVER = 2**62


class Part(NamedTuple):
    """Samples with one of these values in a column, within a time."""

    column: str
    values: Sequence[str]
    since: int = 0
    until: int = _EVER


class Scope(NamedTuple):
    """The samples of any of its parts; with `parts` of `None`, all samples."""

    title: str
    parts: Sequence[Part] | None = None
    job_id: str | None = None
    attempt: int | None = None

    @property
    def is_broad(self) -> bool:
        """Whether it takes in both a driver and the tasks that the driver waits for."""
        return self.parts is None or any(part.column in ("job_id", "node_id") for part in self.parts)

    @property
    def is_of_tasks(self) -> bool:
        """If not, a call that only waits in obsray may be waiting for another thread or task of this scope."""
        return self.parts is not None and all(part.column in ("task_id", "label") for part in self.parts)

    def selection(self, since: int | None, until: int | None) -> Selection:
        tests = [one_of("job_id", [self.job_id])] if self.job_id else []
        if (attempt := self.attempt) is not None:
            tests.append(Test(["attempt"], lambda rows: pc.equal(rows["attempt"], attempt)))
        if parts := self.parts:
            since = max(since or 0, min(part.since for part in parts))
            until = min(until or _EVER, max(part.until for part in parts))
            tests.append(Test(["time", *{part.column for part in parts}], functools.partial(_in_any, parts)))
        return Selection(since=since, until=0 if self.parts == [] else until, tests=tests)


def _in_any(parts: Sequence[Part], rows: pa.Table) -> pa.ChunkedArray:
    def within(part: Part) -> pa.ChunkedArray:
        found = one_of(part.column, part.values).passes(rows)
        if (part.since, part.until) == (0, _EVER):
            return found
        return pc.and_(
            found, pc.and_(pc.greater_equal(rows["time"], part.since), pc.less(rows["time"], part.until))
        )

    return functools.reduce(pc.or_, map(within, parts))


def of(record: Record, evidence: Evidence) -> Scope:
    """For a task, all of its attempts."""
    title = wording.named(record)
    if record.entity in WITHOUT_CODE:
        raise QueryError(f"{title} runs no code, so it has no profile. Name a task, an actor or a job.")
    if record.entity == "task":
        lives = evidence.history.lookup(record.entity_id)
        since, until = min(each.started for each in lives), max(each.ended or _EVER for each in lives)
        return Scope(
            title,
            [Part("task_id", [record.entity_id], since - _CLOCKS_MAY_DIFFER, until + _CLOCKS_MAY_DIFFER)],
        )
    if record.entity in _COLUMN_OF:
        return Scope(title, [Part(_COLUMN_OF[record.entity], [record.entity_id])])
    members = _with_members(record, evidence)
    if parts := list(_on_actors(members, evidence)):
        return Scope(title, parts)
    lasting = [
        Part("label", [each.label], each.started, each.ended or _EVER) for each in members if each.label
    ]
    return Scope(title, lasting, record.job_id)


def _with_members(record: Record, evidence: Evidence) -> list[Record]:
    kinds = merge.entities_with_states() - {*_COLUMN_OF, *WITHOUT_CODE}
    others = [each for kind in sorted(kinds) for each in evidence.records(kind, limit=None)]
    members = [record]
    for member in members:
        members += [
            each
            for each in others
            if each.attributes.get(member.entity) == member.entity_id and each not in members
        ]
    return members


def _on_actors(members: Sequence[Record], evidence: Evidence) -> Iterator[Part]:
    """An actor that serves one entity after another belongs to each until the next names it."""
    wanted, whole = {member.entity_id for member in members}, []
    for kind in {member.entity for member in members}:
        turns: dict[str, list[tuple[int, str | None]]] = {}
        for event in evidence.history.events(entity=kind):
            named = event.attributes.get("actors") or [event.attributes.get("actor")]
            for actor in filter(None, named if event.state else ()):
                if not (taken := turns.setdefault(actor, [])) or taken[-1][1] != event.entity_id:
                    taken.append((event.time if taken else 0, event.entity_id))
        for actor, taken in turns.items():
            if all(owner in wanted for _, owner in taken):
                whole.append(actor)
                continue
            for (since, owner), (until, _) in zip(taken, [*taken[1:], (_EVER, None)], strict=True):
                if owner in wanted:
                    yield Part("actor_id", [actor], since, until)
    if whole:
        yield Part("actor_id", whole)

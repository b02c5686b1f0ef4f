"""Merged records of one kind of entity: filtering, counting and paging."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.history import lookup, merge
from obsray.history.model import QueryError, Record, events_of
from obsray.history.readers import attempts, filters
from obsray.history.readers.attempts import Attempts
from obsray.history.store.selection import Selection, Test, one_of, starts_with
from obsray.history.store.snapshot import Snapshot, in_cursor_order
from obsray.telemetry import catalogue

Where = Mapping[str, Any]

_MERGED_AT_ONCE = 10_000
_SYNONYMS = {"id": "entity_id", "job": "job_id", "node": "node_id", "worker": "worker_id"}
_IDS = ("entity_id", "job_id", "node_id", "worker_id", "trace_id", "span_id", "writer")
_ID_ATTRIBUTES = ("actor", "parent", "queue", "owner", "task", "placement_group")
_FIELDS = (*_IDS, "label", "attempt", "state", "reason", "message", "inferred", "severity", "last", "open")
_OPEN_STATES, _ENDED_STATES = {"PENDING", "RUNNING"}, {"FINISHED", "FAILED", "CANCELLED"}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


class Condition(msgspec.Struct):
    """A field or an attribute has one of these values or, if `negated`, none of them."""

    key: str
    values: list[str]
    negated: bool

    @classmethod
    def parse(cls, key: str, wanted: Any) -> "Condition":
        negated, key = key.endswith("!"), key.removesuffix("!")
        key = _SYNONYMS.get(key, key)
        values = list(map(_text, wanted if isinstance(wanted, list | tuple | set | frozenset) else [wanted]))
        if key in ("state", "reason"):
            values = [value.upper() for value in values]
        elif key in ("inferred", "open", "severity"):
            values = [value.lower() for value in values]
        elif key in _IDS or key in _ID_ATTRIBUTES:
            values = [spelling for value in values for spelling in filters.spellings(value)]
        return cls(key, values, negated)

    def holds(self, record: Record) -> bool:
        value = getattr(record, self.key) if self.key in _FIELDS else self._attribute(record)
        if self.key in _IDS or self.key in _ID_ATTRIBUTES:
            found = isinstance(value, str) and value.startswith(tuple(self.values))
        else:
            options = [value, *value] if isinstance(value, list) else [value]
            found = value is not None and any(self._equals(option) for option in options)
        return found != self.negated

    def _equals(self, value: Any) -> bool:
        if isinstance(value, bool):
            return _text(value) in [wanted.lower() for wanted in self.values]
        return _text(value) in self.values or (isinstance(value, float) and f"{value:g}" in self.values)

    def _attribute(self, record: Record) -> Any:
        value: Any = record.attributes
        path = self.key.removeprefix("attributes.")
        for part in [path] if path in value else path.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def on_columns(self) -> Test:
        def passes(rows: pa.Table) -> pa.ChunkedArray:
            text = pa.table({self.key: rows[self.key].cast(pa.string())})
            test = (
                starts_with([self.key], self.values)
                if self.key in _IDS and self.values
                else one_of(self.key, self.values)
            )
            found = test.passes(text).fill_null(False)
            return pc.invert(found) if self.negated else found

        return Test([self.key], passes)


def check_where(entity: str, where: Where) -> None:
    """Refuse a key or a state that can match nothing, and so is most likely a slip."""
    specs = [spec for spec in catalogue.events().values() if spec.entity == entity]
    keys = [*_FIELDS, *sorted({name for spec in specs for name in spec.attributes})]
    for condition in itertools.starmap(Condition.parse, where.items()):
        if not condition.key.startswith("attributes.") and condition.key.partition(".")[0] not in keys:
            raise QueryError(f"a {entity} has no {condition.key!r}. {filters.remedy(condition.key, keys)}")
        for value in condition.values if condition.key == "state" else ():
            filters.choose(f"{entity} state", value, list(dict.fromkeys(s.state for s in specs if s.state)))


class RecordQuery:
    """One question about the records of one kind of entity, answered from columns where that is enough."""

    def __init__(
        self,
        snapshot: Snapshot,
        entity: str,
        where: Where,
        is_open: bool | None,
        at: int | None,
        tasks: Attempts,
    ) -> None:
        self._snapshot, self._entity, self._at, self._tasks = snapshot, entity, at, tasks
        self._conditions = list(itertools.starmap(Condition.parse, where.items()))
        if is_open is not None:
            self._conditions.append(Condition.parse("open", is_open))
        self._columnar = entity == "task" and all(
            c.key in (*attempts.FIELDS, "open") for c in self._conditions
        )

    def page(self, offset: int, limit: int | None, newest_first: bool) -> Iterator[Record]:
        stop = None if limit is None else offset + limit
        if self._columnar:
            return self._merged(_window(self._candidates(newest_first), offset, stop))
        return itertools.islice(self._matching(newest_first), offset, stop)

    def count(self, by: Sequence[str]) -> dict[tuple[Any, ...], int]:
        counts: Counter[tuple[Any, ...]] = Counter({} if by else {(): 0})
        if self._columnar and all(field in attempts.FIELDS for field in by):
            for rows in self._tasks.scan(by, self._tests(), self._states()):
                counts.update(_tally(rows, by))
        else:
            counts.update(tuple(getattr(record, field) for field in by) for record in self._matching(False))
        return dict(counts)

    def _matching(self, newest_first: bool) -> Iterator[Record]:
        tasks = self._entity == "task"
        records = self._merged(self._candidates(newest_first)) if tasks else self._others(newest_first)
        return (record for record in records if all(c.holds(record) for c in self._conditions))

    def _others(self, newest_first: bool) -> Iterator[Record]:
        names = lookup.names_of(self._snapshot, [self._entity])
        selection = Selection(names, until=None if self._at is None else self._at + 1)
        firsts = in_cursor_order(self._snapshot.collect("events", selection, ["cursor", "entity_id"]))
        ids = pc.unique(firsts["entity_id"])
        if len(ids) <= _MERGED_AT_ONCE or self._entity not in merge.entities_with_states():
            records = merge.merge_all(events_of(self._snapshot.collect("events", selection)))
            yield from reversed(records) if newest_first else records
            return
        ids = ids.drop_null()[::-1] if newest_first else ids.drop_null()
        for start in range(0, len(ids), _MERGED_AT_ONCE):
            records = lookup.records_of(
                self._snapshot, ids.slice(start, _MERGED_AT_ONCE), self._entity, self._at
            )
            yield from reversed(records) if newest_first else records

    def _states(self) -> set[str]:
        states = _OPEN_STATES | _ENDED_STATES
        for condition in self._conditions:
            named = set(condition.values)
            if condition.key == "open":
                named = (_OPEN_STATES if "true" in named else set()) | (
                    _ENDED_STATES if "false" in named else set()
                )
            if condition.key in ("open", "state"):
                states = states - named if condition.negated else states & named
        return states

    def _tests(self) -> list[Test]:
        return [condition.on_columns() for condition in self._conditions if condition.key in attempts.FIELDS]

    def _candidates(self, newest_first: bool) -> Iterator[pa.Table]:
        """Attempts that meet every condition that columns can decide, and may meet the rest."""
        tests = [*self._tests(), *filter(None, map(self._mentioning, self._conditions))]
        for rows in self._tasks.scan(["entity_id", "attempt"], tests, self._states(), newest_first):
            rows = in_cursor_order(rows)
            yield rows[::-1] if newest_first else rows

    def _mentioning(self, condition: Condition) -> Test | None:
        """Tasks with an event whose attributes hold the wanted id anywhere."""
        if condition.negated or condition.key not in (
            *_ID_ATTRIBUTES,
            "arguments",
            "dependency",
            "error_type",
        ):
            return None
        if not all(value.isalnum() and value.isascii() for value in condition.values):
            return None
        pattern = '"(' + "|".join(condition.values) + ")"
        mentions = Test(["attributes"], lambda rows: pc.match_substring_regex(rows["attributes"], pattern))
        names = [
            name for name, spec in catalogue.events().items() if spec.entity == "task" and spec.attributes
        ]
        rows = self._snapshot.collect("events", Selection(names, tests=[mentions]), ["entity_id"])
        return one_of("entity_id", pc.unique(rows["entity_id"]))

    def _merged(self, parts: Iterable[pa.Table]) -> Iterator[Record]:
        for rows in _in_pieces(parts, _MERGED_AT_ONCE):
            records = lookup.records_of(self._snapshot, pc.unique(rows["entity_id"]), "task", self._at)
            by_key = {(record.entity_id, record.attempt): record for record in records}
            keys = zip(rows["entity_id"].to_pylist(), rows["attempt"].to_pylist(), strict=True)
            yield from filter(None, (by_key.pop(key, None) for key in keys))


def _tally(rows: pa.Table, by: Sequence[str]) -> dict[tuple[Any, ...], int]:
    if not by:
        return {(): len(rows)}
    groups = rows.group_by(list(by), use_threads=False).aggregate([([], "count_all")])
    return {tuple(group[field] for field in by): group["count_all"] for group in groups.to_pylist()}


def _window(parts: Iterable[pa.Table], start: int, stop: int | None) -> Iterator[pa.Table]:
    seen = 0
    for rows in parts:
        yield rows[max(start - seen, 0) : None if stop is None else stop - seen]
        seen += len(rows)
        if stop is not None and seen >= stop:
            return


def _in_pieces(parts: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    held: pa.Table | None = None
    for rows in parts:
        held = rows if held is None else pa.concat_tables([held, rows])
        while len(held) >= size:
            yield held[:size]
            held = held[size:]
    if held is not None and len(held):
        yield held

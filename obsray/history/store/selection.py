"""Which rows a scan wants, in a form that can rule out whole files and row groups unread."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from obsray.history.store import parquet
from obsray.history.store.manifest import Segment


@dataclass(frozen=True)
class Test:
    """A condition on rows, and the columns that it reads."""

    columns: Sequence[str]
    passes: Callable[[pa.Table], pa.ChunkedArray]


def strings(values: Collection[str]) -> pa.Array:
    return pa.array(list(values), pa.string())


def one_of(column: str, values: Collection[str] | pa.Array) -> Test:
    wanted = values if isinstance(values, pa.Array) else strings(values)
    return Test([column], lambda rows: pc.is_in(rows[column], wanted))


def starts_with(columns: Sequence[str], prefixes: Collection[str]) -> Test:
    def passes(rows: pa.Table) -> pa.ChunkedArray:
        found = [pc.starts_with(rows[column], prefix) for column in columns for prefix in prefixes]
        return functools.reduce(pc.or_kleene, found)

    return Test(columns, passes)


def _compared(column: str, function: str, bound: int) -> Test:
    limit = pa.scalar(max(min(bound, 2**63 - 1), -(2**63)), pa.int64())
    return Test([column], lambda rows: pc.call_function(function, [rows[column], limit]))


@dataclass(frozen=True)
class Selection:
    """Every condition that is given must hold. `since` is inclusive; the other bounds are not."""

    names: Collection[str] | None = None
    ids: pa.Array | None = None
    prefixes: Collection[str] | None = None
    """Of `entity_id`."""
    after: int | None = None
    before: int | None = None
    since: int | None = None
    until: int | None = None
    tests: Sequence[Test] = ()

    @functools.cached_property
    def _keys(self) -> pa.Array:
        return parquet.keys_of(self.ids)

    def may_match(self, segment: Segment) -> bool:
        return not (
            (self.after is not None and segment.last <= self.after)
            or (self.before is not None and segment.first >= self.before)
            or (self.since is not None and segment.latest < self.since)
            or (self.until is not None and segment.earliest >= self.until)
            or (self.names is not None and segment.names.keys().isdisjoint(self.names))
        )

    @property
    def uses_index(self) -> bool:
        return self.ids is not None or self.prefixes is not None

    def narrowed(self, index: bytes) -> "Selection | None":
        """Without the ids that a segment's index rules out; `None` if it rules out everything."""
        if self.prefixes is not None and not parquet.may_start_with(index, self.prefixes):
            return None
        if self.ids is None:
            return self
        ids = self.ids.filter(parquet.may_hold(index, self._keys))
        return replace(self, ids=ids) if len(ids) else None

    def row_tests(self, segment: Segment, names: Collection[str]) -> list[Test]:
        """What is left to check, row by row, in a part of a segment that holds these names."""
        tests = [*self.tests]
        if self.names is not None and not all(name in self.names for name in names):
            tests.append(one_of("name", self.names))
        if self.ids is not None:
            tests.append(one_of("entity_id", self.ids))
        if self.prefixes is not None:
            tests.append(starts_with(["entity_id"], self.prefixes))
        if self.after is not None and segment.first <= self.after:
            tests.append(_compared("cursor", "greater", self.after))
        if self.before is not None and segment.last >= self.before:
            tests.append(_compared("cursor", "less", self.before))
        if self.since is not None and segment.earliest < self.since:
            tests.append(_compared("time", "greater_equal", self.since))
        if self.until is not None and segment.latest >= self.until:
            tests.append(_compared("time", "less", self.until))
        return tests


def mask(rows: pa.Table, tests: Sequence[Test]) -> pa.ChunkedArray:
    return functools.reduce(pc.and_kleene, [test.passes(rows) for test in tests])


def passing(rows: pa.Table, tests: Sequence[Test]) -> pa.Table:
    return rows.filter(mask(rows, tests)) if tests else rows

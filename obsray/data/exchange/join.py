"""Joins the two sides of one partition."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import columns, keys, tables
from obsray.data.exceptions import SchemaError
from obsray.data.exchange import matching

JOIN_TYPES = (
    "inner", "left_outer", "right_outer", "full_outer", "left_semi", "right_semi", "left_anti", "right_anti",
)  # fmt: skip
_ROWS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Join:
    """The kind of a join, its keys, and the suffixes for columns that both sides have."""

    kind: str
    on: Sequence[str]
    right_on: Sequence[str]
    left_suffix: str
    right_suffix: str

    def agree(self, left: pa.Schema, right: pa.Schema) -> tuple[pa.Schema, pa.Schema]:
        """The two schemas with keys of the same types. A side without rows may have no columns yet."""
        sides = [
            schema if len(schema) else pa.schema([(name, pa.null()) for name in names])
            for schema, names in ((left, self.on), (right, self.right_on))
        ]
        found = [
            keys.of(tables.empty(schema), names).schema.types
            for schema, names in zip(sides, (self.on, self.right_on), strict=True)
        ]
        for left_name, right_name, one, other in zip(self.on, self.right_on, *found, strict=True):
            try:
                kind = tables.common_type(left_name, one, other)
            except SchemaError:
                raise SchemaError(
                    f"cannot join {left_name!r} ({one}) with {right_name!r} ({other})"
                ) from None
            kind = pa.int64() if pa.types.is_null(kind) else kind
            for side, name in enumerate((left_name, right_name)):
                sides[side] = sides[side].set(sides[side].get_field_index(name), pa.field(name, kind))
        self._names(*sides)
        return sides[0], sides[1]

    def keeps_unmatched(self, side: int) -> bool:
        """Whether rows of that side (0 for the left) are given although they match nothing."""
        own = ("left", "right")[side]
        return self.kind in ("full_outer", f"{own}_outer", f"{own}_anti")

    def can_divide(self, side: int) -> bool:
        """Whether joining each part of that side with all of the other gives the right rows."""
        return self.kind == "inner" or self.kind.startswith(("left", "right")[side])

    def origins(self, left: pa.Schema, right: pa.Schema) -> dict[str, tuple[int, str]]:
        """For each column of the result, the side that it comes from and its name there."""
        names = self._names(left, right)
        if self.kind.endswith(("semi", "anti")):
            return {name: (int(self.kind.startswith("right")), name) for name in names}
        others = [(1, name) for name in right.names if name not in self.right_on]
        return dict(zip(names, [*((0, name) for name in left.names), *others], strict=True))

    def _names(self, left: pa.Schema, right: pa.Schema) -> list[str]:
        if self.kind.endswith(("semi", "anti")):
            return list((left if self.kind.startswith("left") else right).names)
        others = [name for name in right.names if name not in self.right_on]
        shared = set(left.names) & set(others)
        names = [name + self.left_suffix if name in shared else name for name in left.names]
        names += [name + self.right_suffix if name in shared else name for name in others]
        if len(set(names)) < len(names):
            raise SchemaError(f"both datasets have {sorted(shared)}: give left_suffix or right_suffix")
        return names

    def run(self, left: pa.Table, right: pa.Table) -> Iterator[pa.Table]:
        # Arrow joins no lists or tensors, so only the keys are joined, and the columns are fetched after.
        on = keys.of(left, self.on), keys.of(right, self.right_on).rename_columns(list(self.on))
        matches = matching.matches(self.kind, *on)
        left, right = left.combine_chunks(), right.combine_chunks()
        row_bytes = sum(table.nbytes // max(1, len(table)) for table in (left, right))
        step = max(1, min(_ROWS_AT_ONCE, (16 << 20) // max(1, row_bytes)))
        for start in range(0, max(1, len(matches)), step):
            yield self._fetch(matches.slice(start, step), left, right)

    def _fetch(self, matches: pa.Table, left: pa.Table, right: pa.Table) -> pa.Table:
        if matches.num_columns == 1:
            return _rows(left if matches.column_names == ["left"] else right, matches.column(0))
        names = self._names(left.schema, right.schema)
        left = _rows(left, matches["left"])
        for name, other in zip(self.on, self.right_on, strict=True) if self.keeps_unmatched(1) else ():
            theirs = _rows(right.select([other]), matches["right"])
            left = tables.with_column(left, name, pc.coalesce(left[name], theirs[other]))
        others = right.drop_columns(list(self.right_on))
        fetched = _rows(others, matches["right"]).columns if others.num_columns else []
        return pa.Table.from_arrays([*left.columns, *fetched], names)


def _rows(table: pa.Table, places: pa.ChunkedArray) -> pa.Table:
    """Rows that follow each other, as where each has one partner, need no copy."""
    if len(places) and not places.null_count:
        numbers = columns.to_numpy(places)
        if numbers[-1] - numbers[0] == len(numbers) - 1 and (numbers[:-1] < numbers[1:]).all():
            return table.slice(int(numbers[0]), len(numbers))
    return tables.take(table, places)

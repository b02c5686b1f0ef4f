"""Joins the two sides of one partition."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import columns, keys, tables
from obsray.data.exceptions import SchemaError

JOIN_TYPES = (
    "inner", "left_outer", "right_outer", "full_outer", "left_semi", "right_semi", "left_anti", "right_anti",
)  # fmt: skip
_ROWS_AT_ONCE = 1 << 16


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
        # Arrow joins no lists or tensors, so it joins row numbers, and the columns are fetched after.
        key_names = [str(i) for i in range(len(self.on))]
        left_rows, right_rows = (
            keys.of(table, on)
            .rename_columns(key_names)
            .append_column(side, columns.from_numpy(np.arange(len(table))))
            for side, table, on in (("left", left, self.on), ("right", right, self.right_on))
        )
        matches = left_rows.join(
            right_rows, key_names, join_type=self.kind.replace("_", " "), use_threads=False
        )
        matches = matches.drop_columns(key_names)
        matches = keys.sort(matches, keys.ascending(matches.column_names))
        left, right = left.combine_chunks(), right.combine_chunks()
        row_bytes = sum(table.nbytes // max(1, len(table)) for table in (left, right))
        step = max(1, min(_ROWS_AT_ONCE, (16 << 20) // max(1, row_bytes)))
        for start in range(0, max(1, len(matches)), step):
            yield self._fetch(matches.slice(start, step), left, right)

    def _fetch(self, matches: pa.Table, left: pa.Table, right: pa.Table) -> pa.Table:
        if matches.num_columns == 1:
            return tables.take(left if matches.column_names == ["left"] else right, matches.column(0))
        names = self._names(left.schema, right.schema)
        left, right = tables.take(left, matches["left"]), tables.take(right, matches["right"])
        for name, other in zip(self.on, self.right_on, strict=True):
            left = tables.with_column(left, name, pc.coalesce(left[name], right[other]))
        return pa.Table.from_arrays([*left.columns, *right.drop_columns(list(self.right_on)).columns], names)

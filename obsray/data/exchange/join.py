"""Joins the two sides of one partition."""

import contextlib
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
_ANY_WHOLE = pa.decimal128(20, 0)


@dataclass(frozen=True)
class Join:
    """The kind of a join, its keys, and the suffixes for columns that both sides have."""

    kind: str
    on: Sequence[str]
    right_on: Sequence[str]
    left_suffix: str
    right_suffix: str

    def agree(self, left: pa.Schema, right: pa.Schema) -> tuple[pa.Schema, pa.Schema]:
        """The two schemas with keys of the same types. A side without rows may have no columns yet.

        `uint64` and a signed type both stay, since neither holds the other's values.
        """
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
            apart = kind == pa.uint64() and any(map(pa.types.is_signed_integer, (one, other)))
            for side, (name, own) in enumerate(((left_name, one), (right_name, other))):
                field = pa.field(name, own if apart else kind)
                sides[side] = sides[side].set(sides[side].get_field_index(name), field)
        self._names(*sides)
        return sides[0], sides[1]

    def comparable(self, left: pa.Table, right: pa.Table) -> tuple[pa.Table, pa.Table]:
        """The keys of two sides that `agree`, with the same names and types."""
        one, other = keys.of(left, self.on), keys.of(right, self.right_on).rename_columns(list(self.on))
        kinds = (
            a if a == b else _ANY_WHOLE for a, b in zip(one.schema.types, other.schema.types, strict=True)
        )
        schema = pa.schema(zip(self.on, kinds, strict=True))
        return tables.conform(one, schema), tables.conform(other, schema)

    def schema(self, left: pa.Schema, right: pa.Schema) -> pa.Schema:
        """The result's columns."""
        sides = self.agree(left, right)
        partners = dict(zip(self.on, self.right_on, strict=True))
        fields = []
        for name, (side, own) in self.origins(*sides).items():
            kind = sides[side].field(own).type
            if side == 0 and own in partners:
                kind = self._key_type(kind, sides[1].field(partners[own]).type)
            fields.append((name, kind))
        return pa.schema(fields)

    def _key_type(self, left: pa.DataType, right: pa.DataType) -> pa.DataType:
        if left == right or not self.keeps_unmatched(1):
            return left
        return pa.uint64() if self.keeps_unmatched(0) else right

    def _either(self, left: pa.ChunkedArray, right: pa.ChunkedArray) -> pa.ChunkedArray:
        """Each row's key from the side that has it. A full join's are decimals if no whole type holds them."""
        if left.type == right.type:
            return pc.coalesce(left, right)
        both = pc.coalesce(left.cast(_ANY_WHOLE), right.cast(_ANY_WHOLE))
        with contextlib.suppress(pa.ArrowInvalid):
            return both.cast(self._key_type(left.type, right.type))
        return both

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
        matches = matching.matches(self.kind, *self.comparable(left, right))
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
            left = tables.with_column(left, name, self._either(left[name], theirs[other]))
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

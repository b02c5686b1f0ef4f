"""Finds which rows of a join's two sides have equal keys.

Most joins have a side on which each key comes once, and then one look-up for each row of the other side does it.
The rest go to Arrow's hash join. Both give the same pairs in the same order: by the left row and then the right.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from obsray.data.blocks import columns, keys, tables
from obsray.data.exchange import dense

Rows = NDArray[Any]
_SIDES = ("left", "right")
_MOST_ROWS = 1 << 31


def matches(kind: str, left: pa.Table, right: pa.Table) -> pa.Table:
    """Row numbers, in the columns `left` and `right`, or in just one of them for a semi or anti join.

    The tables are the key columns. A null stands for the partner that an unmatched row lacks.
    """
    found = _by_look_up(kind, left, right)
    return _by_hashing(kind, left, right) if found is None else found


def _by_hashing(kind: str, left: pa.Table, right: pa.Table) -> pa.Table:
    names = [str(i) for i in range(left.num_columns)]
    first, second = (
        table.rename_columns(names).append_column(side, columns.from_numpy(np.arange(len(table))))
        for side, table in zip(_SIDES, (left, right), strict=True)
    )
    kind = kind.replace("_", " ")
    if len(right) > len(left):
        # Arrow makes its hash table of the second table.
        first, second = second, first
        kind = kind.replace("left", "right") if "left" in kind else kind.replace("right", "left")
    found = first.join(second, names, join_type=kind, use_threads=False).drop_columns(names)
    # Arrow's own order is not repeatable.
    if found.num_columns == 1 or not len(found) or max(len(left), len(right)) >= _MOST_ROWS:
        return keys.sort(found, keys.ascending(sorted(found.column_names)))
    sizes = len(left), len(right)
    lefts, rights = (columns.to_numpy(found[_SIDES[i]].fill_null(sizes[i])) for i in (0, 1))
    return _pairs(*_in_order(lefts, rights), *sizes)


def _in_order(lefts: Rows, rights: Rows) -> tuple[Rows, Rows]:
    both = np.left_shift(lefts, 32, dtype=np.int64)
    both |= rights
    both.sort()
    lefts = both >> 32
    both &= (1 << 32) - 1
    return lefts, both


def _pairs(lefts: Rows, rights: Rows, *sizes: int) -> pa.Table:
    """A side's number of rows stands for no row of it."""
    arrays = [
        pa.array(rows, mask=none) if (none := rows == size).any() else columns.from_numpy(rows)
        for rows, size in zip((lefts, rights), sizes, strict=True)
    ]
    return pa.Table.from_arrays(arrays, list(_SIDES))


def _by_look_up(kind: str, left: pa.Table, right: pa.Table) -> pa.Table | None:
    sizes = len(left), len(right)
    if not min(sizes) or max(sizes) >= _MOST_ROWS:
        return None
    numbered = dense.numbered(tables.concat([left, right]).columns)
    if numbered is None:
        return None
    sides, span = (numbered.slots[: sizes[0]], numbered.slots[sizes[0] :]), numbered.span
    if kind.endswith(("semi", "anti")):
        own = int(kind.startswith("right"))
        if sizes[1 - own] > 4 * sizes[own] and not dense.is_dense(span, sum(sizes)):
            return None
        matched = _places(sides[1 - own], sides[own], span) < sizes[1 - own]
        rows = np.flatnonzero(matched if kind.endswith("semi") else ~matched)
        return pa.Table.from_arrays([columns.from_numpy(rows)], [_SIDES[own]])
    smaller = int(sizes[1] <= sizes[0])
    affordable = dense.is_dense(span, sum(sizes)) or sizes[1 - smaller] <= 4 * sizes[smaller]
    unique = next((i for i in (smaller, 1 - smaller)[: 1 + affordable] if _is_unique(sides[i], span)), None)
    if unique is None:
        return None
    found = _places(sides[unique], sides[1 - unique], span)
    keeps = [kind in ("full_outer", f"{side}_outer") for side in _SIDES]
    rows = np.arange(len(found)) if keeps[1 - unique] else np.flatnonzero(found < sizes[unique])
    found = found if len(rows) == len(found) else found[rows]
    if keeps[unique]:
        alone = np.ones(sizes[unique] + 1, np.bool_)
        alone[found] = False
        unmatched = np.flatnonzero(alone[:-1])
        found = np.concatenate([found, unmatched])
        rows = np.concatenate([rows, np.full(len(unmatched), sizes[1 - unique])])
    return _pairs(*((rows, found) if unique else _in_order(found, rows)), *sizes)


def _is_sorted(slots: Rows) -> bool:
    return bool((slots[:-1] <= slots[1:]).all())


def _is_unique(slots: Rows, span: int) -> bool:
    if len(slots) > span:
        return False
    ordered = slots if _is_sorted(slots) else np.sort(slots)
    return bool((ordered[:-1] != ordered[1:]).all())


def _places(known: Rows, sought: Rows, span: int) -> Rows:
    """For each sought key a row of `known` that has it, or else the number of those rows."""
    if dense.is_dense(span, len(known) + len(sought)):
        table = np.full(span, len(known), np.int32)
        table[known] = np.arange(len(known), dtype=np.int32)
        return table.take(sought)
    if _is_sorted(known) and _is_sorted(sought):
        places = np.minimum(np.searchsorted(known, sought), len(known) - 1)
        return np.where(known[places] == sought, places, len(known))
    found = pc.index_in(columns.from_numpy(sought), columns.from_numpy(known))
    return columns.to_numpy(found.fill_null(len(known)) if found.null_count else found)

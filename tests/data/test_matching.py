"""The ways to join and group by whole numbers without a hash table give what plain Python does."""

import collections
import random
from decimal import Decimal

import pyarrow as pa
import pytest

from obsray.data.aggregate import Count, Sum
from obsray.data.exchange import matching
from obsray.data.exchange.combiner import Combiner
from obsray.data.exchange.join import JOIN_TYPES

RANGES = [range(-5, 25), range(0, 10**12, 10**11 // 3), range(-(2**63), 2**63 - 1, 2**59), [None, 1, 2, 3]]


def some_keys(draw, values, width):
    keys = [tuple(draw.choices(values, k=width)) for _ in range(draw.choice([0, 1, 4, 12, 60]))]
    keys = list(dict.fromkeys(keys)) if draw.random() < 0.6 else keys
    return sorted(keys) if None not in values and draw.random() < 0.5 else keys


def table_of(keys, width):
    return pa.table({f"k{i}": pa.array([key[i] for key in keys], pa.int64()) for i in range(width)})


def expected(kind, left, right):
    pairs = [(i, j) for i, a in enumerate(left) for j, b in enumerate(right) if a == b and None not in a]
    alone = [
        sorted({*range(len(side))} - {pair[i] for pair in pairs}) for i, side in enumerate((left, right))
    ]
    own = int(kind.startswith("right"))
    if kind.endswith("anti"):
        return [(row,) for row in alone[own]]
    if kind.endswith("semi"):
        return sorted({(pair[own],) for pair in pairs})
    if kind in ("left_outer", "full_outer"):
        pairs = sorted([*pairs, *((i, None) for i in alone[0])])
    return pairs + [(None, j) for j in alone[1] if kind in ("right_outer", "full_outer")]


@pytest.mark.parametrize("kind", JOIN_TYPES)
def test_matches_come_by_the_left_row_and_then_the_right(kind):
    for seed in range(150):
        draw = random.Random(seed)
        values, width = draw.choice(RANGES), draw.choice([1, 1, 2])
        left, right = some_keys(draw, values, width), some_keys(draw, values, width)
        found = matching.matches(kind, table_of(left, width), table_of(right, width))
        rows = [tuple(row[side] for side in sorted(row)) for row in found.to_pylist()]
        assert rows == expected(kind, left, right), seed


def test_groups_have_the_sums_and_counts_of_their_rows():
    for seed in range(200):
        draw = random.Random(seed)
        width = draw.choice([1, 2, 3])
        keys = some_keys(draw, draw.choice(RANGES[:3]), width) * 2 or [(0,) * width]
        keys = sorted(keys) if draw.random() < 0.5 else keys
        pools = {"n": [-3, 2**40, 2**55], "x": [-0.0, 1.5], "d": [Decimal("-0.25"), Decimal("7.00")]}
        values = {
            name: draw.choices(pool, k=len(keys)) for name, pool in (pools | {"t": ["a", None]}).items()
        }
        table = table_of(keys, width)
        combiner = Combiner(table.column_names, [*map(Sum, pools), Count("t", ignore_nulls=True), Count()])
        for name, column in values.items():
            table = table.append_column(name, pa.array(column))
        rows = collections.defaultdict(list)
        for row, key in enumerate(keys):
            rows[key].append(row)
        values |= {"t": [int(text is not None) for text in values["t"]], "rows": [1] * len(keys)}
        wanted = [
            (*key, *(sum(column[row] for row in own) for column in values.values()))
            for key, own in sorted(rows.items())
        ]
        found = combiner.finish(combiner.start(table)).to_pylist()
        assert repr([tuple(row.values()) for row in found]) == repr(wanted), seed

"""Aggregates, keys and expressions give what Python gives, also for extreme values."""

import decimal
import fractions
import operator

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from obsray.data.aggregate import AbsMax, Count, Max, Mean, Min, Sum
from obsray.data.blocks import batches, keys, tables
from obsray.data.exceptions import SchemaError
from obsray.data.exchange.combiner import Combiner
from obsray.data.exchange.join import Join
from obsray.data.expressions import col
from tests.data import generated
from tests.data.generated import ROUNDS, contents

BIG = 2**60 + 1
KEYS = generated.FLAT.filter(lambda kind: kind != pa.uuid())


def aggregated(blocks, by, *aggregations):
    combiner = Combiner(by, aggregations)
    return combiner.finish(tables.concat([combiner.start(block) for block in blocks]))


def halves(table):
    return [part for part in (table.slice(0, 1), table.slice(1)) if len(part)]


def as_key(cell):
    return bytes(8) if cell == generated.exactly(pa.scalar(-0.0)) else cell


@ROUNDS
@given(generated.tables(st.sampled_from(generated.WHOLES + generated.DECIMALS)), st.booleans())
def test_sums_and_means_are_exact(table, grouped):
    values = [fractions.Fraction(value) for value in table["c0"].to_pylist() if value is not None]
    table = table.append_column("k", pa.repeat(0, len(table)))
    (row,) = batches.to_rows(aggregated(halves(table) * 3, ["k"] * grouped, Sum("c0"), Mean("c0")))
    assert row["sum(c0)"] == (3 * sum(values) if values else None)
    assert row["mean(c0)"] == (pytest.approx(float(sum(values) / len(values)), 1e-12) if values else None)


@pytest.mark.parametrize(
    ("blocks", "total"),
    [
        ([[2**62, 2**62], [2**62]], decimal.Decimal(3 * 2**62)),
        ([[2**63 - 1, 5], [-10]], 2**63 - 6),
        ([[2**40], [0.5]], 2**40 + 0.5),
        ([[-5], [0.1]], -4.9),
        ([[True, True], [None]], 2),
    ],
)
def test_the_type_of_a_sum(blocks, total):
    (found,) = aggregated([pa.table({"v": block}) for block in blocks], [], Sum("v"))[0].to_pylist()
    assert (found, type(found)) == (total, type(total))


def test_what_does_not_fit_is_not_wrapped_around():
    huge = pa.table({"v": pa.array([10**76 - 1] * 9, pa.decimal256(76, 0))})
    with pytest.raises(OverflowError, match=r"sum\(v\)"):
        aggregated([huge], [], Sum("v"))
    assert aggregated([pa.table({"v": pa.array([-128], pa.int8())})], [], AbsMax("v"))[0][0].as_py() == 128


@ROUNDS
@given(generated.tables(KEYS), st.booleans())
def test_least_and_greatest_are_ends_of_the_sorted_column(table, grouped):
    ordered = contents(keys.sort(table, keys.ascending(["c0"])))["c0"]
    present = [as_key(cell) for cell in ordered if cell not in (None, "nan")] or [None]
    table = table.append_column("k", pa.repeat(0, len(table)))
    found = contents(aggregated(halves(table), ["k"] * grouped, Min("c0"), Max("c0")))
    assert [as_key(found[name][0]) for name in ("min(c0)", "max(c0)")] == [present[0], present[-1]]


@ROUNDS
@given(generated.tables(KEYS))
def test_groups_have_the_keys_of_their_rows(table):
    cells = list(map(as_key, contents(table)["c0"]))
    groups = aggregated(halves(table), ["c0"], Count())
    counts = dict(zip(contents(groups)["c0"], groups["count()"].to_pylist(), strict=True))
    assert counts == {cell: cells.count(cell) for cell in cells}
    assert len(keys.run_edges(keys.sort(table, keys.ascending(["c0"])), ["c0"])) == len(counts) + 1


@ROUNDS
@given(generated.tables(), st.data())
def test_a_join_matches_equal_keys_and_carries_any_column(table, draws):
    key = draws.draw(generated.arrays(draws.draw(KEYS), len(table)))
    left, right = table.append_column("k", key), pa.table({"k": key})
    join = Join("inner", ["k"], ["k"], "", "")
    sides = map(tables.conform, (left, right), join.agree(left.schema, right.schema))
    joined = contents(tables.concat(list(join.run(*sides))))
    cells = list(map(as_key, contents(right)["k"]))
    rows = [i for i, cell in enumerate(cells) for other in cells if cell is not None and cell == other]
    assert joined == {name: [column[i] for i in rows] for name, column in contents(left).items()}


def test_rows_are_selected_from_slices_of_any_type():
    pairs = pa.FixedSizeListArray.from_arrays
    table = pa.table({"boxes": pairs(pairs(pa.arange(0, 12), 2), 2), "s": pa.array("abc", pa.string_view())})[
        1:
    ]
    rows = table.to_pylist()
    assert keys.sort(table, [("s", "descending")]).to_pylist() == rows[::-1]
    assert tables.where(table, pa.array([False, True])).to_pylist() == rows[1:]


def test_ids_are_not_rounded_to_meet_floats():
    left, right = pa.table({"k": [BIG]}), pa.table({"k": [float(BIG)]})
    with pytest.raises(SchemaError, match="'k'"):
        tables.conform(left, Join("inner", ["k"], ["k"], "", "").agree(left.schema, right.schema)[0])


OPERATORS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    operator.lt,
    operator.eq,
]


@ROUNDS
@given(generated.tables(st.sampled_from(generated.WHOLES)), st.sampled_from(OPERATORS), st.integers(-3, 3))
def test_whole_numbers_compute_as_in_python_or_overflow_aloud(table, function, constant):
    last = table.column_names[-1]
    for other, others in ((col(last), table[last].to_pylist()), (constant, [constant] * len(table))):
        try:
            found = function(col("c0"), other).evaluate(table).to_pylist()
        except (pa.ArrowInvalid, ZeroDivisionError) as error:
            assert "overflow" in str(error) or 0 in others
        else:
            pairs = zip(table["c0"].to_pylist(), others, strict=True)
            assert found == [None if a is None or b is None else function(a, b) for a, b in pairs]


@pytest.mark.parametrize(
    ("column", "expression", "expected"),
    [
        (pa.array([1, 0], pa.timestamp("ns")), col("v") == pd.Timestamp(1), [True, False]),
        (pa.array([1, 0], pa.timestamp("ns")), col("v").is_in([pd.Timestamp(1)]), [True, False]),
        (pa.array([2**64 - 1, 1], pa.uint64()), col("v") == 2**64 - 1, [True, False]),
        (pa.array([2**64 - 1, 1], pa.uint64()), col("v").is_in([1]), [False, True]),
        ([1, 2], col("v").is_in([1.5, 2]), [False, True]),
        ([0.0, -0.0, -np.nan, 1.0], col("v").is_in([0, np.nan]), [True, True, True, False]),
        ([2**60 + 1, 2**60, None], col("v") > float(2**60), [True, False, None]),
        ([BIG], col("v") * 0.5, [BIG * 0.5]),
        ([1.0, 1e17, None], col("v") % 0.1, [1.0 % 0.1, 1e17 % 0.1, None]),
        ([1.0], col("v") // 0.1, [9.0]),
        ([decimal.Decimal("12345678901234567.89")], col("v") % 10, [decimal.Decimal("7.89")]),
        (pa.array(["a"], pa.large_string()), col("v") + "b", ["ab"]),
    ],
)
def test_expressions_lose_no_digit(column, expression, expected):
    assert expression.evaluate(pa.table({"v": column})).to_pylist() == expected


@pytest.mark.parametrize(
    ("zone", "expression", "given", "expected"),
    [
        ("America/New_York", col("v").dt.floor("hour"), "2024-11-03 05:30Z", "2024-11-03 05:00Z"),
        ("America/New_York", col("v").dt.floor("hour"), "2024-11-03 06:30Z", "2024-11-03 06:00Z"),
        ("America/New_York", col("v").dt.ceil("hour"), "2024-03-10 06:30Z", "2024-03-10 07:00Z"),
        ("America/New_York", col("v").dt.floor("day"), "2024-03-10 12:00Z", "2024-03-10 05:00Z"),
        ("America/Sao_Paulo", col("v").dt.floor("day"), "2018-11-04 12:00Z", "2018-11-04 03:00Z"),
        ("Asia/Kolkata", col("v").dt.round("hour"), "2024-01-01 00:10Z", "2024-01-01 00:30Z"),
    ],
)
def test_times_are_rounded_when_the_clocks_change(zone, expression, given, expected):
    given, expected = (pa.array([pd.Timestamp(t), None], pa.timestamp("us", zone)) for t in (given, expected))
    assert expression.evaluate(pa.table({"v": given})) == pa.chunked_array([expected])


@ROUNDS
@given(
    st.sampled_from([(pa.int8(), -128), (pa.int32(), 0), (pa.int64(), -(2**63)), (pa.int64(), 2**63 - 4)]),
    st.lists(st.tuples(st.integers(0, 3), st.integers(-(2**63), 2**63 - 1), st.floats()), min_size=4),
)
def test_keys_that_lie_close_together_group_like_any_others(start, rows):
    kind, low = start
    offsets, wholes, floats = zip(*rows, strict=True)
    table = pa.table(
        {"k": pa.array([low + i for i in offsets], kind), "i": wholes, "f": floats, "one": [0] * len(rows)}
    )
    wanted = Sum("i"), Sum("f"), Mean("i"), Count()
    by_hash = aggregated(halves(table), ["k", "one"], *wanted).drop_columns("one")
    assert contents(aggregated(halves(table), ["k"], *wanted)) == contents(by_hash)


@pytest.mark.parametrize("direction", ["ascending", "descending"])
def test_equal_floats_keep_their_order_in_a_sort(direction):
    values = [[0.0, -0.0, 1.5, float("-inf"), -2.0][i * i % 7 % 5] for i in range(2000)]
    ordered = keys.sort(pa.table({"v": values, "at": range(2000)}), [("v", direction)])
    expected = sorted(range(2000), key=values.__getitem__, reverse=direction == "descending")
    assert ordered["at"].to_pylist() == expected


@pytest.mark.parametrize("by", [[], ["k"]])
def test_extremes_of_durations_truth_values_and_the_least_number(by):
    waits = pa.array([3, None, -1], pa.duration("ns"))
    table = pa.table({"k": [1] * 3, "wait": waits, "n": [5, None, -(2**63)], "flag": [False, None, True]})
    found = aggregated([table[:2], table[2:]], by, Min("wait"), Max("wait"), AbsMax("n"), AbsMax("flag"))
    assert (found["min(wait)"][0], found["max(wait)"][0]) == (waits[2], waits[0])
    assert (found["abs_max(n)"].to_pylist(), found["abs_max(flag)"].to_pylist()) == ([2**63], [True])

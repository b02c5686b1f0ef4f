"""The parts that need no cluster: conversions, dealing, expressions and naming the bottleneck."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from obsray.data.blocks import batches, building, columns, tables
from obsray.data.exceptions import SchemaError
from obsray.data.execution import bottleneck
from obsray.data.execution.sharing import Sharing
from obsray.data.expressions import parsing
from obsray.data.work.pieces import Piece
from obsray.data.work.stats import ExecutionStats, OperatorStats, StageStats, Wait

TABLE = pa.table(
    {
        "big": [2**60 + 1, None],
        "text": ["a", None],
        "flag": [True, None],
        "list": [[1, 2], [3, 4]],
        "struct": [{"a": 1}, None],
        "money": [decimal.Decimal("1.50"), None],
        "day": [datetime.date(2024, 1, 2), None],
        "zoned": pa.array([0, None], pa.timestamp("us", "Europe/Paris")),
        "tensor": columns.from_numpy(np.arange(8, dtype=np.uint8).reshape(2, 2, 2)),
        "ragged": building.from_values("ragged", [np.ones((1, 2)), None]),
        "object": building.from_values("object", [{1}, None]),
    }
)


def plain(table):
    return [
        {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in row.items()}
        for row in batches.to_rows(table)
    ]


@pytest.mark.parametrize("form", ["numpy", "pandas", "rows"])
def test_values_survive_a_function_that_returns_its_input(form):
    if form == "rows":
        back = batches.from_rows(list(batches.to_rows(TABLE)))
    else:
        back = batches.from_batch(batches.to_batch(TABLE, form), batches.Origins(TABLE))
    assert plain(back) == plain(TABLE)


def test_numbers_and_tensors_are_read_without_a_copy():
    numbers, tensors = np.arange(10.0), np.ones((10, 3, 2))
    batch = batches.to_batch(batches.from_batch({"n": numbers, "t": tensors}).slice(4), "numpy")
    assert np.shares_memory(batch["n"], numbers) and np.shares_memory(batch["t"], tensors)
    assert (batch["n"][0], batch["t"].shape, batch["n"].flags.writeable) == (4, (6, 3, 2), False)


def test_blocks_of_different_types_join_where_no_value_changes():
    rows = [{"t": np.ones(2), "n": 1}, {"t": np.ones((1, 3)), "n": 0.5, "new": "x"}, {"t": None, "n": None}]
    assert plain(tables.concat([batches.from_rows([row]) for row in rows])) == [
        {"t": [1, 1], "n": 1, "new": None},
        {"t": [[1, 1, 1]], "n": 0.5, "new": "x"},
        {"t": None, "n": None, "new": None},
    ]
    for one, other in ((1, "x"), (2**60 + 1, 0.5)):
        with pytest.raises(SchemaError, match="'n'"):
            tables.concat([pa.table({"n": [one]}), pa.table({"n": [other]})])


def test_blocks_are_cut_by_bytes_even_where_rows_differ():
    table = pa.table({"text": ["x"] * 1000 + ["y" * 1000] * 100})
    parts = tables.cut_to_size(table, 10_000)
    assert pa.concat_tables(parts).equals(table) and max(part.nbytes for part in parts) <= 12_500


@given(st.lists(st.integers(0, 30), max_size=12), st.integers(1, 5), st.booleans())
def test_a_deal_gives_no_row_twice_and_drops_fewer_than_one_each(sizes, consumers, equal):
    sharing, total = Sharing(consumers, equal), 0
    for size in sizes:
        table = pa.table({"id": np.arange(total, total := total + size)})
        sharing.add(Piece.of(table))
    sharing.finish()
    hands = [
        [row for piece in hand.drain() for row in piece.fetch()["id"].to_pylist()] for hand in sharing.queues
    ]
    kept = total - total % consumers if equal else total
    assert sorted(row for hand in hands for row in hand) == list(range(kept))
    assert not equal or {len(hand) for hand in hands} == {total // consumers}


@pytest.mark.parametrize(
    "text",
    ["a // b", "a % b", "a / b - 1", "-a * 2", "1 < a <= 7", "a > 0 and not b > 0", "a in [7, 8] or b == 2"],
)
def test_expressions_mean_what_python_means(text):
    rows = [{"a": a, "b": b} for a in (-7, 0, 7) for b in (-2, 2)]
    assert parsing.parse(text).evaluate(pa.Table.from_pylist(rows)).to_pylist() == [
        eval(text, {}, row) for row in rows
    ]


def test_an_expression_is_never_run_as_code():
    with pytest.raises(ValueError, match="is not a column"):
        parsing.parse("print(1)")


def operator(name, seconds, **facts):
    stages = [
        StageStats(stage, seconds=s, cpu_seconds=s)
        for stage, s in zip(name.split("->"), seconds, strict=True)
    ]
    return OperatorStats(name, **{"state": "FINISHED", "tasks": 8, "slots": 4, "stages": stages, **facts})


@pytest.mark.parametrize(
    ("slow", "name", "advice"),
    [
        (operator("Map(f)->Write", [20, 1], row_by_row={"Map(f)"}), "Map(f)", "map_batches"),
        (
            operator("MapBatches(Model)", [4], slots=1, limited_by="actors"),
            "MapBatches(Model)",
            "raise concurrency",
        ),
        (operator("MapBatches(f)", [4], slots=1, limited_by="concurrency"), "MapBatches(f)", "concurrency=1"),
        (operator("MapBatches(f)", [4], tasks=1), "MapBatches(f)", "override_num_blocks=8"),
        (operator("MapBatches(f)", [0], wait=Wait("INFEASIBLE", "no GPU")), "MapBatches(f)", "num_gpus"),
        (operator("MapBatches(f)", [1]), "ReadCSV", "Parquet"),
    ],
)
def test_the_bottleneck_is_what_takes_longest_for_its_slots(slow, name, advice):
    found = bottleneck.find(ExecutionStats("x", [operator("ReadCSV", [8]), slow], seconds=6))
    assert found.name == name and advice in found.advice


def test_a_slow_loop_is_the_bottleneck():
    stats = ExecutionStats("x", [operator("ReadCSV", [8])], seconds=10, consumer_seconds=9, iterated=True)
    assert bottleneck.find(stats).name == "consumer"

"""No conversion to rows, numpy or pandas, and none back, changes a value or a type."""

import datetime as dt
import pickle
import zoneinfo
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from obsray.data.blocks import batches, building, columns, tables, types
from obsray.data.exceptions import SchemaError
from obsray.data.work.udf_stages import AddColumn, FlatMap, MapBatches, MapRows, Udf
from tests.data import generated
from tests.data.generated import ROUNDS, contents

BIG = 2**60 + 1
PARIS = zoneinfo.ZoneInfo("Europe/Paris")


def through(form, function, table):
    stages = {"rows": MapRows, "flat": FlatMap}
    stage = stages[form](Udf(function)) if form in stages else MapBatches(Udf(function), form, False)
    made = tables.concat(list(stage.run(iter([table]), 0)))
    made.validate(full=True)
    return made


def values_of(table, name):
    return [row[name] for row in batches.to_rows(table)]


@pytest.mark.parametrize("form", ["rows", "numpy", "pandas"])
@ROUNDS
@given(generated.tables())
def test_a_function_that_returns_its_input_changes_nothing(form, table):
    back = through(form, lambda given: given, table)
    assert contents(back) == contents(table)
    assert back.schema == table.schema


@pytest.mark.parametrize("form", ["numpy", "pandas"])
@ROUNDS
@given(generated.tables(), st.lists(st.integers(0, 9), min_size=1, max_size=5))
def test_rows_that_a_function_picks_are_unchanged(form, table, picks):
    picks = [pick % len(table) for pick in picks]

    def pick(batch):
        return batch.iloc[picks] if form == "pandas" else {name: v[picks] for name, v in batch.items()}

    back = through(form, pick, table)
    assert contents(back) == {name: [cells[i] for i in picks] for name, cells in contents(table).items()}
    assert back.schema == table.schema


@ROUNDS
@given(generated.tables(generated.FLAT.filter(lambda kind: not getattr(kind, "tz", None))))
def test_values_under_a_new_name_are_unchanged(table):
    renamed = through("rows", lambda row: {name + "!": value for name, value in row.items()}, table)
    assert contents(renamed.rename_columns(table.column_names)) == contents(table)


@ROUNDS
@given(generated.tables())
def test_rows_made_one_by_one_join_up_again(table):
    parts = [through("rows", lambda row: row, table.slice(i, 1)) for i in range(len(table))]
    assert contents(tables.concat(parts)) == contents(table)


@pytest.mark.parametrize("form", ["numpy", "pandas"])
def test_a_renamed_list_is_still_a_list(form):
    table = pa.table({"a": [[1, 2], [3, 4]]})
    renamed = through(
        form, lambda b: b.rename(columns={"a": "b"}) if form == "pandas" else {"b": b["a"]}, table
    )
    assert renamed == table.rename_columns(["b"])


def test_what_a_function_sees():
    table = pa.table({"small": [1, None], "id": [BIG, None], "o": [{"id": BIG, "v": [1.5]}, {"id": None}]})
    batch = batches.to_batch(table, "numpy")
    assert batch["small"].dtype == float and batch["id"].tolist() == [BIG, None]
    assert batch["o"][0]["id"] == BIG and batch["o"][0]["v"].dtype == float
    assert batches.to_pandas(table)["o"][0]["id"] == BIG
    (time,) = columns.to_values(pa.array([3_600_000_000_001], pa.time64("ns")))
    assert pickle.loads(pickle.dumps(time)).isoformat() == "01:00:00.000000001"


@pytest.mark.parametrize(
    ("before", "made", "kind"),
    [
        (pa.array([100], pa.int8()), 1000, pa.int64()),
        (pa.array([1]), 1.5, pa.float64()),
        (pa.array([1]), True, pa.bool_()),
        (pa.array([1.0], pa.float32()), 0.1, pa.float64()),
        (pa.array([Decimal("1.5")]), Decimal("1.255"), pa.decimal128(4, 3)),
        (pa.array([0], pa.timestamp("s")), dt.datetime(2020, 1, 1, 0, 0, 0, 5), pa.timestamp("us")),
        (pa.array([0], pa.timestamp("ns")), dt.datetime(9999, 1, 1), pa.timestamp("us")),
        (pa.array([0], pa.timestamp("us")), pd.Timestamp(1), pa.timestamp("ns")),
        (pa.array([0], pa.timestamp("s", "UTC")), dt.datetime(2020, 1, 1), pa.timestamp("us")),
        (pa.array([0], pa.date32()), dt.datetime(2020, 1, 1, 5), pa.timestamp("us")),
        (pa.array([b"x"]), "x", pa.string()),
        (pa.array([{"a": 1}]), {"a": 1, "b": 2}, pa.struct({"a": pa.int64(), "b": pa.int64()})),
    ],
)
def test_a_value_that_the_old_type_cannot_hold_gets_a_new_one(before, made, kind):
    table = through("rows", lambda row: {"v": made}, pa.table({"v": before}))
    assert (values_of(table, "v"), table["v"].type) == ([made], kind)


@pytest.mark.parametrize(
    "values",
    [
        [1, 0.5, None],
        [2**64 - 1, 0],
        [2**70, -(2**70)],
        [np.uint64(2**63 + 1), 1],
        [Decimal("0.10"), BIG],
        [pd.Timestamp(1), dt.datetime(2020, 1, 1)],
        [pd.Timedelta(1), dt.timedelta(days=1)],
        [dt.timedelta.max.days * dt.timedelta(days=1)],
        [dt.datetime(2020, 1, 1, tzinfo=PARIS), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)],
        [dt.time(1, tzinfo=dt.UTC)],
        [("cat", 0.5), ("dog", 0.25)],
        [{1: "a"}, {}],
        [{"tags": {1}, "n": 1}, {"tags": None, "n": 2}],
        [[{1}], []],
        [1j, None],
    ],
)
def test_new_values_come_out_as_they_went_in(values):
    ids = pa.table({"id": range(len(values))})
    assert values_of(through("rows", lambda row: {"v": values[row["id"]]}, ids), "v") == values


def test_a_date_beside_a_datetime_is_midnight():
    column = building.from_values("v", [[dt.date(2021, 3, 4)], [dt.datetime(2021, 3, 4, 5, 6)]])
    assert column.to_pylist() == [[dt.datetime(2021, 3, 4)], [dt.datetime(2021, 3, 4, 5, 6)]]


@pytest.mark.parametrize(
    "values",
    [
        [1, "x"],
        [1.5, True],
        ["x", b"x"],
        [1, {2}],
        [1, 2**70],
        [BIG, 0.5],
        [-1, 2**63],
        [Decimal("0.1"), 0.5],
        [dt.datetime(2020, 1, 1), dt.datetime(2020, 1, 1, tzinfo=dt.UTC)],
        [[1], ["x"]],
        [{"a": 1.5}, {"a": True}],
        [np.array([BIG]), np.array([0.5])],
    ],
)
def test_an_odd_value_is_an_error_that_names_the_column(values):
    rows = [{"odd": value} for value in values]
    with pytest.raises(SchemaError, match="'odd"):
        batches.from_rows(rows)
    with pytest.raises(SchemaError, match="'odd"):
        tables.concat([batches.from_rows([row]) for row in rows])


def test_columns_of_other_libraries_in_a_cell_are_lists():
    row = {"a": pa.array([BIG, None]), "p": pd.Series([BIG, None], dtype="Int64"), "o": {"e": np.ones(1)}}
    made = through("rows", lambda _: row, pa.table({"id": [0]}))
    assert made.to_pylist() == [{"a": [BIG, None], "p": [BIG, None], "o": {"e": [1.0]}}]
    assert made["o"].type == pa.struct({"e": pa.list_(pa.float64())})


def test_only_the_field_that_has_no_type_is_pickled():
    kind = building.from_values("v", [{"tags": {1}, "n": 1}]).type
    assert kind == pa.struct({"tags": types.ObjectType(), "n": pa.int64()})


def repeated(row):
    shared = {"n": 0, "list": [], "array": np.zeros(1), "set": set()}
    for n in range(3):
        shared["n"] = shared["array"][0] = n
        shared["list"].append(n)
        shared["set"].add(n)
        yield shared


async def repeated_async(row):
    for one in repeated(row):
        yield one


@pytest.mark.parametrize("how", ["yields", "yields async", "returns"])
def test_a_row_that_is_changed_after_it_was_given_stays_as_it_was(how):
    rows = repeated(None)
    if how == "returns":
        made = through("rows", lambda row: next(rows), pa.table({"id": [0, 1, 2]}))
    else:
        made = through("flat", repeated if how == "yields" else repeated_async, pa.table({"id": [0]}))
    assert [(r["n"], r["list"], r["array"][0], r["set"]) for r in batches.to_rows(made)] == [
        (n, list(range(n + 1)), n, set(range(n + 1))) for n in range(3)
    ]


@pytest.mark.parametrize("form", ["numpy", "pandas"])
def test_a_buffer_that_a_function_fills_again_is_copied(form):
    def refill(batch):
        buffer = np.zeros(1, int)
        made = {"v": buffer} if form == "numpy" else pd.DataFrame({"v": buffer}, copy=False)
        for buffer[0] in range(3):
            yield made

    assert values_of(through(form, refill, pa.table({"id": [0]})), "v") == [0, 1, 2]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda buffer: pa.table({"v": buffer}),
        lambda buffer: pa.record_batch({"v": buffer}),
        lambda buffer: {"v": pa.array(buffer)},
        lambda buffer: pa.table({"v": pa.FixedSizeListArray.from_arrays(buffer, 1)}),
        lambda buffer: pa.table({"v": buffer}).to_pandas(types_mapper=pd.ArrowDtype),
    ],
)
def test_so_is_a_buffer_under_an_arrow_array(wrap):
    def refill(batch):
        buffer = np.zeros(1, int)
        for buffer[0] in range(3):
            yield wrap(buffer)

    assert np.ravel(values_of(through("pyarrow", refill, pa.table({"id": [0]})), "v")).tolist() == [0, 1, 2]


@ROUNDS
@given(generated.tables())
def test_the_copy_of_an_arrow_batch_is_exact(table):
    copy = batches.from_batch(table, batches.Origins())
    assert (contents(copy), copy.schema) == (contents(table), table.schema)


def test_arrow_columns_that_a_function_passes_on_are_not_copied():
    table = pa.table({"id": [0, 1]})
    made = through("pyarrow", lambda given: given.slice(1), table)
    assert made["id"].chunk(0).buffers()[1].address == table["id"].chunk(0).buffers()[1].address


def test_an_index_becomes_columns_unless_it_numbers_the_rows():
    frame = pd.DataFrame({"k": ["a", "b"], "v": [1, 2]})
    days = pd.to_datetime(["2021-01-01", "2021-01-02"])
    assert batches.from_batch(frame.set_index(days))["index"].to_pylist() == list(days)
    assert batches.from_batch(frame.set_index(["v", "k"])).to_pydict() == {"v": [1, 2], "k": ["a", "b"]}
    for same in (frame.set_index("k", drop=False), frame.iloc[[1, 0]]):
        assert batches.from_batch(same).column_names == ["k", "v"]
    totals = through("pandas", lambda f: f.groupby("k").sum(), batches.from_batch(frame))
    assert totals.to_pydict() == {"k": ["a", "b"], "v": [1, 2]}


def test_a_copied_column_keeps_its_values():
    table = pa.table({"a": [[BIG, None], [1, 2]]})
    (made,) = AddColumn(Udf(lambda frame: frame["a"]), "b", "pandas").run(iter([table]), 0)
    assert made["b"] == table["a"]


def test_numpy_arrays_of_every_kind():
    made = batches.from_batch({
        "bytes": np.array([b"a\0b", b"c"]),
        "masked": np.ma.array([BIG, 2], mask=[False, True]),
        "hours": np.array(["2020-01-01T05", "NaT"], "M8[h]"),
        "swapped": np.array([1, 2], ">i4"),
        "pandas": pd.array([BIG, None], "Int64"),
    })  # fmt: skip
    assert made.to_pydict() == {
        "bytes": [b"a\0b", b"c"],
        "masked": [BIG, None],
        "hours": [dt.datetime(2020, 1, 1, 5), None],
        "swapped": [1, 2],
        "pandas": [BIG, None],
    }


def test_what_cannot_be_converted_is_named():
    least = pa.table({"t": pa.array([-(2**63)], pa.timestamp("ns"))})
    for form in ("rows", "numpy", "pandas"):
        with pytest.raises(SchemaError, match="'t'"):
            through(form, lambda given: given, least)
    with pytest.raises(SchemaError, match="one name"):
        batches.from_batch(pa.table([[1], [2]], ["a", "a"]))

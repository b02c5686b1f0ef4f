import collections
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import obsray
from obsray import data
from obsray.data.aggregate import AggregateFn, AggregateFnV2, Count, Max, Mean, Min, Std, Sum
from obsray.data.exceptions import SchemaError
from obsray.data.expressions import col
from tests.support.programs import require_module

pytestmark = pytest.mark.usefixtures("runtime")


def ids(dataset):
    return [row["id"] for row in dataset.take_all()]


def operators(dataset):
    return [operator.name for operator in dataset._stats.operators]


def test_sources_in_memory():
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", None]}, index=[5, 6])
    rows = [{"a": 1, "b": "x"}, {"a": 2, "b": None}]
    assert (
        data.from_pandas(frame).take_all() == data.from_arrow(pa.Table.from_pylist(rows)).take_all() == rows
    )
    assert data.from_items([{1}, None]).take_all() == [{"item": {1}}, {"item": None}]
    assert data.from_numpy([np.ones((2, 3))] * 2).take_batch(9)["data"].shape == (4, 3)
    assert data.range_tensor(5, shape=(2, 2)).take(4)[3]["data"].tolist() == [[3, 3], [3, 3]]
    assert data.from_pandas(frame, override_num_blocks=2).num_blocks() == 2
    assert data.range(100, override_num_blocks=7).materialize().num_blocks() == 7


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([1007, 1001]),
        pd.Index(["x", "y"], name="user"),
        pd.Index([7, 8], name="a"),
        pd.MultiIndex.from_tuples([("x", 1), ("y", 2)], names=["k", None]),
    ],
)
def test_a_frame_comes_back_with_its_index(index):
    frame = pd.DataFrame({"a": [1, 2]}, index=index)
    pd.testing.assert_frame_equal(data.from_pandas(frame).to_pandas(), frame)
    pd.testing.assert_frame_equal(data.from_pandas([frame[:1], frame[1:]]).to_pandas(), frame)


def test_a_later_change_to_an_array_does_not_reach_a_dataset():
    array = np.zeros(2, int)
    dataset = data.from_arrow(pa.table({"a": array}))
    array += 1
    assert dataset.take_all() == [{"a": 0}, {"a": 0}]


def test_nothing_runs_until_rows_are_needed_and_maps_share_a_task():
    assert data.range(3).map(lambda row: 1 / 0).filter(lambda row: 1 / 0).stats() == ""
    dataset = (
        data.range(10)
        .map(lambda row, by: {"id": row["id"] + by}, fn_args=(1,))
        .filter(lambda row: row["id"] % 2)
        .flat_map(lambda row: [row] * 2)
    )
    assert ids(dataset) == [1, 1, 3, 3, 5, 5, 7, 7, 9, 9]
    assert operators(dataset) == ["ReadRange->Map(<lambda>)->Filter(<lambda>)->FlatMap(<lambda>)"]


@pytest.mark.parametrize(("form", "kind"), [("numpy", "dict"), ("pandas", "DataFrame"), ("pyarrow", "Table")])
def test_batches_have_the_format_and_size_that_were_asked_for(form, kind):
    def describe(batch):
        yield {"kind": [type(batch).__name__], "rows": [len(batch["id"])]}

    rows = data.range(100).map_batches(describe, batch_size=30, batch_format=form).take_all()
    assert rows == [{"kind": kind, "rows": n} for n in (30, 30, 30, 10)]


def test_a_batch_is_read_only_unless_a_copy_is_asked_for():
    def double(batch):
        batch["id"] *= 2
        return batch

    assert ids(data.range(3).map_batches(double, zero_copy_batch=False)) == [0, 2, 4]
    with pytest.raises(obsray.exceptions.RayTaskError, match="zero_copy_batch=False"):
        data.range(3).map_batches(double).take_all()


def test_a_class_is_made_once_in_each_actor():
    class Tag:
        def __init__(self, offset):
            self.offset, self.token = offset, os.urandom(4).hex()

        async def __call__(self, row):
            return {"id": row["id"] + self.offset, "token": self.token}

    rows = data.range(50).map(Tag, fn_constructor_args=(100,), concurrency=2).take_all()
    assert [row["id"] for row in rows] == list(range(100, 150))
    assert len({row["token"] for row in rows}) <= 2


def test_column_operations():
    dataset = (
        data.range(4)
        .add_column("square", lambda frame: frame["id"] ** 2)
        .with_column("half", col("square") / 2)
        .rename_columns({"id": "n"})
        .drop_columns(["square"])
        .filter(expr="n >= 2")
    )
    assert dataset.take_all() == [{"n": 2, "half": 2.0}, {"n": 3, "half": 4.5}]
    assert dataset.columns() == ["n", "half"] and dataset.select_columns(["half"]).schema().types == [
        pa.float64()
    ]
    with pytest.raises(SchemaError, match=r"no column 'x'; the columns are \['n', 'half'\]"):
        dataset.select_columns(["x"]).take()


def test_columns_and_limits_are_pushed_into_reads(tmp_path):
    for part in range(20):
        pq.write_table(
            pa.table({"id": np.arange(100) + 100 * part, "wide": ["x" * 1000] * 100}),
            tmp_path / f"{part:02}.parquet",
        )
    dataset = data.read_parquet(tmp_path)
    assert dataset.count() == 2000 and dataset.stats() == ""
    assert dataset.sum("id") == sum(range(2000))
    assert dataset._stats.operators[0].stages[0].nbytes < 20_000
    mapped = dataset.map(lambda row: {"id": 1 // (row["id"] < 3)})
    assert len(mapped.take(3)) == 3 and mapped._stats.operators[0].tasks == 1
    assert ids(data.range(10**12).filter(expr="id % 2 == 1").limit(2)) == [1, 3]


def test_aggregates():
    dataset = data.from_items(
        [{"k": k, "v": v} for k, v in [("b", 1), (None, 5), ("b", None), ("a", None), ("b", 3)]]
    )
    grouped = dataset.groupby("k").aggregate(
        Count(), Sum("v"), Min("v"), Max("v", alias_name="top"), Mean("v")
    )
    assert grouped.take_all() == [
        {"k": "a", "count()": 1, "sum(v)": None, "min(v)": None, "top": None, "mean(v)": None},
        {"k": "b", "count()": 3, "sum(v)": 4, "min(v)": 1, "top": 3, "mean(v)": 2.0},
        {"k": None, "count()": 1, "sum(v)": 5, "min(v)": 5, "top": 5, "mean(v)": 5.0},
    ]
    assert (dataset.sum("v"), dataset.sum("v", ignore_nulls=False), dataset.std("v")) == (
        9,
        None,
        pytest.approx(2),
    )
    assert dataset.max() == {"max(k)": "b", "max(v)": 5} and dataset.unique("k") == ["a", "b", None]
    assert dataset.groupby(None).count().take_all() == [{"count()": 5}]
    with pytest.raises(SchemaError, match="needs numbers"):
        dataset.sum("k")


def test_a_deviation_is_exact_far_from_zero():
    assert data.range(1000).with_column("x", col("id") + 1e12).aggregate(Std("x"))["std(x)"] == pytest.approx(
        np.arange(1000).std(ddof=1)
    )


def test_only_combined_states_are_exchanged():
    counts = data.range(400_000).with_column("k", col("id") % 3).groupby("k").count()
    assert [row["count()"] for row in counts.take_all()] == [133_334, 133_333, 133_333]
    assert counts._stats.operators[0].nbytes < 2000


def test_aggregations_written_in_python():
    class Distinct(AggregateFnV2):
        def aggregate_block(self, block):
            return set(block[self.get_target_column()].to_pylist())

        def combine(self, current_accumulator, new):
            return current_accumulator | new

        def finalize(self, accumulator):
            return len(accumulator)

    squares = AggregateFn(
        lambda _: 0, lambda a, b: a + b, "squares", accumulate_row=lambda a, row: a + row["id"] ** 2
    )
    dataset = data.range(6).with_column("k", col("id") % 2)
    assert dataset.aggregate(squares, Distinct("n", set, on="k", ignore_nulls=True)) == {
        "squares": 55,
        "n": 2,
    }
    assert dataset.groupby("k").aggregate(squares).take_all() == [
        {"k": 0, "squares": 20},
        {"k": 1, "squares": 35},
    ]


def test_each_group_is_given_whole():
    dataset = data.range(100).with_column("k", col("id") % 7)
    dataset.context.target_max_block_size = 64

    class Describe:
        def __call__(self, group):
            return {"k": group["k"][:1], "n": [len(group["k"])]}

    expected = [{"k": k, "n": n} for k, n in sorted(collections.Counter(i % 7 for i in range(100)).items())]
    assert dataset.groupby("k").map_groups(Describe()).take_all() == expected
    assert (
        dataset.groupby("k")
        .map_groups(Describe, concurrency=1)
        .map_batches(lambda b: b, batch_size=2)
        .take_all()
        == expected
    )


def test_shuffles_repeat_only_with_a_seed():
    dataset = data.range(200)
    seeded, unseeded = dataset.random_shuffle(seed=1), dataset.random_shuffle()
    assert ids(seeded) == ids(seeded) != list(range(200)) == sorted(ids(seeded))
    assert ids(unseeded) != ids(unseeded)
    assert abs(np.corrcoef(ids(seeded), range(200))[0, 1]) < 0.3
    assert sorted(ids(dataset.randomize_block_order(seed=1))) == list(range(200))
    assert ids(dataset.random_sample(0.5, seed=3)) == ids(dataset.random_sample(0.5, seed=3))


def test_repartitioning_and_boundaries():
    def blocks(dataset):
        return [batch["id"].tolist() for batch in dataset.materialize().iter_batches(batch_size=None)]

    assert blocks(data.range(7).repartition(3)) == [[0, 1, 2], [3, 4], [5, 6]]
    assert blocks(data.range(5).repartition(target_num_rows_per_block=2)) == [[0, 1], [2, 3], [4]]
    assert blocks(data.range(6).random_shuffle().sort("id", boundaries=[1, 3.5])) == [[0], [1, 2, 3], [4, 5]]
    assert (
        data.range(2).repartition(5).num_blocks()
        == data.range(50).repartition(5, shuffle=True).num_blocks()
        == 5
    )


def test_union_and_zip():
    assert ids(data.range(2).union(data.range(3), data.from_items([{"id": 9}]))) == [0, 1, 0, 1, 2, 9]
    zipped = data.range(3, override_num_blocks=2).zip(data.range(3).sort("id", descending=True))
    assert zipped.take_all() == [{"id": 0, "id_1": 2}, {"id": 1, "id_1": 1}, {"id": 2, "id_1": 0}]
    with pytest.raises(ValueError, match="2 and 3"):
        data.range(2).zip(data.range(3)).take_all()


def test_a_join_carries_tensors_and_asks_for_suffixes():
    left = data.range(3).map(lambda row: {**row, "t": np.full(2, row["id"])})
    right = data.from_items([{"key": 2.0, "t": "x"}, {"key": 5.0, "t": "y"}])
    rows = left.join(right, "right_outer", 2, on=("id",), right_on=("key",), right_suffix="_r").take_all()
    assert [(row["id"], row["t"] is None or row["t"].tolist(), row["t_r"]) for row in rows] == [
        (2, [2, 2], "x"),
        (5, True, "y"),
    ]
    with pytest.raises(SchemaError, match="suffix"):
        left.join(right, "inner", 2, on=("id",), right_on=("key",)).take_all()


@pytest.mark.parametrize("optimized", [True, False])
def test_a_join_of_signed_keys_with_unsigned_ones(optimized):
    most = 2**64 - 1
    signed = data.from_arrow(pa.table({"id": pa.array([-1, 1, 2], pa.int8())}))
    unsigned = data.from_arrow(pa.table({"id": pa.array([2, 3, most], pa.uint64())}))
    signed.context.optimize_plans = unsigned.context.optimize_plans = optimized
    for left, kind, right, wanted in (
        (signed, "inner", unsigned, [2]),
        (signed, "left_anti", unsigned, [-1, 1]),
        (signed, "right_outer", unsigned, [2, 3, most]),
        (unsigned, "right_outer", signed, [-1, 1, 2]),
        (unsigned, "full_outer", signed, [-1, 1, 2, 3, most]),
    ):
        assert sorted(ids(left.join(right, kind, 2))) == wanted


def test_splits():
    dataset = data.range(10)
    assert [ids(part) for part in dataset.split(3)] == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert [part.count() for part in dataset.split(3, equal=True)] == [3, 3, 3]
    assert [part.count() for part in dataset.split_at_indices([2, 20])] == [2, 8, 0]
    assert [part.count() for part in dataset.split_proportionately([0.1, 0.6])] == [1, 6, 3]
    assert [ids(part) for part in dataset.train_test_split(0.2)] == [list(range(8)), [8, 9]]
    train, test = dataset.with_column("k", col("id") % 2).train_test_split(
        4, shuffle=True, seed=0, stratify="k"
    )
    assert sorted(ids(train) + ids(test)) == list(range(10)) and test.sum("k") == 2


def test_iterating():
    dataset = data.range(10)
    dataset.context.preserve_order = True
    batches = dataset.iter_batches(batch_size=4)
    for _ in range(2):
        assert [batch["id"].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert [
        len(batch) for batch in dataset.iter_batches(batch_size=4, drop_last=True, batch_format="pandas")
    ] == [4, 4]
    shuffled = dataset.iter_batches(batch_size=3, local_shuffle_buffer_size=3, local_shuffle_seed=0)
    order = [int(i) for batch in shuffled for i in batch["id"]]
    assert order != sorted(order) == [row["id"] for row in dataset.iter_rows()]
    with pytest.raises(ValueError, match="more than 9 rows"):
        dataset.to_pandas(limit=9)


def test_torch_batches():
    require_module("torch")
    import torch

    (batch,) = data.range_tensor(3, shape=(2,)).iter_torch_batches(dtypes=torch.float32)
    assert batch["data"].dtype == torch.float32 and sorted(batch["data"].tolist()) == [[0, 0], [1, 1], [2, 2]]
    assert list(data.range(4).iter_torch_batches(collate_fn=lambda b: torch.as_tensor(b["id"]).sum())) == [6]
    with pytest.raises(TypeError, match="'item'"):
        list(data.from_items(["a"]).iter_torch_batches())


@pytest.mark.parametrize("make", [lambda: data.range(0), lambda: data.range(5).filter(lambda row: False)])
def test_an_empty_dataset_goes_through_everything(make, tmp_path):
    empty, full = make(), data.range(3)
    assert (empty.count(), empty.sum("id"), empty.unique("id"), empty.columns()) == (0, None, [], ["id"])
    assert list(empty.sort("id").random_shuffle().repartition(2).to_pandas().columns) == ["id"]
    unknown = empty.map_batches(lambda batch: 1 / 0)
    assert unknown.schema() is None and list(unknown.iter_batches()) == []
    assert unknown.sort("id").groupby("id").count().take_all() == unknown.zip(empty).take_all() == []
    assert unknown.groupby("id").map_groups(lambda group: 1 / 0).take_all() == []
    assert sorted(ids(full.join(unknown, "left_outer", 2))) == ids(empty.union(full)) == [0, 1, 2]
    assert [part.count() for part in empty.split(2)] == [0, 0]
    empty.write_parquet(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_what_is_written_reads_back(kind, tmp_path):
    rows = [{"id": i, "x": i / 7 if i else None, "text": f'a,"{i}"\né'} for i in range(20)]
    getattr(data.from_items(rows), f"write_{kind}")(tmp_path, max_rows_per_file=8, min_rows_per_file=8)
    assert getattr(data, f"read_{kind}")(tmp_path).take_all() == rows
    assert len(list(tmp_path.iterdir())) == 3


def test_partitioned_parquet_with_tensors(tmp_path):
    rows = [
        {"k": k, "t": np.full((2, 2), i), "r": np.ones(i)} for i, k in enumerate(["a/b", None, "a/b", ".."])
    ]
    data.from_items(rows).write_parquet(tmp_path, partition_cols=["k"])
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "k=..",
        "k=__HIVE_DEFAULT_PARTITION__",
        "k=a%2Fb",
    ]
    back = sorted(data.read_parquet(tmp_path).take_all(), key=lambda row: len(row["r"]))
    assert [(row["k"], row["t"].tolist()) for row in back] == [(row["k"], row["t"].tolist()) for row in rows]


def test_write_modes(tmp_path):
    for mode in ("error", "append", "ignore"):
        data.range(2).write_csv(tmp_path, mode=mode, arrow_open_stream_args={"compression": "gzip"})
    with pytest.raises(ValueError, match="exists already"):
        data.range(2).write_csv(tmp_path, mode="error")
    data.read_csv(tmp_path).with_column("id", col("id") + 5).write_csv(tmp_path, mode="overwrite")
    assert ids(data.read_csv(tmp_path)) == [5, 6, 5, 6]


def test_one_file_is_cut_into_the_blocks_that_were_asked_for(tmp_path):
    data.range(100).repartition(1).write_csv(tmp_path)
    assert data.read_csv(tmp_path, override_num_blocks=5).num_blocks() == 5
    spread = data.read_csv(tmp_path).map_batches(lambda batch: batch)
    assert ids(spread) == list(range(100)) and spread._stats.operators[-1].tasks >= 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.map_batches(len, batch_size=0), "batch_size"),
        (lambda d: d.map_batches(len, batch_format="polars"), "batch_format"),
        (lambda d: d.map(len, concurrency=(1, 2)), "for a class"),
        (lambda d: d.map(len, ray_remote_args_fn=dict), "ray_remote_args_fn"),
        (lambda d: d.sort([]), "key"),
        (lambda d: d.sort("x").take(), "no column 'x'"),
        (lambda d: d.join(d, "cross", 1), "join_type"),
        (lambda d: d.map(lambda row: 1).take(), "a row is a dict"),
        (lambda d: d.map_batches(lambda batch: batch["id"]).take(), "name it"),
        (lambda d: d.map_batches(lambda batch: {"a": [1], "b": []}).take(), "differ in length"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError, obsray.exceptions.RayTaskError), match=message):
        call(data.range(3))

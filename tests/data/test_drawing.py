"""Drawn values, splits by value, mixes and summaries."""

import datetime as dt
import hashlib
import os
import uuid as uuids
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from obsray import data
from obsray.data.aggregate import AsList, Mean, Std, Sum
from obsray.data.expressions import DataType, col, monotonically_increasing_id, random, udf, uuid
from tests.data.test_execution import first_time
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


def column(dataset, name):
    return [row[name] for row in dataset.take_all()]


def test_each_row_gets_its_own_values():
    drawn = data.range(400, override_num_blocks=4).with_columns(
        {"a": random(), "b": random(), "key": uuid(), "n": monotonically_increasing_id()}
    )
    assert drawn.columns() == ["id", "a", "b", "key", "n"]
    both = drawn.union(drawn).take_all()
    floats = [row[name] for row in both for name in "ab"]
    assert len(set(floats)) == 1600 and 0 <= min(floats) < 0.1 and 0.9 < max(floats) < 1
    assert len({row["key"] for row in both}) == 800 and uuids.UUID(both[0]["key"]).version == 4
    numbers = column(drawn, "n")
    assert numbers == sorted(set(numbers)) and len(numbers) == 400


def test_a_seed_repeats_the_draws_with_and_without_the_optimiser():
    def drawn(**options):
        rows = data.range(1000, override_num_blocks=3).with_column("r", random(seed=1, **options))
        return rows.filter(expr=(col("id") > 500) & (random(seed=2, **options) < 0.5))

    fixed, epochs = drawn(reseed_after_execution=False), drawn()
    first = fixed.take_all()
    assert 180 < len(first) < 320 and list(first[0]) == ["id", "r"] and fixed.take(5) == first[:5]
    fixed.context.optimize_plans = False
    assert fixed.take_all() == first == epochs.take_all() != epochs.take_all()


def test_a_filter_sees_the_value_that_the_row_has():
    other = data.range(300).filter(expr="id > 5")
    kept = data.range(300).with_column("r", random()).join(other, on="id").filter(expr=col("r") < 0.2)
    assert 0 < max(column(kept, "r")) < 0.2
    once = random()
    assert set(column(data.range(9).with_column("zero", once - once), "zero")) == {0}


def test_a_task_that_runs_again_draws_the_same(tmp_path):
    def dying(batch):
        for start in range(0, 20_000, 5000):
            if start == 15_000 and first_time(tmp_path / "died"):
                wait_until((tmp_path / "seen").exists)
                os._exit(1)
            yield {name: values[start : start + 5000] for name, values in batch.items()}

    rows = data.range(20_000, override_num_blocks=1).with_columns({"key": uuid(), "r": random()})
    rows = rows.map_batches(dying, batch_size=20_000)
    rows.context.target_max_block_size = 300_000
    ids = []
    for batch in rows.iter_batches(batch_size=None):
        (tmp_path / "seen").touch()
        ids += batch["id"].tolist()
    assert ids == list(range(20_000)) and "1 task retried" in rows.stats()


def test_setting_bad_rows_aside_repeats_no_id(tmp_path):
    @udf(DataType.int64())
    def checked(ids, numbers):
        assert 5 not in ids.to_pylist()
        return numbers

    rows = data.range(16, override_num_blocks=1).with_column(
        "n", checked(col("id"), monotonically_increasing_id())
    )
    rows.context.bad_rows_path = tmp_path
    assert len(set(column(rows, "n"))) == 15


def test_ids_are_unique_in_a_write_that_can_be_resumed(tmp_path):
    both = data.range(50, override_num_blocks=2).union(data.range(50, override_num_blocks=2))
    both.with_column("n", monotonically_increasing_id()).write_parquet(tmp_path, resume=True)
    assert len(data.read_parquet(tmp_path).unique("n")) == 100


def test_no_row_is_on_both_sides_however_the_rows_come():
    rows = [
        {
            "id": i,
            "x": [i, i + 0.5][i % 7 == 0],
            "tags": [i % 3],
            "note": [None, "a"][i % 5 == 0],
            "at": {"n": i},
        }
        for i in range(600)
    ]
    source = data.from_items(rows).random_shuffle().map_batches(_typed_anew, batch_size=3)
    train, test = (set(column(side, "id")) for side in source.streaming_train_test_split(0.25, seed=3))
    assert not train & test and len(train | test) == 600 and 110 < len(test) < 190
    narrow = source.streaming_train_test_split(0.25, seed=3)[1].select_columns(["id"])
    assert set(column(narrow, "id")) == test != set(column(source.streaming_train_test_split(0.25)[1], "id"))


def _typed_anew(batch):
    whole = (batch["x"] % 1 == 0).all()
    return batch | {"x": batch["x"].astype(np.int64) if whole else batch["x"]}


def test_a_split_by_a_column_keeps_a_key_on_one_side():
    rows = data.range(200).with_column("user", col("id") % 40)
    _, test = rows.streaming_train_test_split(0.3, split_type="hash", hash_column="user")
    digests = {user: hashlib.blake2b(str(user).encode(), digest_size=8).digest() for user in range(40)}
    assert column(test, "id") == [i for i in range(200) if int.from_bytes(digests[i % 40]) >= 0.7 * 2**64]
    with pytest.raises(ValueError, match="hash_column"):
        rows.streaming_train_test_split(0.3, split_type="hash")


def test_values_that_differ_between_executions_choose_no_side():
    with pytest.raises(ValueError, match="drawn values"):
        data.range(9).with_column("key", uuid()).streaming_train_test_split(0.3)
    rows = data.range(50).map(lambda row: row | {"thing": object()})
    train, test = (column(side, "id") for side in rows.streaming_train_test_split(0.5))
    assert sorted(train + test) == list(range(50))


def test_aggregates_that_depend_on_the_order_of_rows_choose_no_side():
    rows = data.from_items([{"user": i % 20, "n": i, "x": i / 7} for i in range(60)]).random_shuffle()
    for unsteady in (Sum("x"), Mean("x"), Std("n"), AsList("n")):
        groups = rows.groupby("user").aggregate(unsteady)
        with pytest.raises(ValueError, match="depends on the order"):
            groups.streaming_train_test_split(0.3)
        groups.streaming_train_test_split(0.3, split_type="hash", hash_column="user")
    train, test = rows.groupby("user").sum("n").streaming_train_test_split(0.3)
    assert sorted(column(train, "user") + column(test, "user")) == list(range(20))


@pytest.mark.parametrize("how", [{}, {"split_type": "hash", "hash_column": "id"}])
def test_a_side_can_be_split_again(how):
    rest, test = data.range(1000).streaming_train_test_split(0.2, **how)
    train, validation, test = (column(s, "id") for s in (*rest.streaming_train_test_split(0.2, **how), test))
    assert sorted(train + validation + test) == list(range(1000)) and 120 < len(validation) < 200


def test_a_mix_keeps_its_ratio_of_rows(tmp_path):
    a, b = (data.range(12, override_num_blocks=12).with_column("of", data.expressions.lit(n)) for n in "ab")
    mixed = a.mix(b, weights=[3, 1])
    assert "".join(column(mixed, "of")) == "abaaabaaabaaabaabbbbbbbb"
    short = a.mix(b, weights=[3, 1], stopping_condition=data.MixStoppingCondition.STOP_ON_SHORTEST)
    assert short.count() == 16 and column(short.filter(expr="of == 'b'"), "id") == [0, 1, 2, 3]
    short.write_parquet(tmp_path, resume=True)
    assert data.read_parquet(tmp_path).take_all() == short.take_all()
    with pytest.raises(ValueError, match="2 positive numbers"):
        a.mix(b, weights=[1, 0])


def test_a_mix_goes_on_while_the_tasks_of_one_input_are_paused():
    wide = data.range_tensor(400, shape=(1000,), override_num_blocks=8)
    wide.context.target_max_block_size = 100_000
    wide.context.execution_options.resource_limits.object_store_memory = 4_000_000
    assert sum(len(batch["data"]) for batch in wide.mix(wide, weights=[1, 50]).iter_batches()) == 800


def test_a_summary_suits_each_type():
    table = {
        "n": [0, 2**62 + 1, None], "money": [Decimal("1.10"), Decimal("2.20"), None], "flag": [True, False, True],
        "city": ["a", "a", None], "day": [dt.date(2024, 1, 2), None, dt.date(1, 1, 1)], "tags": [[1], None, []],
        "none": [None] * 3, "statistic": [0.5, float("nan"), 1.5],
    }  # fmt: skip
    rows = data.from_arrow(pa.table(table), override_num_blocks=3)
    summary = rows.summary()
    found = {name: dict(summary.get_column_stats(name).values) for name in summary.columns}
    assert (found["n"]["max"], found["n"]["zero_pct"], found["n"]["count"]) == (2**62 + 1, 50, 3)
    assert (found["money"]["min"], found["statistic"]["std"]) == (Decimal("1.10"), 0.5)
    assert found["city"]["approx_topk[0]"] == {"city": "a", "count": 2} and found["day"]["min"] == dt.date.min
    assert found["none"] == {"count": 3, "missing_pct": 100} and found["flag"]["mean"] == 2 / 3
    assert list(summary.to_pandas().columns) == ["statistic", *table]
    own = rows.summary(["n"], {DataType.int64(): lambda name: [Sum(name)]})
    assert own.to_pandas().values.tolist() == [["sum", 2**62 + 1]]


def test_a_summary_has_the_columns_and_types_of_every_block():
    rows = [{"a": None, "odd": {1}}, {"a": 1, "odd": "x"}, {"a": 2.5, "late": dt.timedelta(3)}]
    made = data.range(3, override_num_blocks=3).map(lambda row: rows[row["id"]])
    summary = made.summary(["a", "late"])
    a, late = (dict(summary.get_column_stats(name).values) for name in summary.columns)
    assert (a["mean"], a["count"], late["max"], late["count"]) == (1.75, 3, dt.timedelta(3), 3)
    both = data.range(2).union(data.from_items([{"b": 2.5}])).summary()
    assert both.columns == ["id", "b"] and dict(both.get_column_stats("b").values)["count"] == 3


def test_what_is_missing_is_named():
    with pytest.raises(AttributeError, match=r"no Dataset\.to_spark\(\)\. Use write_parquet"):
        data.range(1).to_spark(None)
    with pytest.raises(AttributeError, match="from_mars"):
        data.from_mars(None)
    with pytest.raises(NotImplementedError, match="upsert"):
        data.range(1).write_parquet("nowhere", mode="upsert")

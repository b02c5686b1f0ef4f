"""Values stay exact on their whole way through a cluster: in, through tasks and exchanges, and out."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings

import obsray
from obsray import data
from obsray.data.blocks import batches, tables
from obsray.data.exceptions import SchemaError
from tests.data import generated
from tests.data.generated import ROUNDS, contents

pytestmark = pytest.mark.usefixtures("runtime")

BIG = 2**60 + 1


@settings(max_examples=ROUNDS.max_examples // 4)
@given(generated.tables())
def test_any_table_survives_every_format_and_exchange(table):
    table = table.append_column("n", pa.arange(0, len(table)))
    dataset = data.from_arrow(table, override_num_blocks=2).map(lambda row: row).random_shuffle()
    for form in ("numpy", "pandas"):
        dataset = dataset.map_batches(lambda batch: batch, batch_format=form, batch_size=2)
    dataset = dataset.sort("n").materialize()
    dataset.context.execution_options.preserve_order = True
    ways_out = [
        tables.concat(list(dataset.iter_batches(batch_format="pyarrow"))),
        batches.from_rows(dataset.take_all(), table),
        batches.from_rows(list(dataset.iter_rows()), table),
        batches.from_batch(dataset.to_pandas(), batches.Origins(table)),
        batches.from_batch(dataset.take_batch(9), batches.Origins(table)),
    ]
    assert all(contents(found) == contents(table) for found in ways_out)


def test_sources_do_not_see_later_changes():
    def items():
        row = {"seen": []}
        for n in range(2):
            row["seen"].append(n)
            yield row

    array = np.array([1, 2])
    frame = pd.DataFrame({"data": array})
    datasets = data.from_numpy(array), data.from_pandas(frame)
    array[0] = frame.loc[0, "data"] = 9
    assert [dataset.take_all() for dataset in datasets] == [[{"data": 1}, {"data": 2}]] * 2
    assert data.from_items(items()).take_all() == [{"seen": [0]}, {"seen": [0, 1]}]


def test_pandas_reads_the_lists_that_a_pandas_function_passed_on(tmp_path):
    blocks = [pa.table({"ids": lists}) for lists in ([[BIG, 2], [3, 4]], [[5], []])]
    data.from_arrow(blocks).map_batches(lambda f: f, batch_format="pandas").write_parquet(tmp_path)
    assert list(map(list, pd.read_parquet(tmp_path)["ids"])) == [[BIG, 2], [3, 4], [5], []]


def test_sums_beyond_64_bits():
    dataset = data.from_items([{"k": n % 2, "v": 2**62 * (n % 2) + 1} for n in range(8)])
    assert dataset.sum("v") == 2**64 + 8
    assert [row["sum(v)"] for row in dataset.groupby("k").sum("v").take_all()] == [4, 2**64 + 4]


def test_an_odd_value_from_a_function_names_its_column():
    dataset = data.range(4, override_num_blocks=1).map(lambda row: {"price": row["id"] or "free"})
    with pytest.raises((ValueError, obsray.exceptions.RayTaskError), match="'price'"):
        dataset.take_all()


def test_csv_keeps_rows_of_nulls_and_text_that_looks_like_numbers(tmp_path):
    rows = [{"rgb": "250,128,114", "zip": "12345", "n": 1.0}, dict.fromkeys(["rgb", "zip", "n"])]
    data.from_items(rows, override_num_blocks=1).write_csv(tmp_path)
    assert data.read_csv(tmp_path).take_all() == rows


def test_json_in_ascii(tmp_path):
    data.from_items([{"é": "😀"}]).write_json(tmp_path, force_ascii=True)
    (path,) = tmp_path.glob("*.json")
    assert json.loads(path.read_text("ascii")) == {"é": "😀"}


def test_json_has_null_for_nan_only_on_request(tmp_path):
    scores = data.from_items([{"score": 0.5}, {"score": float("nan")}])
    with pytest.raises(SchemaError, match=r"'score'.*nan_as_null=True"):
        scores.write_json(tmp_path)
    scores.write_json(tmp_path, nan_as_null=True)
    assert data.read_json(tmp_path).take_all() == [{"score": 0.5}, {"score": None}]

"""Rows and blocks that fail, retries, and which file an error names."""

import ctypes
import json
import os

import fsspec
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest

import obsray
from obsray import data
from obsray.data.exceptions import ExecutionError, ReadError, SchemaError, UserCodeException
from obsray.data.expressions import col, random
from tests.data.writing import ids, numbered_files
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def rows(tmp_path):
    """The ids from 0 to 299, ten in each file, in one block."""
    numbered_files(tmp_path / "in", 30)
    return data.read_parquet(tmp_path / "in", override_num_blocks=1)


def set_aside(folder):
    return sorted(pq.read_table(folder).to_pylist(), key=lambda bad: json.loads(bad["row"])["id"])


def picky(batch):
    if (batch["id"] % 100 == 77).any():
        raise ValueError("no 77s")
    return batch


def picky_row(row):
    if row["id"] % 100 == 77:
        raise ValueError("no 77s")
    return row


class Same:
    def __call__(self, batch):
        return batch


STEPS = {
    "batches": lambda rows: rows.map_batches(picky, batch_size=128),
    "rows": lambda rows: rows.map(picky_row, num_cpus=0.5),
    "filter": lambda rows: rows.map_batches(Same(), batch_size=64).filter(picky_row),
    "later": lambda rows: rows.filter(expr="id >= 0").repartition(2).map_batches(picky),
}


@pytest.mark.parametrize("step", STEPS)
def test_failing_rows_are_set_aside_with_their_file_and_the_rest_go_on(rows, tmp_path, step):
    rows.context.bad_rows_path = tmp_path / "bad"
    dataset = STEPS[step](rows)
    assert [row["id"] for row in dataset.take_all()] == [i for i in range(300) if i % 100 != 77]
    found = set_aside(tmp_path / "bad")
    assert [(bad["path"], bad["row"], bad["error"]) for bad in found] == [
        (f"{tmp_path}/in/{i // 10:03}.parquet", f'{{"id": {i}}}', "ValueError: no 77s")
        for i in (77, 177, 277)
    ]
    assert "(picky" in found[0]["operator"] and "3 bad rows set aside" in dataset.stats()
    assert "3 bad rows aside" in obsray.why(dataset).summary


INVERSE = 100 // (col("id") % 100 - 77)
EXPRESSIONS = {
    "column": lambda rows: rows.with_column("x", col("id") + 1).with_column("inverse", INVERSE),
    "columns": lambda rows: rows.with_columns({"inverse": INVERSE, "luck": random()}),
    "filter": lambda rows: rows.filter(expr=INVERSE < 1000),
}


@pytest.mark.parametrize("step", EXPRESSIONS)
def test_rows_on_which_an_expression_fails_are_set_aside(rows, tmp_path, step):
    rows.context.bad_rows_path = tmp_path / "bad"
    dataset, good = EXPRESSIONS[step](rows), [i for i in range(300) if i % 100 != 77]
    assert [row["id"] for row in dataset.take_all()] == good
    found = set_aside(tmp_path / "bad")
    assert [(bad["path"], json.loads(bad["row"])["id"]) for bad in found] == [
        (f"{tmp_path}/in/{i // 10:03}.parquet", i) for i in (77, 177, 277)
    ]
    assert all("divide by zero" in bad["error"] for bad in found)
    assert dataset.count() == 297 and [row["id"] for row in dataset.take(100)] == good[:100]


def test_an_expression_keeps_its_columns_with_no_row_left_and_a_wrong_one_fails(tmp_path):
    zeros = data.from_items([{"id": 0}, {"id": 0}])
    zeros.context.bad_rows_path = tmp_path
    nothing = zeros.with_column("inverse", 1 // col("id")).to_pandas()
    assert (list(nothing.columns), len(nothing)) == (["id", "inverse"], 0)
    with pytest.raises(SchemaError, match="typo"):
        zeros.map(lambda row: row).with_column("inverse", 1 // col("typo")).take_all()
    assert len(set_aside(tmp_path)) == 2


@pytest.mark.parametrize("step", STEPS)
def test_an_error_names_only_the_file_that_caused_it(rows, tmp_path, step):
    with pytest.raises(UserCodeException, match=f"on rows from {tmp_path}/in/0[012]7.parquet: ValueError"):
        STEPS[step](rows).take_all()


def test_rows_that_a_function_has_moved_are_not_blamed_on_a_neighbour(rows, tmp_path):
    moved = rows.map_batches(lambda batch: {"id": batch["id"][::-1]}, batch_size=20)
    with pytest.raises(UserCodeException, match=r"one or more of \S+006.parquet, \S+007.parquet: "):
        moved.map(picky_row).take_all()


@pytest.mark.parametrize("in_pool", [False, True])
def test_a_row_that_crashes_the_worker_is_set_aside(rows, tmp_path, in_pool):
    class Decoder:
        def __call__(self, batch):
            if 123 in batch["id"]:
                ctypes.string_at(0)
            return picky(batch)

    rows.context.bad_rows_path, rows.context.max_actor_restarts = tmp_path / "bad", 1
    rows.context.target_max_block_size = 400
    dataset = rows.map_batches(Decoder if in_pool else Decoder(), batch_size=30, concurrency=1)
    assert [row["id"] for row in dataset.take_all()] == [i for i in range(300) if i % 100 != 77 and i != 123]
    found = set_aside(tmp_path / "bad")
    assert [json.loads(bad["row"])["id"] for bad in found] == [77, 123, 177, 277]
    assert "SIGSEGV" in found[1]["error"] and found[1]["path"].endswith("012.parquet")


def test_a_limit_counts_the_rows_that_are_left(tmp_path):
    dataset = data.range(300).filter(expr="id >= 77").map(picky_row)
    dataset.context.bad_rows_path = tmp_path
    assert dataset.columns() == ["id"] and not os.listdir(tmp_path)
    assert dataset.take(2) == [{"id": 78}, {"id": 79}]


def test_a_failing_group_is_set_aside_whole(tmp_path):
    dataset = data.range(100).map(lambda row: {"id": row["id"], "k": row["id"] // 10})
    dataset.context.bad_rows_path = tmp_path
    sizes = dataset.groupby("k").map_groups(lambda group: {"n": [len(picky(group)["id"])]})
    assert [row["n"] for row in sizes.take_all()] == [10] * 9
    assert [json.loads(bad["row"])["id"] for bad in set_aside(tmp_path)] == list(range(70, 80))


@pytest.mark.parametrize("blocks", [1, 3])
def test_past_the_limit_the_dataset_fails(tmp_path, blocks):
    dataset = data.range(300, override_num_blocks=blocks).map_batches(picky)
    dataset.context.bad_rows_path, dataset.context.max_bad_rows = tmp_path / "bad", 2
    with pytest.raises(ExecutionError, match=r"more than 2 rows failed.*no 77s"):
        dataset.write_parquet(tmp_path / "out")
    assert len(set_aside(tmp_path / "bad")) == 3 and not os.listdir(tmp_path / "out")
    dataset.context.max_bad_rows = 3
    assert dataset.count() == 297


def test_a_resumed_write_sets_each_row_aside_once(tmp_path):
    numbered_files(tmp_path / "in", 20)
    dataset = data.read_parquet(tmp_path / "in").map_batches(picky, concurrency=1)
    dataset.context.bad_rows_path, dataset.context.max_bad_rows = tmp_path / "bad", 1
    with pytest.raises(ExecutionError, match="more than 1"):
        dataset.write_parquet(tmp_path / "out", resume=True)
    dataset.context.max_bad_rows = 2
    dataset.write_parquet(tmp_path / "out", resume=True)
    assert len(ids(tmp_path / "out")) == 198 and len(set_aside(tmp_path / "bad")) == 2


def test_max_errored_blocks_drops_that_many_and_says_so(tmp_path):
    dataset = data.range(300, override_num_blocks=6).map_batches(picky)
    dataset.context.max_errored_blocks = 2
    with pytest.raises(UserCodeException, match="no 77s"):
        dataset.count()
    for most in (3, -1):
        dataset.context.max_errored_blocks = most
        assert dataset.count() == 150 and "3 blocks dropped" in dataset.stats()
    wait_until(lambda: any("no 77s" in e.message for e in obsray.events.query(name="operator.errored_block")))
    (tmp_path / "a.json").write_text('{"id": 1}')
    (tmp_path / "b.json").write_text('{"id": ')
    files = data.read_json(tmp_path)
    with pytest.raises(ReadError):
        files.take_all()
    files.context.max_errored_blocks = 1
    assert files.take_all() == [{"id": 1}]
    numbered_files(tmp_path / "in", 4)
    for name in ("000", "002"):
        (tmp_path / "in" / f"{name}.parquet").write_bytes(b"cut short")
    files = data.read_parquet(tmp_path / "in")
    files.context.max_errored_blocks = 2
    assert len(files.take_all()) == 20 and "2 blocks dropped" in files.stats()
    assert files.count() == 20 and files.schema().names == ["id"]


def failing(folder, times, error=ConnectionError):
    def flaky(*arguments):
        if (calls := len(os.listdir(folder))) < times:
            (folder / str(calls)).touch()
            raise error("429: slow down")
        return arguments[-1]

    return flaky


@pytest.mark.parametrize(
    ("settings", "survives"),
    [
        ({"retried_map_errors": True, "max_map_retries": 2}, True),
        ({"retried_map_errors": ["429"], "max_map_retries": 2}, True),
        ({"retried_map_errors": ["500"], "max_map_retries": 2}, False),
        ({"retried_map_errors": True, "max_map_retries": 1}, False),
        ({"retried_map_errors": ["429"], "max_map_retries": 2, "bad_rows_path": "unused"}, True),
        ({"actor_task_retry_on_errors": [ConnectionError]}, True),
        ({"actor_task_retry_on_errors": [KeyError]}, False),
    ],
)
def test_retry_settings(tmp_path, settings, survives):
    flaky = failing(tmp_path, 2)
    fn = type("Flaky", (), {"__call__": flaky}) if "actor_task_retry_on_errors" in settings else flaky
    dataset = data.range(1).map_batches(fn, concurrency=1)
    for name, value in settings.items():
        setattr(dataset.context, name, value)
    if survives:
        assert dataset.take_all() == [{"id": 0}]
    else:
        with pytest.raises(UserCodeException, match="429"):
            dataset.take_all()


def test_a_listed_exception_that_cannot_be_pickled_is_retried(tmp_path):
    class Throttled(Exception):
        def __init__(self, message, *, wait):
            super().__init__(message)

    flaky = failing(tmp_path, 1, lambda message: Throttled(message, wait=1))
    assert data.range(1).map_batches(flaky, retry_exceptions=[Throttled]).count() == 1


def test_an_overwrite_keeps_its_own_bad_rows(tmp_path):
    dataset = data.range(100).map_batches(picky)
    dataset.context.bad_rows_path = tmp_path / "_bad"
    for _ in range(2):
        dataset.write_parquet(tmp_path, mode="overwrite")
    assert len(ids(tmp_path)) == 99 and len(set_aside(tmp_path / "_bad")) == 1


def test_a_constructor_is_retried_if_asked(tmp_path):
    flaky = failing(tmp_path, 1)

    class Model(Same):
        def __init__(self):
            flaky(None)

    dataset = data.range(3).map_batches(Model, concurrency=1)
    dataset.context.actor_init_retry_on_errors = True
    assert dataset.count() == 3


def test_an_object_stores_passing_error_is_retried(tmp_path):
    numbered_files(tmp_path / "in", 1)
    (tmp_path / "calls").mkdir()
    flaky = failing(tmp_path / "calls", 2, lambda _: OSError("AWS Error SLOW_DOWN during GetObject"))

    class Throttled(pafs.FSSpecHandler):
        def open_input_stream(self, path):
            return super().open_input_stream(flaky(path))

    filesystem = pafs.PyFileSystem(Throttled(fsspec.filesystem("file")))
    dataset = data.read_binary_files(tmp_path / "in", filesystem=filesystem)
    assert len(dataset.take_all()) == 1 and "2 tasks retried" in dataset.stats()


@pytest.mark.parametrize(("name", "value"), [("max_errored_blocks", 0.1), ("retried_map_errors", "429")])
def test_a_setting_of_the_wrong_kind_is_refused(name, value):
    with pytest.raises(TypeError, match=name):
        setattr(data.DataContext(), name, value)

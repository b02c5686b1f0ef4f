"""A write is a transaction, has one schema, and can be resumed."""

import contextlib
import datetime
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest

import obsray
from obsray import data
from obsray.data.checkpoint import CheckpointConfig
from obsray.data.exceptions import ExecutionError, ReadError, SchemaError, UserCodeException
from obsray.data.io import commits
from obsray.data.runs.transaction import Transaction
from tests.data.writing import Killed, Stopping, dying_at, ids, numbered_files
from tests.support.programs import run_script
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.mark.parametrize("renames", [True, False], ids=["disk", "object_store"])
@pytest.mark.parametrize("mode", ["overwrite", "overwrite_partitions", "append"])
def test_a_write_that_stops_at_any_step_reads_as_old_or_new(tmp_path, mode, renames):
    old, new = [0, 1, 2, 3], [10, 12]
    after = {"overwrite": new, "overwrite_partitions": [1, 3, *new], "append": old + new}[mode]
    seen = []
    for step in range(100):
        folder = tmp_path / str(step)
        for row in old:
            (folder / f"k={row % 2}").mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table({"id": [row]}), folder / f"k={row % 2}" / f"{row}.parquet")
        dataset = data.from_arrow(pa.table({"id": new, "k": [0, 0]}))
        options = {"mode": mode, "partition_cols": ["k"], "max_rows_per_file": 1}
        try:
            dataset.write_parquet(folder, filesystem=dying_at(step, renames), **options)
            break
        except Killed:
            pass
        # First a reader of one partition, and one that may not write. The last finishes the commit.
        part = ids(folder / "k=0", dying_at(0, renames, PermissionError))
        unfinished = ids(folder, dying_at(0, renames, PermissionError))
        seen.append(ids(folder, dying_at(1000, renames)))
        assert seen[-1] == unfinished and part == [row for row in unfinished if row % 2 == 0]
        if seen[-1] == after:
            assert sorted(pq.read_table(folder)["id"].to_pylist()) == after
    commit = seen.index(after)
    assert seen == [old] * commit + [after] * (len(seen) - commit) and commit
    assert ids(folder) == after and not list(folder.glob("_*"))


def test_overwriting_partitions_leaves_the_others(tmp_path):
    (tmp_path / "city=São Paulo").mkdir()
    pq.write_table(pa.table({"id": [0]}), tmp_path / "city=São Paulo" / "spark.parquet")
    data.from_items([{"id": 1, "city": "Oslo"}, {"id": 2, "city": None}]).write_parquet(
        tmp_path, partition_cols=["city"]
    )
    new = data.from_items([{"id": 3, "city": "São Paulo"}, {"id": 4, "city": None}])
    new.write_parquet(tmp_path, partition_cols=["city"], mode="overwrite_partitions")
    new.limit(0).write_parquet(tmp_path, partition_cols=["city"], mode="overwrite_partitions")
    assert ids(tmp_path) == [1, 3, 4]
    with pytest.raises(ValueError, match="needs partition_cols"):
        new.write_parquet(tmp_path, mode="overwrite_partitions")


@pytest.mark.parametrize(
    ("value", "same", "other"),
    [
        (True, "true", "false"),
        (1.0, "1", "1.5"),
        (7, "07", "70"),
        (datetime.datetime(2024, 1, 2, 5), "2024-01-02 05%3A00%3A00.000000", "2024-01-02T05:00:00.000000001"),
        ("1.1", "1.1", "1.10"),
    ],
)
def test_a_partition_is_replaced_however_its_value_was_spelled(tmp_path, value, same, other):
    for number, text in enumerate([same, other]):
        (tmp_path / f"k={text}").mkdir()
        pq.write_table(pa.table({"id": [number]}), tmp_path / f"k={text}" / "old.parquet")
    new = data.from_items([{"id": 2, "k": value}])
    new.write_parquet(tmp_path, partition_cols=["k"], mode="overwrite_partitions")
    assert ids(tmp_path) == [1, 2]


@pytest.mark.parametrize("before", [None, ["a"], ["b", "a"]])
def test_partitions_of_another_layout_are_refused(tmp_path, before):
    rows = data.from_items([{"id": 1, "a": 1, "b": 1}])
    rows.write_parquet(tmp_path, partition_cols=before)
    with pytest.raises(ValueError, match=r"not partitioned by \['a', 'b'\]"):
        rows.write_parquet(tmp_path, partition_cols=["a", "b"], mode="overwrite_partitions")
    assert ids(tmp_path) == [1]


def test_records_of_the_first_format_are_read_and_later_ones_refused(tmp_path):
    write = "0123456789abcdef0123"
    (tmp_path / f"_writing_{write}").mkdir()
    pq.write_table(pa.table({"id": [1]}), tmp_path / "old.parquet")
    pq.write_table(pa.table({"id": [2]}), tmp_path / f"_writing_{write}" / "x")
    commit = {"files": {f"{write}_0.parquet": f"_writing_{write}/x"}, "remove": ["old.parquet"]}
    (tmp_path / f"_commit_{write}").write_text(json.dumps({"version": 2, **commit}))
    with pytest.raises(ReadError, match="newer obsray"):
        ids(tmp_path)
    (tmp_path / f"_commit_{write}").write_text(json.dumps({"version": 1, **commit})[:-5])
    assert ids(tmp_path) == [1]
    (tmp_path / f"_commit_{write}").write_text(json.dumps({"version": 1, **commit}))
    assert ids(tmp_path) == [2] and os.listdir(tmp_path) == [f"{write}_0.parquet"]


@pytest.mark.parametrize("name", ["../precious", "/precious"])
def test_a_commit_record_cannot_reach_outside_its_folder(tmp_path, name):
    (tmp_path / "in").mkdir()
    (tmp_path / "precious").touch()
    record = {"version": 1, "files": {"stolen": name}, "remove": [name]}
    (tmp_path / "in" / f"_commit_{'0' * 20}").write_text(json.dumps(record))
    with pytest.raises(ReadError, match="outside"):
        commits.Folder(pafs.LocalFileSystem(), str(tmp_path / "in")).contents()
    assert (tmp_path / "precious").exists()


def uneven(row):
    return [{"id": 0, "note": None, "x": 1}, {"id": 1, "note": "a,\nb", "x": 0.5}, {"id": 2, "more": ""}][
        row["id"]
    ]


def test_all_files_of_a_write_have_one_schema(tmp_path):
    dataset = data.range(3, override_num_blocks=3).map(uneven)
    dataset.write_parquet(tmp_path / "p")
    tables = [pq.read_table(path) for path in sorted((tmp_path / "p").iterdir())]
    assert pa.concat_tables(tables).to_pydict() == {
        "id": [0, 1, 2], "note": [None, "a,\nb", None], "x": [1.0, 0.5, None], "more": [None, None, ""],
    }  # fmt: skip
    dataset.write_csv(tmp_path / "c")
    texts = [path.read_text() for path in sorted((tmp_path / "c").iterdir())]
    assert texts == [f'"id","note","x","more"\n{row}\n' for row in ("0,,1.0,", '1,"a,\nb",0.5,', '2,,,""')]
    dataset.limit(2).write_numpy(tmp_path / "n", column="x")
    assert {np.load(path).dtype.name for path in (tmp_path / "n").iterdir()} == {"float64"}


def test_files_that_are_written_again_keep_every_value(tmp_path):
    flat = {
        "text": ["", None, 'a "b"\r\n'],
        "big": [None, None, 2**63 - 1],
        "float": [None, None, 0.1 + 0.2],
        "flag": [None, None, True],
        "moment": pa.array([None, None, 10**18 + 1], pa.timestamp("ns", "Europe/Oslo")),
        "second": pa.array([None, None, 5], pa.timestamp("s")),
        "day": pa.array([None, None, 5], pa.date32()),
        "time": pa.array([None, None, 5], pa.time32("s")),
        "span": pa.array([None, None, 5], pa.duration("ms")),
        "money": pa.array([None, None, 5], pa.decimal128(6, 2)),
        "kind": pa.array([None, None, "x"]).dictionary_encode(),
        "code": pa.array([None, None, 7]).dictionary_encode(),
    }
    nested = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2))),
        "list": [[1], None, []],
    }
    for format, table in (("csv", pa.table(flat)), ("parquet", pa.table(flat | nested))):
        more = table.append_column("more", pa.nulls(3, pa.int8()))
        getattr(data.from_arrow([table, more]), f"write_{format}")(tmp_path / format)
        again, direct = sorted((tmp_path / format).iterdir())
        read = pq.read_table if format == "parquet" else type(again).read_bytes
        assert read(again) == read(direct)


def test_a_write_without_one_schema_fails_and_leaves_nothing(tmp_path):
    with pytest.raises(SchemaError, match="'x'"):
        data.range(2, override_num_blocks=2).map(lambda row: {"x": [1, "one"][row["id"]]}).write_json(
            tmp_path
        )
    assert not os.listdir(tmp_path)
    wait_until(lambda: any("'x'" in event.message for event in obsray.events.query(name="dataset.failed")))


def test_a_writes_events_and_statistics_count_rows(tmp_path):
    dataset = data.range(1000)
    dataset.write_parquet(tmp_path, max_rows_per_file=300)
    assert "1,000 rows and 7.8 KiB out" in dataset.stats().split("WriteParquet: ")[-1]
    ended = wait_until(
        lambda: [e for e in obsray.events.query(name="dataset.finished") if e.entity_id == dataset.id]
    )
    assert ended[0].attributes["rows"] == 1000 and "1,000 rows" in obsray.why(dataset).summary
    assert f"8 files in {tmp_path}" in obsray.why(dataset).summary


JOB = """
    import glob, os, signal, sys, time
    import obsray, obsray.data
    from tests.support.waiting import wait_until

    address, folder = sys.argv[1:]
    obsray.init(address)
    with open(f"{folder}/driver", "w") as file:
        file.write(str(os.getpid()))
    STOP_WORDS = {"a", "an", "the", "of"}

    def embed(batch):
        number = batch["id"][0] // 10
        with open(f"{folder}/log", "a") as log:
            print(number, file=log)
        earlier = open(f"{folder}/log").read().split().index(str(number))
        if earlier >= 28 and not os.path.exists(f"{folder}/killed"):
            # A record is written beside the next tasks, and the disk decides how long that takes.
            wait_until(lambda: len(glob.glob(f"{folder}/out/_writing_*/units_*")) == 28)
            os.kill(int(open(f"{folder}/driver").read()), signal.SIGKILL)
            time.sleep(60)
        return {"id": batch["id"], "n": batch["id"] + len(STOP_WORDS)}

    obsray.data.read_parquet(f"{folder}/in").map_batches(embed, concurrency=2).write_parquet(
        f"{folder}/out", resume=True
    )
"""


def test_a_job_killed_at_70_percent_redoes_only_what_was_in_flight(tmp_path, runtime):
    numbered_files(tmp_path / "in", 40)
    address = obsray.get_runtime_context().gcs_address
    assert run_script(JOB, tmp_path, address, tmp_path, check=False).returncode == -signal.SIGKILL
    wait_until(lambda: obsray.available_resources().get("CPU") == 4, what="the job's tasks to end")
    (tmp_path / "killed").touch()
    first = (tmp_path / "log").read_text().split()
    (tmp_path / "log").unlink()
    run_script(JOB, tmp_path, address, tmp_path)
    second = (tmp_path / "log").read_text().split()
    assert 28 < len(first) <= 30 and sorted(map(int, first[:28] + second)) == list(range(40))
    files = sorted((tmp_path / "out").glob("*.parquet"))
    assert [row for path in files for row in pq.read_table(path)["id"].to_pylist()] == list(range(400))
    (tmp_path / "log").unlink()
    assert "An earlier run finished" in run_script(JOB, tmp_path, address, tmp_path).stderr
    assert not (tmp_path / "log").exists() and sorted((tmp_path / "out").glob("*.parquet")) == files


class Same:
    def __call__(self, batch):
        return batch


PLANS = {
    "pool": lambda read, step: read().map_batches(Same, concurrency=1, batch_size=4).map_batches(step, concurrency=1),
    "union": lambda read, step: (
        read().filter(expr="id < 30").union(read().filter(expr="id >= 30")).map_batches(step, concurrency=1)
    ),
    "sort": lambda read, step: read().sort("id", boundaries=list(range(10, 100, 10))).map_batches(step, concurrency=1),
    "limit": lambda read, step: read().limit(100).map_batches(step, concurrency=1),
    "memory": lambda read, step: data.from_items([{"id": i} for i in range(100)]).map_batches(step, concurrency=1),
}  # fmt: skip


@pytest.mark.parametrize(
    ("plan", "options"), [*((plan, {}) for plan in PLANS), ("limit", {"min_rows_per_file": 25})]
)
def test_every_kind_of_plan_resumes(tmp_path, plan, options):
    numbered_files(tmp_path / "in", 10)
    step = Stopping(tmp_path, at=90, not_before="out/**/units_*")
    dataset = PLANS[plan](lambda: data.read_parquet(tmp_path / "in"), step)
    with pytest.raises(UserCodeException):
        dataset.write_parquet(tmp_path / "out", resume=True, **options)
    assert not list(tmp_path.glob("out/*.parquet"))
    step.carry_on()
    # As on a smaller cluster, where a fresh run would be cut up differently.
    dataset.context.execution_options.resource_limits.cpu = 2
    dataset.write_parquet(tmp_path / "out", resume=True, **options)
    assert [row["id"] for row in data.read_parquet(tmp_path / "out").take_all()] == list(range(100))
    assert 10 <= len(step.computed()) <= 70
    assert "already written by an earlier run" in dataset.stats()
    assert "that an earlier run had written" in obsray.why(dataset).summary
    sizes = [pq.read_metadata(path).num_rows for path in sorted(tmp_path.glob("out/*.parquet"))]
    assert min(sizes[:-1]) >= options.get("min_rows_per_file", 1)


def test_units_behind_an_exchange_that_came_out_differently_are_written_again(tmp_path):
    def keyed(batch):
        return {"id": batch["id"], "key": np.random.default_rng().random(len(batch["id"]))}

    step = Stopping(tmp_path, at=0.7, column="key")
    dataset = (
        data.range(200)
        .map_batches(keyed)
        .sort("key", boundaries=[0.2, 0.4, 0.6])
        .map_batches(step, concurrency=1)
    )
    with pytest.raises(UserCodeException):
        dataset.write_parquet(tmp_path / "out", resume=True)
    step.carry_on()
    dataset.write_parquet(tmp_path / "out", resume=True)
    assert ids(tmp_path / "out") == list(range(200))


def test_resuming_refuses_other_inputs_or_another_plan(tmp_path):
    numbered_files(tmp_path / "in", 5)
    step = Stopping(tmp_path, at=30)

    def run(factor=2, extra=lambda dataset: dataset, **options):
        dataset = data.read_parquet(tmp_path / "in").map_batches(step, concurrency=1)
        extra(dataset.map(lambda row: {"id": row["id"] * factor})).write_parquet(
            tmp_path / "out", resume=True, **options
        )

    with pytest.raises(UserCodeException):
        run()
    step.carry_on()
    with pytest.raises(ExecutionError, match=r"the plan changed in Map\(<lambda>\).*delete the file"):
        run(factor=3)
    with pytest.raises(ExecutionError, match=r"the plan changed: .* is now .*Filter"):
        run(extra=lambda dataset: dataset.filter(expr="id > 0"))
    with pytest.raises(ExecutionError, match="the write's options"):
        run(compression="zstd")
    extra = tmp_path / "in" / "extra.parquet"
    pq.write_table(pa.table({"id": [99]}), extra)
    with pytest.raises(ExecutionError, match=r"extra\.parquet is new"):
        run()
    extra.unlink()
    first = tmp_path / "in" / "000.parquet"
    before = first.stat().st_mtime_ns
    os.utime(first, ns=(before, before + 10**9))
    with pytest.raises(ExecutionError, match=r"000\.parquet is different"):
        run()
    os.utime(first, ns=(before, before))
    run()
    assert ids(tmp_path / "out") == list(range(0, 100, 2))
    pq.write_table(pa.table({"id": [99]}), extra)
    with pytest.raises(ExecutionError, match="could write rows twice"):
        run()
    run(mode="overwrite")
    assert ids(tmp_path / "out") == [*range(0, 100, 2), 198]


def test_checkpoint_config_resumes_and_keeps_its_records_where_it_says(tmp_path):
    numbered_files(tmp_path / "in", 10)
    step = Stopping(tmp_path, at=80)
    dataset = data.read_parquet(tmp_path / "in").map_batches(step, concurrency=1)
    dataset.context.checkpoint_config = CheckpointConfig("id", str(tmp_path / "records"))
    with pytest.raises(UserCodeException):
        dataset.write_csv(tmp_path / "out")
    assert list(tmp_path.glob("records/*/units_*"))
    step.carry_on()
    dataset.write_csv(tmp_path / "out")
    assert duckdb.sql(f"select count(*), count(distinct id) from '{tmp_path}/out/*.csv'").fetchall() == [
        (100, 100)
    ]
    assert len(step.computed()) <= 40 and not os.listdir(tmp_path / "records")


@pytest.mark.parametrize(
    "options", [{"mode": "overwrite"}, {"mode": "overwrite_partitions", "partition_cols": ["part"]}]
)
def test_of_overwrites_that_commit_together_only_one_stays(tmp_path, monkeypatch, options):
    together, commit, replaced = threading.Barrier(3), Transaction.commit, Transaction._replaced
    listed = threading.Barrier(3)

    def commit_together(*args):
        together.wait(60)
        commit(*args)

    def list_together(*args):
        found = replaced(*args)
        with contextlib.suppress(threading.BrokenBarrierError):
            listed.wait(0.3)
        return found

    def write(number):
        data.from_items([{"writer": number, "part": 1}] * 5).write_parquet(tmp_path, **options)

    write(9)
    monkeypatch.setattr(Transaction, "commit", commit_together)
    monkeypatch.setattr(Transaction, "_replaced", list_together)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(3)))
    assert [row["writer"] for row in data.read_parquet(tmp_path).take_all()] in ([0] * 5, [1] * 5, [2] * 5)
    assert not list(tmp_path.glob("_*"))


def test_an_overwrite_takes_the_turn_of_one_that_went_silent_on_another_machine(tmp_path, monkeypatch):
    monkeypatch.setattr("obsray.data.runs.transaction._TURN_SECONDS", 0.2)
    (silent := tmp_path / f"_writing_{0:020}").mkdir()
    (silent / "owner").write_text('{"machine": "another", "pid": 1, "started": 0, "resumable": false}')
    (silent / "turn").touch()
    data.range(3).write_parquet(tmp_path, mode="overwrite")
    assert data.read_parquet(tmp_path).count() == 3
    assert [path.name for path in silent.iterdir()] == ["owner"]


def test_new_files_are_on_the_disk_before_a_commit_deletes_the_old(tmp_path, monkeypatch):
    data.range(3).write_parquet(tmp_path)
    old, while_old_stood = list(tmp_path.iterdir()), set()

    def fsync(descriptor):
        if all(path.exists() for path in old):
            while_old_stood.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    data.range(100, override_num_blocks=4).write_parquet(tmp_path, mode="overwrite")
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.iterdir())} <= while_old_stood


def test_a_read_whose_files_were_overwritten_says_so(tmp_path):
    data.range(3).write_parquet(tmp_path)
    listed = data.read_parquet(tmp_path)
    data.range(5).write_parquet(tmp_path, mode="overwrite")
    with pytest.raises(ReadError, match="If a write has replaced it"):
        listed.take_all()

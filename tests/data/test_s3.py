"""Reads and writes on a real S3 server."""

import signal

import pytest

import obsray
from obsray import data
from obsray.data.exceptions import UserCodeException
from tests.data.test_execution import first_time
from tests.support.programs import require_module, run_script
from tests.support.s3 import bucket, s3_server  # noqa: F401

pytestmark = pytest.mark.usefixtures("s3_server", "runtime")

FOLDER = "my runs/été #1"


def ids(url):
    return sorted(row["id"] for row in data.read_parquet(url).take_all())


def test_modes_partitions_and_odd_keys(s3_server, bucket):  # noqa: F811
    url = f"s3://{bucket}/{FOLDER}"
    rows = [{"id": 0, "city": "São Paulo", "note": None}, {"id": 1, "city": "a/b c", "note": "x"}]
    data.from_items(rows).map(lambda row: row).write_parquet(url, partition_cols=["city"], mode="error")
    assert sorted(data.read_parquet(url).take_all(), key=lambda row: row["id"]) == rows
    newer = data.from_items([{"id": 2, "city": "São Paulo"}])
    newer.write_parquet(url, partition_cols=["city"], mode="overwrite_partitions")
    newer.write_parquet(url, mode="ignore")
    assert ids(url) == [1, 2]
    before = s3_server.keys(bucket)
    with pytest.raises(UserCodeException):
        data.range(8).map(lambda row: {"id": 1 // (7 - row["id"])}).write_parquet(url, mode="overwrite")
    assert s3_server.keys(bucket) == before
    data.range(2, override_num_blocks=2).map(lambda row: {"ab"[row["id"]]: 1}).write_csv(
        url, mode="overwrite"
    )
    assert data.read_csv(url).take_all() == [{"a": 1, "b": None}, {"a": None, "b": 1}]
    assert [key.startswith(FOLDER) and key.endswith(".csv") for key in s3_server.keys(bucket)] == [True] * 2


def test_a_delta_table(bucket):  # noqa: F811
    require_module("deltalake")
    url, options = f"s3://{bucket}/table", {"allow_http": "true"}
    rows = [{"id": 0, "city": "São Paulo"}, {"id": 1, "city": "a/b c"}]
    for _ in range(2):
        data.from_items(rows, override_num_blocks=1).write_delta(
            url, partition_by=["city"], mode="overwrite", storage_options=options
        )
    assert data.read_delta(url, storage_options=options).sort("id").take_all() == rows


def test_a_retried_task_leaves_no_file_and_bad_rows_are_kept(s3_server, bucket, tmp_path):  # noqa: F811
    def die_once(batch):
        for row in batch["id"]:
            if row == 3 and first_time(tmp_path / "died"):
                signal.raise_signal(signal.SIGKILL)
            yield {"id": [row]}

    data.range(4, override_num_blocks=1).map_batches(die_once).write_parquet(
        f"s3://{bucket}/out", max_rows_per_file=1
    )
    assert ids(f"s3://{bucket}/out") == [0, 1, 2, 3]
    assert sum(key.endswith(".parquet") for key in s3_server.keys(bucket)) == 4
    dataset = data.range(3).map(lambda row: {"x": 1 / row["id"]})
    dataset.context.bad_rows_path = f"s3://{bucket}/{FOLDER}"
    assert dataset.count() == 2
    assert [bad["row"] for bad in data.read_parquet(f"s3://{bucket}/{FOLDER}").take_all()] == ['{"id": 0}']


JOB = """
    import os, signal, sys, time
    import obsray, obsray.data

    address, url, folder = sys.argv[1:]
    obsray.init(address)
    with open(f"{folder}/driver", "w") as file:
        file.write(str(os.getpid()))

    def shift(batch):
        if os.path.exists(f"{folder}/killed"):
            open(f"{folder}/again {batch['id'][0]}", "w").close()
        elif batch["id"][0] == 16:
            os.kill(int(open(f"{folder}/driver").read()), signal.SIGKILL)
            time.sleep(60)
        return {"id": batch["id"] + 100}

    dataset = obsray.data.range(20, concurrency=1).map_batches(shift, concurrency=1)
    dataset.write_parquet(url, mode="overwrite", resume=True)
"""


def test_a_killed_overwrite_reads_as_old_and_is_resumed(s3_server, bucket, tmp_path):  # noqa: F811
    url, address = f"s3://{bucket}/{FOLDER}", obsray.get_runtime_context().gcs_address
    data.range(3).write_parquet(url)
    assert run_script(JOB, tmp_path, address, url, tmp_path, check=False).returncode == -signal.SIGKILL
    assert ids(url) == [0, 1, 2]
    (tmp_path / "killed").touch()
    run_script(JOB, tmp_path, address, url, tmp_path)
    assert ids(url) == list(range(100, 120)) and len(list(tmp_path.glob("again *"))) <= 6
    assert sum(key.endswith(".parquet") for key in s3_server.keys(bucket)) == 20

"""Back-pressure, actor pools, failures of workers, and shared iterators."""

import itertools
import os
import sys
import time

import numpy as np
import pytest

import obsray
from obsray import data
from obsray.data.exceptions import ExecutionError, ReadError, UserCodeException
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture(autouse=True)
def _every_cpu_comes_back():
    yield
    wait_until(lambda: obsray.available_resources().get("CPU") == 4, what="the CPUs to be free")


class Same:
    def __call__(self, batch):
        return batch


def first_time(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def test_a_consumer_that_takes_nothing_holds_the_reads_back(tmp_path):
    def inflate(batch):
        for _ in range(1000):
            (tmp_path / os.urandom(8).hex()).touch()
            yield {"pad": np.zeros(1 << 17)}

    dataset = data.range(100, override_num_blocks=100).map_batches(inflate)
    dataset.context.execution_options.resource_limits.object_store_memory = 32 << 20
    with dataset._execute(iterated=True) as execution:
        next(execution.pieces())
        wait_until(lambda: execution.poll() or execution.stats.operators[0].held_back_seconds > 1)
        assert len(list(tmp_path.iterdir())) < 64


def test_blocks_are_cut_to_the_target_size():
    dataset = data.range(1, override_num_blocks=1).map_batches(lambda _: {"x": np.zeros(1_000_000)})
    dataset.context.target_max_block_size = 1 << 20
    sizes = [batch["x"].nbytes for batch in dataset.iter_batches(batch_size=None)]
    assert sum(sizes) == 8_000_000 and max(sizes) <= 1.25 * (1 << 20)


def test_order_is_kept_only_where_it_is_asked_for(tmp_path):
    def first_is_last(batch):
        if batch["id"][0] == 0:
            wait_until((tmp_path / "seen").exists)
        return batch

    order = []
    for row in data.range(2, override_num_blocks=2).map_batches(first_is_last).iter_rows():
        (tmp_path / "seen").touch()
        order.append(row["id"])
    assert order == [1, 0]


def test_concurrency_caps_the_tasks_that_run_at_once():
    def span(batch):
        started = time.time()
        time.sleep(0.02)
        return {"started": [started], "ended": [time.time()]}

    rows = data.range(6).map_batches(span, concurrency=1).take_all()
    assert all(one["ended"] <= other["started"] for one, other in itertools.pairwise(rows))


@pytest.mark.parametrize("size", [4, 6])
def test_a_pool_as_large_as_the_cluster_leaves_room_for_the_tasks_around_it(size):
    dataset = data.range(1000).map_batches(Same(), num_cpus=0.5).map_batches(Same, concurrency=size)
    assert dataset.map_batches(Same()).sort("id").sum("id") == sum(range(1000))


def test_two_pools_each_as_large_as_the_cluster():
    dataset = data.range_tensor(64, shape=(1 << 15,), override_num_blocks=64)
    dataset.context.execution_options.resource_limits.object_store_memory = 8 << 20
    assert (
        dataset.map_batches(Same, concurrency=1, num_cpus=4)
        .map_batches(Same, concurrency=1, num_cpus=4)
        .count()
        == 64
    )


def test_a_pool_grows_while_blocks_wait(tmp_path):
    class Meet:
        def __call__(self, batch):
            (tmp_path / str(os.getpid())).touch()
            wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
            time.sleep(0.01)
            return batch

    pool = data.ActorPoolStrategy(min_size=1, max_size=2)
    assert data.range(8).map_batches(Meet, compute=pool).count() == 8


def test_a_dataset_runs_while_actors_hold_every_cpu():
    holder = obsray.remote(num_cpus=4)(Same).remote()
    wait_until(lambda: not obsray.available_resources().get("CPU"))
    dataset = data.range(100).map_batches(Same())
    assert dataset.sum("id") == 4950
    assert dataset.id in [event.entity_id for event in obsray.events.query(name="dataset.borrowing")]
    obsray.kill(holder)


@pytest.mark.parametrize(
    "leave", [lambda: os._exit(1), lambda: sys.exit(0), lambda: obsray.actor.exit_actor()]
)
def test_a_pool_whose_only_actor_keeps_exiting_fails_with_the_reason(leave):
    class Quitter:
        def __call__(self, batch):
            leave()

    dataset = data.range(10).map_batches(Quitter, concurrency=1)
    with pytest.raises(obsray.exceptions.RayActorError) as raised:
        dataset.take_all()
    assert "MapBatches(Quitter)" in raised.value.__notes__[0]
    assert obsray.why(dataset).reason == "ACTOR_DIED"


def test_a_pool_whose_only_actor_dies_once_completes(tmp_path):
    class Flaky:
        def __call__(self, batch):
            if 5 in batch["id"] and first_time(tmp_path / "died"):
                os._exit(1)
            return batch

    assert [row["id"] for row in data.range(10).map_batches(Flaky, concurrency=1).take_all()] == list(
        range(10)
    )
    assert (tmp_path / "died").exists()


def test_a_pool_that_cannot_start_says_why():
    class Broken:
        def __init__(self):
            raise OSError("no model here")

    with pytest.raises(
        obsray.exceptions.RayError, match=r"MapBatches\(Broken\) failed in its constructor.*no model"
    ):
        data.range(10).map_batches(Broken, concurrency=1).take_all()
    dataset = data.range(10).map_batches(Same, concurrency=1, num_gpus=1)
    dataset.context.wait_for_min_actors_s = 0.2
    with pytest.raises(ExecutionError, match="GPU: 1, which the cluster lacks"):
        dataset.take_all()


def test_a_worker_that_dies_midway_changes_no_row(tmp_path):
    def stream(batch):
        for part in range(6):
            if part == 4 and first_time(tmp_path / "died"):
                os._exit(1)
            yield {"id": np.arange(10_000) + 10_000 * part}

    dataset = data.range(1).map_batches(stream)
    dataset.context.target_max_block_size = 80_000
    assert dataset.to_pandas()["id"].tolist() == list(range(60_000))


def test_a_retried_write_leaves_no_duplicate_and_no_half_file(tmp_path):
    def shuffle_and_die(batch):
        for row in batch["id"]:
            if row == 7 and first_time(tmp_path / "died"):
                os._exit(1)
            yield {"id": [row], "k": [os.urandom(2).hex()]}

    data.range(16, override_num_blocks=2).map_batches(shuffle_and_die).write_parquet(
        tmp_path / "out", partition_cols=["k"]
    )
    assert sorted(row["id"] for row in data.read_parquet(tmp_path / "out").take_all()) == list(range(16))
    assert [path.suffix for path in (tmp_path / "out").rglob("*") if path.is_file()] == [".parquet"] * 16


def test_a_failed_write_leaves_the_folder_as_it_was(tmp_path):
    data.range(3).write_json(tmp_path)
    before = sorted(tmp_path.iterdir())
    with pytest.raises(UserCodeException):
        data.range(100).map(lambda row: {"x": 1 / (99 - row["id"])}).write_json(tmp_path, mode="overwrite")
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("options", [{}, {"num_cpus": 0.5}])
def test_a_functions_error_names_its_operator_and_the_file(tmp_path, options):
    def invert(row):
        return {"x": 1 / row["x"]}

    for number in range(8):
        (tmp_path / f"{number}.csv").write_text(f"x\n{number - 5}\n")
    with pytest.raises(UserCodeException) as raised:
        data.read_csv(tmp_path).map(lambda row: row).map(invert, **options).take_all()
    assert f"Map(invert) failed on rows from {tmp_path}/5.csv: ZeroDivisionError" in str(raised.value)
    assert 'return {"x": 1 / row["x"]}' in str(raised.value)


def test_listed_exceptions_are_retried(tmp_path):
    def flaky(batch):
        if first_time(tmp_path / "failed"):
            raise ConnectionError
        return batch

    assert data.range(5).map_batches(flaky, retry_exceptions=[ConnectionError]).count() == 5


def test_a_type_that_differs_in_one_file_of_many_is_found_behind_a_map(tmp_path):
    for number in range(40):
        (tmp_path / f"{number:02}.csv").write_text("a,b\n1,x\n" if number == 31 else "a,b\n1,2\n")
    with pytest.raises(ReadError, match=r"31\.csv.*column_types"):
        data.read_csv(tmp_path, override_num_blocks=40).map(lambda row: {"n": 1}).count()


@obsray.remote(num_cpus=1)
class Consumer:
    def epochs(self, shard, count, stop_after=None):
        epochs = []
        for _ in range(count):
            epochs.append([])
            for batch in shard.iter_batches(batch_size=10):
                epochs[-1] += batch["id"].tolist()
                if len(epochs[-1]) == stop_after:
                    break
        return epochs


def test_consumers_that_hold_every_cpu_get_equal_shares_each_epoch():
    consumers = [Consumer.remote() for _ in range(4)]
    shards = data.range(1003).random_shuffle().streaming_split(4, equal=True)
    found = obsray.get(
        [consumer.epochs.remote(shard, 2) for consumer, shard in zip(consumers, shards, strict=True)]
    )
    for epoch in zip(*found, strict=True):
        assert [len(share) for share in epoch] == [250] * 4
        assert len({row for share in epoch for row in share}) == 1000
    assert found[0][0] != found[0][1] and "RandomShuffle" in shards[0].stats()
    shards[0].close()


def test_a_consumer_that_stops_early_holds_nobody_up():
    quick, thorough = Consumer.remote(), Consumer.remote()
    shards = data.range(200).streaming_split(2)
    short, whole = obsray.get([quick.epochs.remote(shards[0], 3, 10), thorough.epochs.remote(shards[1], 3)])
    assert [len(epoch) for epoch in short + whole] == [10] * 3 + [100] * 3
    assert shards[0].materialize().count() == 100 and shards[0].schema().names == ["id"]


def test_every_consumer_hears_of_a_failure():
    for shard in data.range(10).map(lambda row: 1 / 0).streaming_split(2):
        with pytest.raises(obsray.exceptions.RayTaskError, match="ZeroDivisionError"):
            list(shard.iter_rows())

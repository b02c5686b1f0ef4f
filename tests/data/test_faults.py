"""Workers and nodes die. Each row comes once, or the dataset fails and says why."""

import os

import numpy as np
import pytest

import obsray
from obsray import data
from obsray.data.exceptions import ExecutionError
from tests.data.faults import Harness
from tests.data.test_execution import first_time
from tests.support.waiting import wait_until

ROWS = 20_000


def test_random_plans_under_random_faults(cluster, tmp_path):
    """`python -m tests.data.faults` runs more."""
    harness = Harness(cluster, tmp_path)
    outcomes = [harness.run(seed) for seed in (1, 4, 5, 52)]
    assert {outcome.split(":")[0] for outcome in outcomes} == {
        "worker",
        "node",
        "node at the consumer",
        "driver",
    }
    assert not any("never struck" in outcome for outcome in outcomes)


@pytest.fixture
def doomed(cluster):
    """The only node with CPUs. The function kills it, and adds a smaller one."""
    cluster.add_node(num_cpus=0)
    node = cluster.add_node(num_cpus=2)
    obsray.init(cluster.address)

    def replace_it():
        cluster.remove_node(node, allow_graceful=False)
        cluster.add_node(num_cpus=1)

    return replace_it


class Widen:
    def __call__(self, batch):
        return {"id": batch["id"], "pad": np.zeros((len(batch["id"]), 10))}


def ids_of(dataset):
    return np.concatenate([batch["id"] for batch in dataset.iter_batches(batch_size=None)]).tolist()


def test_materialized_blocks_are_rebuilt_on_a_smaller_cluster_only_if_they_come_out_the_same(doomed):
    def noisy(batch):
        return {**Widen()(batch), "noise": np.random.default_rng().random(len(batch["id"]))}

    shuffled = data.range(ROWS).map_batches(Widen, concurrency=2).random_shuffle().materialize()
    order = obsray.get(obsray.remote(ids_of).remote(shuffled))
    sampled = data.range(ROWS).map_batches(noisy).materialize()
    doomed()
    assert ids_of(shuffled.limit(ROWS)) == order and sorted(order) == list(range(ROWS))
    with pytest.raises(ExecutionError, match=r"MapBatches\(noisy\) ran again because a block .* was lost"):
        sampled.take_all()
    assert "gave other rows" in obsray.why(obsray.why(sampled).chain[1].entity_id).summary
    events = wait_until(lambda: list(obsray.events.query(name="operator.rebuilding")))
    assert sum("Widen" in event.label for event in events) <= 4, "each read ran again only once"
    assert any(event.label.startswith("Rebuild(") and "Widen" in event.label for event in events)


def test_a_function_that_permutes_rows_is_retried_only_while_none_were_passed_on(tmp_path):
    obsray.init(num_cpus=1)

    def permute(batch, marker, after):
        for step, part in enumerate(np.array_split(np.random.default_rng().permutation(batch["id"]), 4)):
            if step == after and first_time(marker):
                wait_until(lambda: not after or (tmp_path / "seen").exists())
                os._exit(1)
            yield Widen()({"id": part})

    source = data.range(ROWS, override_num_blocks=1)
    source.context.target_max_block_size = 500_000
    early = source.map_batches(permute, fn_args=(tmp_path / "early", 0))
    assert sorted(ids_of(early)) == list(range(ROWS))
    assert "1 task retried" in early.stats() and "retried 1 task" in obsray.why(early).summary
    with pytest.raises(ExecutionError, match="gave other rows than the first time"):
        for _ in source.map_batches(permute, fn_args=(tmp_path / "late", 3)).iter_batches():
            (tmp_path / "seen").touch()

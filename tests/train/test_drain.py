"""A drain moves the workers, and spends no failure."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import obsray
from obsray import train
from tests.support.clusters import drain, here, life_of
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until
from tests.train.test_runs import next_step, save


@pytest.mark.parametrize("in_time", [True, False])
def test_a_drain_moves_the_group(cluster, tmp_path, in_time):
    cluster.add_node(num_cpus=0)
    old = cluster.add_node(num_cpus=2)
    obsray.init(address=cluster.address)
    gate = Gate(tmp_path)

    def loop():
        for step in range(next_step(), 4):
            if step == 1:
                gate.wait()
            save(step)
        return here()

    trainer = train.DataParallelTrainer(
        loop, scaling_config=train.ScalingConfig(2), run_config=train.RunConfig("run", tmp_path)
    )
    with ThreadPoolExecutor() as pool:
        fitted = pool.submit(trainer.fit)
        try:
            gate.reached(2)
            new = cluster.add_node(num_cpus=2)
            drain(old, None if in_time else 0.1)
            wait_until(lambda: life_of(old)[-1].name == ("node.draining" if in_time else "node.dead"))
        finally:
            gate.open()
        result = fitted.result()

    assert result.return_value == new.node_id
    assert list(result.metrics_dataframe["step"]) == [0, 1, 2, 3]
    assert (len(events("train_run.moved")), events("train_run.restarting")) == (1, [])
    resumed = events("train_run.pending")[-1].attributes["resumed_from"]
    assert resumed == ("checkpoint_000001" if in_time else "checkpoint_000000")
    wait_until(lambda: life_of(old)[-1].name == "node.dead")

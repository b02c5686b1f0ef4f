"""A lost object is made again with the value that it had, or is an error."""

import gc
import os

import numpy as np
import pytest

import obsray
from obsray import exceptions
from tests.support.clusters import on
from tests.support.runtime import events, stored_objects
from tests.support.waiting import wait_until

SIZE = 200_000


@pytest.fixture
def doomed(cluster):
    """Options that put a task on a node, and a function that kills that node."""
    cluster.add_node(num_cpus=1)
    node = cluster.add_node(num_cpus=2)
    obsray.init(cluster.address)
    return {"scheduling_strategy": on(node, soft=True)}, lambda: cluster.remove_node(
        node, allow_graceful=False
    )


def finished(refs):
    obsray.wait(refs, num_returns=len(refs))
    return refs


def test_a_result_that_could_have_been_read_comes_back_the_same_or_not_at_all(doomed):
    there, kill = doomed
    noise, zeros = (obsray.remote(**there)(make) for make in (lambda: os.urandom(SIZE), lambda: bytes(SIZE)))
    pair = obsray.remote(num_returns=2, **there)(lambda: (data := os.urandom(SIZE), data[:4]))
    unread, read, repeatable, (large, small) = noise.remote(), noise.remote(), zeros.remote(), pair.remote()
    first_bytes = obsray.remote(**there)(lambda data: data[:4])
    obsray.get([first_bytes.remote(read), first_bytes.remote(repeatable), small])
    finished([unread])
    kill()
    assert len(obsray.get(unread)) == SIZE and obsray.get(repeatable) == bytes(SIZE)
    for changed in (read, large):
        with pytest.raises(exceptions.ObjectReconstructionFailedError, match="other bytes"):
            obsray.get(changed)
    answer = obsray.why(read.hex())
    assert answer.state == "LOST" and "other bytes" in answer.summary and "seed" in answer.advice
    del unread, repeatable
    del read, large, changed
    wait_until(lambda: gc.collect() is not None and not stored_objects())


def test_a_rebuild_that_fails_is_explained_and_no_task_gets_the_error_as_a_value(doomed):
    there, kill = doomed
    [copy] = finished([obsray.remote(**there)(lambda data: data).remote(obsray.put(bytes(SIZE)))])
    wait_until(lambda: stored_objects() == {copy.hex()})
    kill()
    with pytest.raises(exceptions.ObjectReconstructionFailedError):
        obsray.get([obsray.remote(lambda value: "ran").remote(copy) for _ in range(4)])
    assert "could not make it again" in obsray.why(copy.hex()).summary


def test_one_death_costs_each_ancestor_one_retry(doomed):
    there, kill = doomed
    there = {**there, "max_retries": 1}
    base = obsray.remote(**there)(lambda: np.zeros(SIZE)).remote()
    parts = obsray.remote(num_returns=4, **there)(lambda array: [array + part for part in range(4)]).remote(
        base
    )
    add = obsray.remote(**there)(lambda array, amount: array + amount)
    results = finished([add.remote(add.remote(each, 10), 100) for each in [base, base, *parts]])
    del base, parts
    wait_until(lambda: len(stored_objects()) == len(results))
    kill()
    for result, expected in zip(results, [110, 110, 110, 111, 112, 113], strict=True):
        assert obsray.get(result)[0] == expected
    assert max(event.attempt for event in events("task.finished")) == 1


def test_items_of_a_generator_with_back_pressure_are_rebuilt_in_one_run(doomed):
    there, kill = doomed

    @obsray.remote(_generator_backpressure_num_objects=1, max_retries=1, **there)
    def arrays():
        for number in range(6):
            yield np.full(SIZE, number)

    refs = list(arrays.remote())
    kill()
    assert [obsray.get(ref, timeout=60)[0] for ref in reversed(refs)] == [5, 4, 3, 2, 1, 0]


def test_an_actor_is_not_left_waiting_for_its_own_lost_result(doomed):
    there, kill = doomed

    @obsray.remote(max_restarts=1, max_task_retries=2, **there)
    class Arrays:
        def make(self):
            return np.ones(SIZE)

        def total(self, array):
            return array.sum()

    actor = Arrays.remote()
    [array] = finished([actor.make.remote()])
    kill()
    assert obsray.get(actor.total.remote(array), timeout=60) == SIZE

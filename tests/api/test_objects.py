import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

import obsray
from obsray import exceptions
from tests.support.runtime import Gate, events, stored_objects
from tests.support.waiting import wait_until

MB = 1 << 20


@pytest.fixture(scope="module", autouse=True)
def runtime(module_home):
    with obsray.init(num_cpus=2, object_store_memory=32 * MB):
        yield


@pytest.fixture(autouse=True)
def store_empties(home):
    before = stored_objects()
    yield
    gc.collect()
    wait_until(lambda: stored_objects() <= before, what="the store to empty")


def block(value, size=MB):
    return np.full(size, value, np.uint8)


@obsray.remote
class Shelf:
    def keep(self, refs):
        self.refs = refs

    def sums(self):
        return [int(each[0]) for each in obsray.get(self.refs)]

    def call(self, function):
        return function()


def test_arrays_and_tables_are_read_without_a_copy():
    ref = obsray.put({"array": np.arange(MB), "table": pa.table({"x": np.arange(MB)})})
    first, second = obsray.get(ref), obsray.get(ref)
    assert np.shares_memory(first["array"], second["array"])
    assert not first["array"].flags.writeable
    assert first["array"].ctypes.data % 64 == 0
    addresses = {each["table"]["x"].chunk(0).buffers()[1].address for each in (first, second)}
    assert len(addresses) == 1
    assert (
        obsray.get(obsray.remote(lambda value: int(value["array"].sum())).remote(ref)) == MB * (MB - 1) // 2
    )


def test_a_slice_of_a_table_does_not_take_the_whole_along():
    before = stored_objects()
    ref = obsray.put([pa.table({"x": np.arange(MB)}).slice(5, 3)])
    assert obsray.get(ref)[0]["x"].to_pylist() == [5, 6, 7]
    assert stored_objects() == before


def test_memory_is_not_reused_while_a_view_of_it_lives():
    view = obsray.get(obsray.put(block(1, 8 * MB)))[100:200]
    for value in range(2, 12):
        assert obsray.get(obsray.put(block(value, 8 * MB)))[-1] == value
    assert (view == 1).all()


def test_objects_spill_and_come_back():
    refs = [obsray.put(block(value, 6 * MB)) for value in range(12)]
    assert [int(obsray.get(ref)[-1]) for ref in refs] == list(range(12))
    ours = {ref.hex() for ref in refs}
    assert {event.entity_id for event in events("object.spilled")} & ours
    assert {event.entity_id for event in events("object.restored")} & ours
    everything = obsray.get(refs)
    assert [int(each[0]) for each in everything] == list(range(12))
    assert obsray.get(obsray.put(block(5, 40 * MB))).sum() == 5 * 40 * MB


def test_large_arguments_and_results():
    double = obsray.remote(lambda array, times: array * times)
    assert (obsray.get(double.remote(double.remote(block(1), 2), times=obsray.put(3))) == 6).all()


def test_a_borrower_keeps_an_object_after_its_owner_drops_it():
    shelf, ref = Shelf.remote(), obsray.put(block(7))
    object_id = ref.hex()
    obsray.get(shelf.keep.remote([ref]))
    del ref
    obsray.available_resources()
    assert obsray.get(shelf.sums.remote()) == [7]
    assert object_id in stored_objects()
    obsray.kill(shelf)


def test_references_inside_objects_keep_what_they_name():
    @obsray.remote
    def wrap(refs):
        return obsray.put([refs[0], obsray.put(block(2))])

    outer = obsray.get(wrap.remote([obsray.put(block(1))]))
    inner = obsray.get(outer)
    del outer
    obsray.available_resources()
    assert [each[0] for each in obsray.get(inner)] == [1, 2]


def test_a_reference_pickled_by_the_user_still_works():
    data = pickle.dumps(obsray.put("kept"))
    assert obsray.get(obsray.remote(lambda: obsray.get(pickle.loads(data))).remote()) == "kept"


def test_an_object_goes_with_its_owner():
    shelf = Shelf.remote()
    (ref,) = obsray.get(shelf.call.remote(lambda: [obsray.put(block(1))]))
    obsray.kill(shelf)
    wait_until(lambda: ref.hex() not in stored_objects())
    with pytest.raises(exceptions.OwnerDiedError):
        obsray.get(ref)


def test_yielded_references_can_be_passed_on_and_an_abandoned_stream_pins_nothing():
    @obsray.remote
    def batches():
        for number in range(4):
            yield [obsray.put(block(number)), obsray.put(block(number + 10))]

    shelf = Shelf.remote()
    for number, item in enumerate(batches.remote()):
        kept = shelf.keep.remote(item)
        del item
        obsray.get(kept)
        assert obsray.get(shelf.sums.remote()) == [number, number + 10]
    abandoned = batches.remote()
    next(abandoned)
    ended = abandoned.completed()
    del abandoned
    obsray.get(ended)
    obsray.get(shelf.keep.remote([]))


def test_callbacks_that_block_hold_up_no_other_future(tmp_path):
    gate, everyone = Gate(tmp_path), threading.Barrier(41)
    ref = obsray.remote(lambda: gate.wait()).remote()
    futures = [ref.future() for _ in range(40)]
    for future in futures:
        future.add_done_callback(lambda _: everyone.wait())
    try:
        gate.open()
        assert obsray.remote(lambda _: 7).remote(ref).future().result(60) == 7
        everyone.wait(60)
    finally:
        everyone.abort()
    wait_until(lambda: not any(thread.name.endswith("_extra") for thread in threading.enumerate()))


def test_collecting_cycles_while_threads_submit_hangs_nothing():
    make = obsray.remote(lambda: bytes(150_000))
    stream = obsray.remote(lambda: (yield from (bytes(150_000), 1)))
    done = []

    def churn():
        for _ in range(15):
            cycle = [make.remote(), stream.remote(), obsray.put(bytes(150_000))]
            cycle.append(cycle)
            assert len(obsray.get(cycle[0])) == 150_000
        done.append(True)

    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(1, 1, 1)
    try:
        threads = [threading.Thread(target=churn) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
    assert len(done) == 4


def test_forked_children_free_nothing_and_repeat_no_events():
    @obsray.remote
    class Forker:
        def run(self):
            self.ref = obsray.put(block(3))
            if not (pid := os.fork()):
                del self.ref
                obsray.events.emit("from.child")
                os._exit(0)
            os.waitpid(pid, 0)
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pool.map(abs, [-1, -2]), int(obsray.get(self.ref)[0])

    ref = Forker.remote().run.remote()
    assert obsray.get(ref) == ([1, 2], 3)
    assert len(events("user.from.child")) == 1
    assert len([event for event in events("task.running") if event.entity_id == ref.task_id().hex()]) == 1


def test_a_death_is_noticed_though_a_forked_child_lives_on(tmp_path):
    @obsray.remote(max_retries=0)
    def leave_a_child(gate):
        if not os.fork():
            os.setsid()
            gate.wait()
            os._exit(0)
        while not gate.arrivals():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    gate = Gate(tmp_path)
    with pytest.raises(exceptions.WorkerCrashedError, match="SIGKILL"):
        obsray.get(leave_a_child.remote(gate))
    gate.open()

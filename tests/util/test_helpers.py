"""The pool, the backend for joblib, and the smaller helpers."""

import io
import itertools
import multiprocessing
import os
import queue
import threading
import warnings

import numpy as np
import pytest

import obsray
from obsray.experimental import tqdm_ray
from obsray.util import annotations, inspect_serializability, log_once
from obsray.util.multiprocessing import Pool
from tests.support.programs import require_module
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


def test_a_pool_does_what_the_standard_one_does():
    def inverse(number):
        return 1 / number

    called = []
    with Pool(2, os.umask, (0o27,)) as pool:
        assert pool.apply(os.umask, (0o27,)) == 0o27
        assert pool.map(inverse, (n for n in (1, 2, 4))) == [1, 0.5, 0.25] and pool.map(inverse, []) == []
        assert pool.starmap(pow, [(2, 3), (3, 2)], chunksize=1) == [8, 9]
        assert pool.apply(int, ("ff",), kwds={"base": 16}) == pool.apply(int, ("ff",), {"base": 16}) == 255
        assert list(itertools.islice(pool.imap(abs, itertools.count(), 3), 5)) == [0, 1, 2, 3, 4]
        assert sorted(pool.imap_unordered(abs, range(-30, 0))) == list(range(1, 31))
        results = pool.imap(inverse, [1, 0, 2])
        assert next(results) == 1
        with pytest.raises(ZeroDivisionError):
            next(results)
        assert list(results) == [0.5]
        for numbers in ([1], [1, 0]):
            pool.map_async(inverse, numbers, callback=called.append, error_callback=called.append).wait()
        assert called[0] == [1] and isinstance(called[1], ZeroDivisionError)
    assert "inverse" in {event.label for event in events("task.finished")}
    with pytest.raises(ValueError, match="Pool not running"):
        pool.map(abs, [1])


def test_a_pool_takes_arguments_as_they_are_when_it_is_called(tmp_path):
    gate, items, results = Gate(tmp_path), [], []
    with Pool(1) as pool:
        pool.apply_async(gate.wait)
        for number in range(3):
            results += [pool.apply_async(len, (items,)), pool.apply_async(items.copy)]
            items.append(number)
        gate.open()
        assert [result.get() for result in results] == [0, [], 1, [0], 2, [0, 1]]
        with pytest.raises(TypeError, match="cannot pickle"):
            pool.apply(str, (threading.Lock(),))


def test_the_input_of_imap_may_wait_for_its_results():
    with Pool(2) as pool:
        for imap in (pool.imap, pool.imap_unordered):
            todo, seen = queue.SimpleQueue(), []
            results = imap(abs, iter(todo.get, None))
            with pytest.raises(multiprocessing.TimeoutError):
                results.next(0.01)
            todo.put(3)
            for number in results:
                seen.append(number)
                todo.put(number - 1 or None)
            assert seen == [3, 2, 1]
        broken = pool.imap(abs, (1 // n for n in (1, 0)))
        assert next(broken) == 1
        with pytest.raises(ZeroDivisionError):
            next(broken)
        waiting = pool.imap(abs, iter(todo.get, None))
    pool.join()
    with pytest.raises(ValueError, match="terminated"):
        next(waiting)
    todo.put(None)


def test_arrays_may_be_changed_in_a_pool_and_in_joblib():
    require_module("joblib")
    import joblib

    from obsray.util.joblib import register_ray

    def bump(array):
        array += 1
        return array

    register_ray()
    arrays = [np.zeros(3), np.zeros(50_000), obsray.get(obsray.put(np.zeros(50_000)))]
    with Pool(1, bump, arrays[1:2]) as pool, joblib.parallel_backend("ray"):
        results = pool.map(bump, arrays) + joblib.Parallel(2)(map(joblib.delayed(bump), arrays))
        assert obsray.get(pool.apply(lambda ref: [ref, obsray.put(2)], (obsray.put(1),))) == [1, 2]
    assert [bump(each).mean() for each in results] == [2] * 6 and not any(map(np.any, arrays))


def test_a_pool_replaces_actors_and_finishes_its_work_before_it_is_joined():
    pool = Pool(1, maxtasksperchild=2)
    pids = [pool.apply(os.getpid) for _ in range(3)]
    assert pids[0] == pids[1] != pids[2]
    pool = Pool(1)
    with pytest.raises(obsray.exceptions.ActorDiedError):
        pool.apply(os._exit, (1,))
    results = pool.imap(abs, range(20))
    pool.close()
    pool.join()
    assert list(results) == list(range(20))


def test_a_busy_actor_holds_up_no_other_work_and_terminate_leaves_nobody_waiting(tmp_path):
    gate, pool = Gate(tmp_path), Pool(2)
    stuck = [pool.apply_async(gate.wait)]
    assert pool.map(abs, range(10), chunksize=1) == list(range(10))
    stuck += [pool.apply_async(gate.wait) for _ in range(2)]
    gate.reached(2)
    with pytest.raises(multiprocessing.TimeoutError):
        stuck[0].get(0.01)
    pool.terminate()
    pool.join()
    assert [result.successful() for result in stuck] == [False] * 3


def test_joblib_runs_n_jobs_at_once_and_stops_the_rest_after_an_error(tmp_path):
    require_module("joblib")
    import joblib

    from obsray.util.joblib import register_ray

    register_ray()
    gate, never = Gate(tmp_path), Gate(tmp_path, "never")

    def meet(number):
        gate.arrive()
        gate.reached(3)
        return number

    def fail():
        never.reached()
        raise KeyError("absent")

    with joblib.parallel_backend("ray", ray_remote_args={"max_retries": 0}):
        assert joblib.Parallel(3)(joblib.delayed(meet)(n) for n in range(5)) == list(range(5))
        with pytest.raises(KeyError, match="absent"):
            joblib.Parallel(2)([joblib.delayed(never.wait)(), joblib.delayed(fail)()])
    assert "meet" in {event.label for event in events("task.finished")}
    wait_until(
        lambda: [event.label for event in events("task.cancelled")] == ["wait"], what="the cancellation"
    )


def test_inspect_serializability_blames_the_innermost_part():
    lock, printed = threading.Lock(), io.StringIO()

    class Model:
        def __init__(self):
            self.settings = {"size": 3, "guard": lock}

    model = Model()
    able, (failure,) = inspect_serializability(lambda: model, "predict", depth=4, print_file=printed)
    assert not able and failure.obj is lock and failure.parent is model.settings
    assert printed.getvalue().startswith("predict -> model -> settings -> 'guard' cannot be pickled")
    assert inspect_serializability(len, print_file=printed) == (True, set())


def test_cloudpickle_uses_registered_serializers_and_carries_references():
    kind = type(threading.Lock())
    obsray.util.register_serializer(kind, serializer=lambda _: None, deserializer=lambda _: "a lock")
    try:
        data = obsray.cloudpickle.dumps([threading.Lock(), obsray.put(3), lambda: 4])
    finally:
        obsray.util.deregister_serializer(kind)
    lock, ref, function = obsray.cloudpickle.loads(data)
    assert (lock, obsray.get(ref), function()) == ("a lock", 3, 4)


def test_a_tasks_progress_bar_reaches_the_history():
    count = obsray.remote(lambda: sum(tqdm_ray.tqdm(range(4), "counting", unit="rows")))
    assert obsray.get(count.remote()) == 6
    query = "select * from logs where body like 'counting: 100% 4/4 rows in %'"
    wait_until(lambda: len(obsray.events.sql(query)) == 1, what="the bar's line")


def test_log_once_and_deprecation():
    assert [log_once("key"), log_once("key"), log_once("other")] == [True, False, True]
    old = annotations.Deprecated(message="Use new.", warning=True)(annotations.PublicAPI(lambda: 3))
    with warnings.catch_warnings(record=True, action="always") as given:
        assert old() == 3
    assert "Use new." in str(given[0].message) and "Use new." in old.__doc__

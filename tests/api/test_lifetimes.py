"""What is kept for as long as somebody needs it, and what is let go of afterwards."""

import gc
import gzip
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import obsray
from obsray import exceptions
from tests.support.leaks import is_gone
from tests.support.programs import run_script
from tests.support.runtime import Gate, stored_objects
from tests.support.waiting import wait_until

MB = 1 << 20


@pytest.fixture(scope="module", autouse=True)
def runtime(module_home):
    with obsray.init(num_cpus=2) as context:
        yield context


@pytest.fixture(autouse=True)
def nothing_stays_stored():
    yield
    wait_until(lambda: gc.collect() is not None and not stored_objects(), what="the store to empty")


def mean_in_a_child(array, gate, path):
    def report():
        os.closerange(3, 10_000)  # as a daemon does
        gate.wait()
        with open(path + ".part", "w") as file:
            file.write(str(array.mean()))
        os.rename(path + ".part", path)
        os._exit(0)

    multiprocessing.get_context("fork").Process(target=report).start()


@pytest.mark.parametrize("where", ["task", "driver"])
def test_a_forked_child_keeps_the_array_that_it_was_given(tmp_path, where):
    gate, path, ref = Gate(tmp_path), tmp_path / "mean", obsray.put(np.full(MB, 7.0))
    if where == "task":
        obsray.get(obsray.remote(mean_in_a_child).remote(ref, gate, str(path)))
    else:
        mean_in_a_child(obsray.get(ref), gate, str(path))
    del ref
    wait_until(lambda: not stored_objects())
    others = [obsray.put(np.full(MB, 9.0)) for _ in range(4)]
    gate.open()
    wait_until(path.exists)
    assert (path.read_text(), len(others)) == ("7.0", 4)
    wait_until(lambda: not multiprocessing.active_children())


def fork_and_collect(ending):
    if not (pid := os.fork()):
        return ending()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.parametrize("where", ["task", "actor", "async actor"])
def test_a_forked_child_that_comes_back_from_the_call_ends_alone(where):
    call = obsray.remote(fork_and_collect).remote
    if where != "task":
        actor = obsray.remote(Serial if where == "actor" else Asynchronous).remote()
        call = lambda ending: actor.__ray_call__.remote(lambda _: fork_and_collect(ending))  # noqa: E731
    assert obsray.get([call(ending) for ending in (int, lambda: 1 / 0, lambda: sys.exit(3))]) == [0, 1, 3]
    assert not obsray.get(call(int))


class Unformattable(Exception):
    def __getattr__(self, name):
        return {}[name]


class Falsy(Exception):
    def __len__(self):
        return 0


class Frozen(Exception):
    def __setattr__(self, name, value):
        raise AttributeError(name)


@pytest.mark.parametrize("kind", [Unformattable, Falsy, Frozen])
def test_an_exception_of_an_odd_class_is_an_exception_all_the_same(tmp_path, kind):
    gate = Gate(tmp_path)

    @obsray.remote
    def fail():
        gate.arrive()
        raise kind()

    ref = fail.remote()
    for get in (lambda: obsray.get(ref), ref.future().result):
        with pytest.raises(exceptions.RayTaskError) as caught:
            get()
        assert isinstance(caught.value, kind)
    assert len(gate.arrivals()) == 1


def test_an_item_that_was_read_keeps_its_value_when_its_generator_is_retried(tmp_path):
    gate = Gate(tmp_path)

    @obsray.remote
    def noise():
        yield os.urandom(MB)
        if obsray.get_runtime_context().get_attempt_number() == 0:
            gate.wait()
            os._exit(1)
        yield b"last"

    items = noise.remote()
    first = next(items)
    before = obsray.get(first)
    gate.open()
    assert [obsray.get(ref) for ref in items] == [b"last"]
    assert obsray.get(first) == obsray.get(obsray.remote(lambda value: value).remote(first)) == before


def test_references_in_an_exception_work_and_are_freed_with_it():
    @obsray.remote
    def refuse(box):
        raise ValueError(box[0], obsray.put(bytes(MB)))

    failed = refuse.remote([obsray.put(bytes(2 * MB))])
    dependent = obsray.remote(lambda _: None).remote(failed)
    del failed
    with pytest.raises(ValueError) as caught:
        obsray.get(dependent)
    assert [len(obsray.get(ref)) for ref in caught.value.cause.args] == [2 * MB, MB]


def test_references_in_a_closure_or_a_class_work_and_are_freed_with_it():
    table = obsray.put(np.ones(MB))

    @obsray.remote
    def total(depth):
        return obsray.get(total.remote(depth - 1)) if depth else obsray.get(table).sum()

    @obsray.remote
    class Reader:
        def total(self):
            return obsray.get(table).sum()

    assert obsray.get(obsray.remote(lambda: obsray.get(table).sum()).remote()) == MB
    assert obsray.get([total.remote(0), Reader.remote().total.remote()]) == [MB, MB]


class EndsItsProcess:
    def __reduce__(self):
        os._exit(1)


@pytest.mark.parametrize("second", [threading.Lock, EndsItsProcess])
def test_a_task_that_stops_halfway_through_its_results_leaves_none_stored(second):
    refs = obsray.remote(num_returns=2, max_retries=1)(lambda: (bytes(MB), second())).remote()
    with pytest.raises(exceptions.RayError):
        obsray.get(refs[0])
    wait_until(lambda: not stored_objects())


def test_a_worker_lets_go_of_functions_that_were_dropped():
    def call_one():
        weights = os.urandom(10 * MB)
        return obsray.get(obsray.remote(lambda: weights and os.getpid()).remote())

    worker = psutil.Process([call_one() for _ in range(20)][-1])
    wait_until(lambda: worker.memory_full_info().uss < 120 * MB)


def test_an_exception_larger_than_a_frame_arrives_whole_and_is_not_retried(tmp_path):
    script = """
        import obsray

        obsray.init("local", num_cpus=1)

        @obsray.remote
        def diverge():
            print("ran", file=open("runs", "a"), flush=True)
            raise ValueError("diverged", bytes(20 << 20))

        try:
            obsray.get(diverge.remote())
        except ValueError as error:
            assert error.cause.args == ("diverged", bytes(20 << 20))

        @obsray.remote
        class Broken:
            def __init__(self):
                raise KeyError("x" * (20 << 20))

        try:
            obsray.get(Broken.remote().__ray_ready__.remote())
        except obsray.exceptions.ActorDiedError as error:
            print(type(error.cause.cause).__name__, open("runs").read())
    """
    env = {"OBSRAY_HOME": str(tmp_path / "home"), "OBSRAY_MAX_FRAME": "16MiB"}
    assert run_script(script, tmp_path, env=env, cwd=tmp_path).stdout.split() == ["KeyError", "ran"]


@pytest.mark.parametrize("argument", ["numpy.arange(3_000_000)", "obsray.put(numpy.arange(3_000_000))"])
def test_a_detached_actor_with_a_large_argument_restarts_after_its_creator_has_gone(
    runtime, tmp_path, argument
):
    script = f"""
        import os, numpy, obsray

        obsray.init({runtime["address"]!r}, namespace="shop")

        @obsray.remote(max_restarts=1, max_task_retries=1, lifetime="detached", name={tmp_path.name!r})
        class Model:
            def __init__(self, weights): self.total = int(weights.sum())
            def read(self): return os.getpid(), self.total

        Model.remote({argument})
    """
    run_script(script, tmp_path)
    model = obsray.get_actor(tmp_path.name, "shop")
    pid, total = obsray.get(model.read.remote())
    os.kill(pid, signal.SIGKILL)
    again, total_again = obsray.get(model.read.remote())
    assert again != pid and total == total_again == sum(range(3_000_000))
    obsray.kill(model)


def is_refusing(pool):
    """As it is once Python has begun to exit."""
    try:
        pool.submit(int)
    except RuntimeError:
        return True
    return False


def leave_work_behind(folder):
    """A thread, a pool's job, a buffered file and a compressed one, none of them finished when the exit begins."""

    def write(name):
        wait_until(lambda: is_refusing(pool))
        (folder / name).write_text(str(obsray.get(obsray.put("done"))))

    pool = ThreadPoolExecutor(1)
    threading.Thread(target=write, args=("thread",)).start()
    pool.submit(write, "pool")
    files = open(folder / "buffered", "w"), gzip.open(folder / "packed", "wt")  # noqa: SIM115
    for file in files:
        file.write("done")
    return pool, files


class Serial:
    def start(self, folder):
        self.itself = self
        self.kept = leave_work_behind(folder)
        type(self).log = open(folder / "of the class", "w")  # noqa: SIM115
        self.log.write("done")
        return os.getpid()

    def stop(self):
        obsray.actor.exit_actor()


class Asynchronous(Serial):
    async def idle(self):
        pass


def start_in_a_task(folder):
    import json

    json.kept_by_a_test = leave_work_behind(folder)
    return os.getpid()


@pytest.mark.parametrize(
    "ending",
    ["max_calls", "dropped", "dropped async", "exit_actor", "exit_actor threaded", "exit_actor async"],
)
def test_a_worker_that_ends_normally_ends_as_python_does(tmp_path, ending):
    if ending == "max_calls":
        pid = obsray.get(obsray.remote(max_calls=1)(start_in_a_task).remote(tmp_path))
    else:
        kind = obsray.remote(Asynchronous if "async" in ending else Serial)
        actor = kind.options(max_concurrency=2 if "threaded" in ending else 1).remote()
        pid = obsray.get(actor.start.remote(tmp_path))
        if "exit_actor" in ending:
            with pytest.raises(exceptions.ActorDiedError):
                obsray.get(actor.stop.remote())
        del actor
    wait_until(lambda: is_gone(pid))
    written = [(tmp_path / name).read_text() for name in ("thread", "pool", "buffered")]
    assert written == ["done"] * 3
    if (
        ending != "max_calls"
    ):  # Python itself closes a module's files in any order, the inner one perhaps first.
        assert (tmp_path / "of the class").read_text() == "done"
        assert gzip.decompress((tmp_path / "packed").read_bytes()) == b"done"


def test_a_thread_that_never_ends_is_cut_off_at_the_deadline(tmp_path):
    script = """
        import threading, time, obsray

        obsray.init("local", num_cpus=1)
        start = obsray.remote(max_calls=1)(lambda: threading.Thread(target=time.sleep, args=(999,)).start())
        obsray.get(start.remote())
        print(next(obsray.events.follow(after=0, name="worker.dead")).message)
    """
    env = {"OBSRAY_HOME": str(tmp_path / "home"), "OBSRAY_EXIT_DEADLINE": "1s"}
    assert "OBSRAY_EXIT_DEADLINE" in run_script(script, tmp_path, env=env).stdout

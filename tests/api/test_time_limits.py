"""`timeout_s`, on each kind of call and each way of being stuck."""

import asyncio
import contextlib
import ctypes
import os
import re
import subprocess
import sys
import threading
import time

import cloudpickle
import psutil
import pytest

import obsray
from obsray.exceptions import ActorDiedError, RayActorError, RayTaskError, TaskTimeoutError
from tests.support.runtime import Gate, events, events_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")

SHORT = 0.2


@pytest.fixture(scope="module", autouse=True)
def by_value():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def sleep():
    time.sleep(600)


def spin():
    while True:
        pass


def backtrack():
    re.match("(a+)+$", "a" * 64 + "b")


def hold_the_gil():
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def refuse_to_stop():
    with contextlib.suppress(BaseException):
        sleep()
    spin()


def wait_for_a_task():
    obsray.get(obsray.remote(sleep).options(name="child", num_cpus=0).remote())


class Plain:
    def __init__(self):
        self.calls = []

    def run(self, function, *arguments):
        self.calls.append(function.__name__)
        return function(*arguments)

    def history(self):
        return self.calls

    @obsray.method(timeout_s=SHORT)
    def limited(self, seconds):
        time.sleep(seconds)
        return "done"


class Asynchronous(Plain):
    async def nap(self):
        await self.deeper()

    async def deeper(self):
        await asyncio.sleep(600)

    async def count(self):
        yield 1
        await asyncio.sleep(600)

    async def wait_for(self, gate):
        await asyncio.to_thread(gate.wait)
        return "opened"


def task(function, **options):
    return obsray.remote(function).options(**{"timeout_s": SHORT, "max_retries": 0, "num_cpus": 0, **options})


def timed_out(ref):
    with pytest.raises(TaskTimeoutError, match="ran past its timeout_s") as caught:
        obsray.get(ref, timeout=120)
    return caught.value


def attempts(ref):
    return {event.attempt for event in events_of(ref)}


def test_a_task_that_can_be_interrupted_leaves_its_worker_alive():
    refs = {function: task(function).remote() for function in (sleep, spin, backtrack, wait_for_a_task)}
    for function, ref in refs.items():
        error = timed_out(ref)
        (failed,) = events_of(ref, "task.failed")
        assert (failed.reason, failed.attributes["timeout_s"], error.timeout_s) == ("TIMEOUT", SHORT, SHORT)
        assert failed.attributes["stack"] == error.stack
        assert error.stack.splitlines()[0].endswith(f"in {function.__name__}")
        assert failed.attributes["run_seconds"] >= SHORT
    assert events("worker.dead", reason="TIMEOUT") == []
    wait_until(lambda: events("task.cancelled", label="child"))


def test_a_task_that_does_not_stop_is_killed_with_its_stack_kept():
    refs = {"hold_the_gil": task(hold_the_gil).remote(), "sleep": task(refuse_to_stop).remote()}
    for innermost, ref in refs.items():
        assert "its worker was killed" in str(timed_out(ref))
        (failed,) = events_of(ref, "task.failed")
        assert re.findall(r", in (\w+)", failed.attributes["stack"])[-1] == innermost
        (death,) = [event for event in events("worker.dead") if event.id == failed.caused_by]
        assert (death.reason, death.attributes["task"]) == ("TIMEOUT", ref.task_id().hex())
        assert innermost in str(obsray.why(ref))


def test_a_late_result_is_not_taken_and_finally_blocks_run(tmp_path):
    def tidy():
        try:
            sleep()
        except BaseException:
            (tmp_path / "tidied").touch()
            return "too late"

    timed_out(task(tidy).remote())
    assert (tmp_path / "tidied").exists()


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def fork_a_daemon():
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.setsid()
        if daemon := os.fork():
            os.write(writer, b"%d" % daemon)
        else:
            sleep()
        os._exit(0)
    os.waitpid(child, 0)
    return int(os.read(reader, 20))


def exit_when_interrupted():
    try:
        sleep()
    finally:
        os._exit(1)


def test_a_call_that_answers_the_interrupt_by_exiting_has_timed_out():
    actor = obsray.remote(Plain).remote()
    refs = [
        task(exit_when_interrupted).remote(),
        actor.run.options(timeout_s=SHORT).remote(exit_when_interrupted),
    ]
    for ref, process in zip(refs, ("worker", "actor"), strict=True):
        assert f"its {process} then exited" in str(timed_out(ref))
        assert [event.reason for event in events_of(ref, "task.failed")] == ["TIMEOUT"]


@pytest.mark.parametrize("stuck", [sleep, hold_the_gil])
def test_the_processes_that_a_task_started_end_with_it(tmp_path, stuck):
    def start():
        children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)]
        orphan = subprocess.check_output("sleep 600 > /dev/null & echo $!", shell=True, text=True)
        daemon = subprocess.check_output("setsid sleep 600 > /dev/null & echo $!", shell=True, text=True)
        pids = [orphan, daemon, fork_a_daemon(), *(child.pid for child in children)]
        (tmp_path / "pids").write_text(" ".join(map(str, pids)))
        stuck()

    timed_out(task(start, timeout_s=2).remote())
    wait_until(lambda: all(has_ended(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


@pytest.mark.parametrize("stuck", [sleep, hold_the_gil])
def test_a_process_that_the_workers_last_task_started_lives_on(stuck):
    def start_or_sleep(start):
        if not start:
            return stuck()
        pid = subprocess.Popen(["sleep", "600"]).pid if stuck is sleep else fork_a_daemon()
        time.sleep(0.05)  # The kernel dates a process only to a tick.
        return pid

    remote = task(start_or_sleep, timeout_s=1)
    pid = obsray.get(remote.remote(True))
    timed_out(remote.remote(False))
    assert not has_ended(pid)
    psutil.Process(pid).kill()


def test_the_stack_is_the_tasks_own_though_more_signals_come_while_it_is_taken():
    def slow_to_describe():
        class Loader:
            def get_source(self, _):
                time.sleep(0.3)

        scope = {"__name__": "far", "__loader__": Loader(), "re": re}
        exec(compile('re.match("(a+)+$", "a" * 64 + "b")', "no_such_file.py", "exec"), scope)

    stack = timed_out(task(slow_to_describe).remote()).stack
    assert re.findall(r", in (\S+)", stack) == ["slow_to_describe", "<module>", "match"]


def test_each_attempt_has_the_whole_limit_and_uses_a_retry(tmp_path):
    def slow_twice(gate):
        gate.arrive()
        return sleep() if len(gate.arrivals()) < 3 else "third"

    ref = task(slow_twice, max_retries=2, timeout_s=1).remote(Gate(tmp_path))
    hopeless = task(sleep, max_retries=1).remote()
    assert obsray.get(ref) == "third"
    assert "at attempt 2" in str(timed_out(hopeless))
    assert [event.attributes["will_retry"] for event in events_of(hopeless, "task.failed")] == [True, False]
    with pytest.raises(RayTaskError) as caught:
        obsray.get(task(print, timeout_s=None).remote(hopeless))
    assert isinstance(caught.value, TaskTimeoutError)


def test_waiting_to_start_or_for_a_slow_reader_is_not_counted(tmp_path):
    def count():
        yield from range(3)

    gate, actor = Gate(tmp_path), obsray.remote(Plain).remote()
    first = actor.run.remote(gate.wait)
    queued = actor.run.options(timeout_s=1).remote(int)
    dependent = task(repr, timeout_s=1).remote(first)
    items = task(count, timeout_s=1, _generator_backpressure_num_objects=1).remote()
    gate.reached()
    timed_out(task(sleep, timeout_s=1.5).remote())
    gate.open()
    assert obsray.get([queued, dependent]) == [0, "None"]
    assert [obsray.get(item) for item in items] == [0, 1, 2]


def test_tasks_sent_ahead_to_a_worker_that_is_killed_use_no_retry():
    mixed = task(lambda stuck: hold_the_gil() if stuck else os.getpid(), num_cpus=4, timeout_s=1)
    obsray.get([mixed.remote(False) for _ in range(200)])
    refs = [mixed.remote(index == 50) for index in range(100)]
    timed_out(refs.pop(50))
    assert len(set(obsray.get(refs))) > 1


def test_a_generator_keeps_what_it_has_yielded_and_its_steps_add_up():
    def steps():
        while True:
            yield "item"
            time.sleep(0.1)

    *items, last = task(steps, timeout_s=1).remote()
    assert 1 <= len(items) <= 10 and set(obsray.get(items)) == {"item"}
    assert "in steps" in timed_out(last).stack

    def pair():
        yield 1
        sleep()

    for ref in task(pair, num_returns=2).remote():
        timed_out(ref)


@pytest.mark.parametrize(
    ("kind", "options", "functions"),
    [
        (Plain, {}, [sleep, spin, backtrack]),
        (Plain, {"max_concurrency": 2}, [spin, wait_for_a_task]),
        (Asynchronous, {}, [sleep, spin]),
    ],
    ids=["plain", "threaded", "async"],
)
def test_an_actor_whose_call_is_interrupted_keeps_its_state(kind, options, functions):
    actor = obsray.remote(kind).options(**options).remote()
    for function in functions:
        assert (
            f"in {function.__name__}" in timed_out(actor.run.options(timeout_s=SHORT).remote(function)).stack
        )
    assert obsray.get(actor.history.remote()) == [function.__name__ for function in functions]


def test_a_coroutine_is_cancelled_and_its_neighbours_go_on(tmp_path):
    gate, actor = Gate(tmp_path), obsray.remote(Asynchronous).remote()
    neighbour = actor.wait_for.remote(gate)
    stack = timed_out(actor.nap.options(timeout_s=SHORT).remote()).stack
    assert re.findall(r", in (\w+)", stack) == ["nap", "deeper", "sleep"]
    first, last = actor.count.options(timeout_s=1).remote()
    assert obsray.get(first) == 1
    assert "in count" in timed_out(last).stack
    gate.open()
    assert obsray.get(neighbour) == "opened"


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Plain, {}), (Plain, {"max_concurrency": 2}), (Asynchronous, {"max_concurrency": 2})],
    ids=["plain", "threaded", "async"],
)
def test_calls_behind_one_that_gets_its_actor_killed_run_once_in_the_next(kind, options, tmp_path):
    actor = obsray.remote(kind).options(max_restarts=1, **options).remote()
    if options:
        gate = Gate(tmp_path)
        method, work = (actor.wait_for, gate) if kind is Asynchronous else (actor.run, gate.wait)
        beside = method.remote(work)
        gate.reached()
    stuck = actor.run.options(timeout_s=SHORT).remote(hold_the_gil)
    behind = [actor.run.remote(int, n) for n in range(5)]
    error = timed_out(stuck)
    assert "its actor was killed" in str(error) and "in hold_the_gil" in error.stack
    assert obsray.get(behind) == list(range(5))
    assert obsray.get(actor.history.remote()) == ["int"] * 5
    assert all(attempts(ref) == {0} for ref in behind)
    assert [e.reason for e in events("actor.restarting") if e.entity_id == actor._actor_id.hex()] == [
        "TIMEOUT"
    ]
    if options:  # It had begun, and has no retries, so it is not run a second time.
        with pytest.raises(RayActorError, match="TIMEOUT"):
            obsray.get(beside)


def test_an_actor_without_restarts_dies_of_a_call_that_does_not_stop():
    actor = obsray.remote(Plain).options(max_concurrency=2, max_task_retries=3).remote()
    stuck = actor.run.options(timeout_s=SHORT).remote(lambda: threading.Event().wait())
    assert "threading.py" in timed_out(stuck).stack
    with pytest.raises(ActorDiedError, match="ran past its timeout_s"):
        obsray.get(actor.history.remote())
    answer = obsray.why(actor)
    assert answer.reason == "TIMEOUT" and "max_restarts is 0" in answer.summary


def test_a_call_overrides_its_method_which_overrides_its_class():
    actor = obsray.remote(Plain).options(timeout_s=0.3, max_task_retries=1).remote()
    by_class, by_method = actor.run.remote(sleep), actor.limited.remote(600)
    assert (timed_out(by_class).timeout_s, timed_out(by_method).timeout_s) == (0.3, SHORT)
    assert attempts(by_class) == {0, 1}
    assert obsray.get(actor.limited.options(timeout_s=None).remote(0.5)) == "done"


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "5", True, [1]])
def test_a_wrong_limit_is_refused(value):
    for use in (obsray.remote(sleep).options, obsray.remote(Plain).options, obsray.method):
        with pytest.raises((TypeError, ValueError), match="timeout_s must be"):
            use(timeout_s=value)

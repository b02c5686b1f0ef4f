"""Quick tasks are sent to a worker many at a time. One that turns out slow must not hold the others."""

import collections
import ctypes
import os
import signal

import pytest

import obsray
from obsray import exceptions
from tests.support.runtime import Gate
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", autouse=True)
def runtime(module_home):
    with obsray.init(num_cpus=2):
        yield


@obsray.remote
def step(path, number, action=None):
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(fd, b"%d\n" % number)
    os.close(fd)
    return action() if action else number


@pytest.fixture
def log(tmp_path):
    obsray.get([step.remote(os.devnull, number) for number in range(1000)])
    return str(tmp_path / "log")


def runs(log):
    with open(log) as file:
        return collections.Counter(map(int, file))


def test_a_task_may_wait_for_one_that_was_queued_behind_it(log, tmp_path):
    gate = Gate(tmp_path)
    actions = {100: gate.wait, 103: gate.open}
    refs = [step.remote(log, number, actions.get(number)) for number in range(300)]
    obsray.get(refs)
    assert runs(log) == dict.fromkeys(range(300), 1)


def test_tasks_move_away_from_one_that_holds_the_gil(log, tmp_path):
    fifo = str(tmp_path / "fifo")
    os.mkfifo(fifo)

    def hold_the_gil():
        return ctypes.PyDLL(None).open(fifo.encode(), os.O_RDONLY) > 0

    refs = [step.remote(log, number, hold_the_gil if number == 100 else None) for number in range(300)]
    holder = refs.pop(100)
    obsray.get(refs)
    os.close(os.open(fifo, os.O_WRONLY))
    assert obsray.get(holder)
    assert runs(log) == dict.fromkeys(range(300), 1)


@pytest.mark.parametrize("retries", [0, 2])
def test_only_the_task_that_was_running_pays_for_a_dead_worker(log, retries):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    limited = step.options(max_retries=retries)
    refs = [limited.remote(log, number, die if number == 100 else None) for number in range(300)]
    with pytest.raises(exceptions.WorkerCrashedError):
        obsray.get(refs.pop(100))
    obsray.get(refs)
    assert runs(log) == {**dict.fromkeys(range(300), 1), 100: retries + 1}


def test_a_busy_owner_shares_the_cpus_with_an_actor(tmp_path):
    gate = Gate(tmp_path)

    @obsray.remote
    def until_opened():
        return None if (tmp_path / "gate.open").exists() else __import__("time").sleep(0.05)

    refs = [until_opened.remote() for _ in range(4000)]
    wait_until(lambda: obsray.wait(refs[:4], timeout=0)[0])
    actor = obsray.remote(num_cpus=1)(type("Late", (), {})).remote()
    obsray.get(actor.__ray_ready__.remote(), timeout=60)
    gate.open()
    obsray.get(refs)

"""Large arguments for an idle actor go by a tray, and behave as those that are stored."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import obsray
from obsray import exceptions
from obsray.runtime.session import trays
from obsray.runtime.session.submitting import Submitter
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until

LENGTH = (1 << 20) // 8


@pytest.fixture(scope="module", autouse=True)
def runtime(module_home):
    with obsray.init(num_cpus=2) as context:
        yield context


@obsray.remote
class Keeper:
    def __init__(self):
        self.kept = []

    def keep(self, array, also=None):
        self.kept.append(array)
        return float(array.mean()), array.flags.writeable, also and obsray.get(also[0])

    def means(self):
        return [float(array.mean()) for array in self.kept]

    def wait(self, gate, array=None):
        gate.wait()

    def pid(self):
        return os.getpid()


def stored_so_far():
    return len(events("object.created"))


def warmed(actor, method="keep"):
    """The first large call goes by the store, while the caller finds out whether the actor can read its trays."""

    def skips_the_store():
        before = stored_so_far()
        obsray.get(getattr(actor, method).remote(np.zeros(LENGTH)))
        return stored_so_far() == before

    wait_until(skips_the_store)
    return actor


def trays_open():
    folder = f"/proc/{os.getpid()}/fd"
    return sum("obsray-arguments" in os.path.realpath(f"{folder}/{name}") for name in os.listdir(folder))


def test_each_call_gets_its_own_values_which_it_may_keep():
    keeper, array = warmed(Keeper.remote()), np.zeros(LENGTH)
    before = stored_so_far()
    for number in range(1, 21):
        array[:] = number
        result = keeper.keep.remote(array, also=[obsray.put(number)])
        array[:] = -1
        assert obsray.get(result) == (number, False, number)
    assert obsray.get(keeper.means.remote())[-20:] == list(range(1, 21))
    assert stored_so_far() == before
    sizes = [event.attributes["input_bytes"] for event in events("task.finished") if "keep" in event.label]
    assert len(sizes) > 20 and min(sizes) > 8 * LENGTH
    wait_until(lambda: not trays_open(), what="an idle caller to give up its trays")


def test_an_async_actor_and_plain_bytes():
    @obsray.remote
    class Echo:
        async def echo(self, value):
            return value[-3:]

    echo = warmed(Echo.remote(), "echo")
    assert obsray.get(echo.echo.remote(bytes(1 << 20) + b"end")) == b"end"


def test_a_call_whose_actor_turns_out_to_be_busy_takes_its_arguments_along(monkeypatch):
    keeper = warmed(Keeper.remote())
    before = stored_so_far()
    monkeypatch.setattr(Submitter, "_call_on_tray", lambda *_: None)
    assert obsray.get(keeper.keep.remote(np.full(LENGTH, 7.0)))[:2] == (7, False)
    assert stored_so_far() == before


def test_threads_that_call_at_once_never_get_each_others_values():
    keepers = [warmed(Keeper.remote()) for _ in range(2)]

    def call(number):
        return obsray.get(keepers[number % 2].keep.remote(np.full(LENGTH - number % 3, number, float)))[0]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(call, range(120))) == list(range(120))


def test_a_tray_is_kept_for_an_actor_that_is_slow_to_read_it():
    slow, quick = warmed(Keeper.remote()), warmed(Keeper.remote())
    process = psutil.Process(obsray.get(slow.pid.remote()))
    process.send_signal(signal.SIGSTOP)
    try:
        before = stored_so_far()
        late = [slow.keep.remote(np.full(LENGTH, number, float)) for number in (1, 2)]
        assert stored_so_far() == before + 1, "the call that has to queue goes by the store"
        for number in range(10):
            assert obsray.get(quick.keep.remote(np.full(LENGTH, 10.0 + number)))[0] == 10 + number
    finally:
        process.send_signal(signal.SIGCONT)
    assert [mean for mean, *_ in obsray.get(late)] == [1, 2]


def test_a_call_whose_actor_dies_fails_and_its_successor_is_served(tmp_path):
    keeper, gate = warmed(Keeper.options(max_restarts=1).remote()), Gate(tmp_path)
    running = keeper.wait.remote(gate, np.zeros(LENGTH))
    os.kill(gate.reached()[0], signal.SIGKILL)
    with pytest.raises(exceptions.RayActorError):
        obsray.get(running)
    wait_until(lambda: events("actor.restarting"))
    assert obsray.get(warmed(keeper).keep.remote(np.ones(LENGTH)))[0] == 1


def test_a_reader_that_comes_too_late_gets_an_error_and_not_other_bytes():
    tray = trays._Tray()
    first = tray.stamp("a" * 32, 8)
    assert trays.read(first) == bytes(8)
    second = tray.stamp("b" * 32, 8)
    with pytest.raises(exceptions.RaySystemError, match="no longer waits"):
        trays.read(first)
    del tray
    with pytest.raises(exceptions.RaySystemError, match="no longer waits"):
        trays.read(second)

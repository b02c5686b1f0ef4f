"""Ctrl-C, signals' handlers and finalizers may strike anywhere in a call of the API, and may use it themselves."""

import gc
import itertools
import sys
import threading
import weakref

import pytest

import obsray
from tests.support.programs import run_script
from tests.support.runtime import events, stored_objects
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", autouse=True)
def runtime(module_home):
    with obsray.init(num_cpus=1):
        yield


@obsray.remote
def same(value):
    return value


@obsray.remote(_generator_backpressure_num_objects=1)
def count_to(end):
    yield from range(end)


@obsray.remote(num_cpus=0)
class Log:
    def __init__(self):
        self.entries = []

    def add(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    def read(self):
        return self.entries


@pytest.fixture(scope="module")
def log():
    return Log.remote()


USES = {
    "a task": lambda log: obsray.get(same.remote(1)),
    "an actor's call": lambda log: obsray.get(log.add.remote(None)),
    "a stored object": lambda log: obsray.get(obsray.put(bytes(200_000))),
    "a reference in a value": lambda log: obsray.get(same.remote([obsray.put(1)])),
    "a generator": lambda log: list(count_to.remote(2)),
    "wait and cancel": lambda log: obsray.cancel(obsray.wait([same.remote(1), same.remote(2)])[1][0]),
}


def at_each_point(use, strike):
    """Run `use` again and again, with `strike` at one point after another where Python may run a signal's handler."""
    for point in itertools.count(1):
        passed = itertools.count(1)

        def watch(frame, event, _, passed=passed, point=point):
            ours = "/obsray/" in frame.f_code.co_filename
            if ours and event in ("call", "c_return") and next(passed) == point:
                strike()

        sys.setprofile(watch)
        try:
            use()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        yield
        if next(passed) <= point:
            assert point > 20
            return


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("use", USES)
def test_an_interrupt_at_any_point_leaves_everything_working(use, log):
    def interrupt():
        raise KeyboardInterrupt

    USES[use](log)
    for number, _ in enumerate(at_each_point(lambda: USES[use](log), interrupt)):
        assert obsray.get(same.remote(number), timeout=60) == number
        assert obsray.get(log.add.remote(None), timeout=60)
    gc.collect()
    wait_until(lambda: not stored_objects())
    wait_until(lambda: obsray.available_resources().get("CPU") == 1)
    unfinished = "select entity_id from tasks where state in ('PENDING', 'RUNNING')"
    wait_until(lambda: not obsray.events.sql(unfinished))


@pytest.mark.parametrize("use", ["a task", "an actor's call", "a stored object"])
def test_a_handler_at_any_point_may_call_and_wait(use, log):
    numbers, fresh = itertools.count(), Log.remote()
    answers = []

    def handler():
        answers.append(obsray.get([same.remote(7), log.add.remote(None), fresh.add.remote(next(numbers))])[0])

    for _ in at_each_point(lambda: USES[use](log), handler):
        pass
    assert set(answers) == {7}
    assert obsray.get(fresh.read.remote()) == list(range(len(answers)))


def test_finalizers_on_any_thread_may_call_wait_and_kill():
    closed = []

    class Client:
        def __init__(self):
            self.log, self.itself = Log.remote(), self

        def __del__(self):
            closed.append(obsray.get(self.log.add.remote("closed"), timeout=60))
            obsray.kill(self.log)

    def work():
        for _ in range(5):
            Client()
            ref = 0
            for _ in range(100):
                ref = same.remote(ref)
            assert obsray.get(ref, timeout=60) == 0

    before, killed = (
        gc.get_threshold(),
        len([each for each in events("actor.dead") if each.reason == "KILLED"]),
    )
    gc.set_threshold(10, 2, 1000)
    try:
        (other := threading.Thread(target=work)).start()
        work()
        other.join()
    finally:
        gc.set_threshold(*before)
    wait_until(lambda: gc.collect() is not None and closed == [1] * 10)
    wait_until(lambda: len([each for each in events("actor.dead") if each.reason == "KILLED"]) == killed + 10)
    wait_until(lambda: gc.get_threshold() == before)


def test_a_kill_from_inside_the_io_thread_is_queued(log):
    victim = Log.remote()
    obsray.get(victim.add.remote(1))
    # The task that returns this is the last to hold it, and the I/O thread drops that.
    weakref.finalize(same.remote(1), obsray.kill, victim)
    wait_until(lambda: [each for each in events("actor.dead") if each.entity_id == victim._actor_id.hex()])


def test_real_signals_whose_handler_raises_lose_no_lease_and_double_no_call(tmp_path):
    script = """
        import random, signal
        import obsray

        obsray.init("local", num_cpus=1)

        @obsray.remote(num_cpus=0)
        class Seen:
            numbers = []
            def add(self, number): self.numbers.append(number)
            def read(self): return self.numbers

        seen, one, number = Seen.remote(), obsray.remote(lambda: 1), 0
        obsray.get([one.remote(), seen.read.remote()])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0002, 0.002))
                for _ in range(100):
                    number += 1
                    obsray.get(seen.add.remote(number))
                    obsray.get(one.remote())
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                assert obsray.get(one.remote(), timeout=60) == 1
        numbers = obsray.get(seen.read.remote(), timeout=60)
        assert numbers == sorted(set(numbers)) != []
    """
    run_script(script, tmp_path, env={"OBSRAY_HOME": str(tmp_path / "home")})

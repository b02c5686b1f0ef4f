"""The sampler's decisions, and that a program cannot tell that it is sampled."""

import collections
import json
import random

import pytest

from obsray.telemetry.profiling.pace import SHORTEST, USUAL, Pace
from obsray.telemetry.profiling.samples import Place
from obsray.telemetry.profiling.shares import Shares, State
from tests.support.programs import run_script

COMPUTING, READY, WAITING = State


@pytest.mark.parametrize("seed", range(20))
def test_each_kind_of_time_goes_to_the_code_that_spent_it_however_finely_they_alternate(seed):
    rng, shares = random.Random(seed), Shares()
    scale = rng.choice([0.0001, 0.001, 0.1])
    cycle = [
        ("parse", COMPUTING),
        ("fetch", WAITING),
        ("fetch", READY),
        ("score", COMPUTING),
        ("rest", WAITING),
    ]
    cycle = [(name, state, rng.uniform(1, 3) * scale) for name, state in cycle]
    truth, found = collections.Counter(), collections.Counter()
    step, left = 0, cycle[0][2]
    for _ in range(1500):
        elapsed = remaining = rng.uniform(0.005, 0.015)
        spent = collections.Counter()
        while remaining:
            taken = min(left, remaining)
            spent[cycle[step][1]] += taken
            truth[cycle[step][:2]] += taken
            left, remaining = left - taken, remaining - taken
            if not left:
                step = (step + 1) % len(cycle)
                left = cycle[step][2]
        for share in shares.add(*cycle[step][:2], elapsed, spent[COMPUTING], spent[READY], elapsed):
            found[share.place, COMPUTING] += share.cpu
            found[share.place, WAITING] += share.waiting
            found["anywhere", READY] += share.runnable
    assert found.total() == pytest.approx(truth.total(), rel=0.02)
    for name, state, _ in cycle:
        if state is not READY:
            assert found[name, state] == pytest.approx(truth[name, state], abs=0.05 * truth.total())
    assert (
        found["fetch", COMPUTING] + found["parse", WAITING] + found["score", WAITING] < 0.04 * truth.total()
    )


def test_a_call_that_ends_an_idle_spell_is_not_charged_for_it():
    shares = Shares()
    shares.add("idle", WAITING, 0.01, 0, 0, 0.01)
    given = shares.add("call", WAITING, 2.0, 0, 0, 0.01)
    assert [(share.place, round(share.waiting, 3)) for share in given] == [("idle", 1.99), ("call", 0.01)]
    (on_a_new_thread,) = Shares().add("call", WAITING, 2.0, 0, 0, 0.01)
    assert on_a_new_thread.waiting == 0.01


@pytest.mark.parametrize("state", State)
def test_a_wait_in_c_code_that_keeps_the_gil_is_not_charged_to_the_sleep_before_it(state):
    shares, waited = Shares(), collections.Counter()
    shares.add("sleep", WAITING, 0.01, 0, 0, 0.01)
    for share in shares.add("in C", state, 3.05, 0.001, 0.01, 3.05, unmoved=3.0):
        waited[share.place] += share.waiting
    assert waited["in C"] > 2.95 and waited["sleep"] < 0.1


def test_c_code_that_computes_with_the_gil_is_not_charged_for_the_idle_spell_before_it():
    shares = Shares()
    shares.add("idle", WAITING, 0.01, 0, 0, 0.01)
    given = shares.add("in C", COMPUTING, 2.0, 0.5, 0.5, 1.0, unmoved=1.0)
    assert [(share.place, round(share.waiting, 3)) for share in given] == [("idle", 1.0), ("in C", 0)]


def paced(pace, samples, places, used_cpu=True, cost=50e-6, gil_wait=0.005, calls=0):
    for index in range(samples):
        pace.sampled(places(index), calls, used_cpu, gil_wait, False, cost)
    return pace.interval


def test_the_pace_slows_for_known_work_idleness_and_costly_samples():
    def long_task(_):
        return [Place(1, "main", "task", 0, "work")]

    assert paced(pace := Pace(), 10, long_task) == SHORTEST
    assert not pace.wants_prompt
    assert paced(pace, 2000, long_task) == USUAL
    assert paced(pace, 200, long_task, used_cpu=False) == 0.5
    assert paced(pace, 20, lambda _: [], used_cpu=False) == 2.0
    assert paced(Pace(), 100, long_task, cost=0.002) == pytest.approx(0.2, rel=0.05)


def test_captures_are_prompt_only_while_calls_are_short():
    paced(pace := Pace(), 5, lambda _: [], calls=10)
    assert pace.wants_prompt
    paced(pace, 1, lambda _: [Place(1, "main", "in C", 0, "work")], gil_wait=2.0)
    assert not pace.wants_prompt


def test_a_sampled_program_runs_as_it_would_have(tmp_path):
    """The sampler runs flat out here, and every capture is prompt."""
    program = """
        import cProfile, ctypes, gc, json, os, pstats, signal, socket, subprocess, sys, threading, time, types, weakref
        from obsray.telemetry.profiling import pace, sampler
        from obsray.telemetry.records import SampleRecord, Writer

        pace.SHORTEST = pace.USUAL = pace._LONGEST_WAITING = 0.0003
        pace._CPU_SHARE, pace.Pace.wants_prompt = 1.0, True
        records, seen = [], {}
        handlers = lambda: [repr(signal.getsignal(number)) for number in signal.valid_signals()]
        before = handlers()
        running = sampler.Sampler(types.SimpleNamespace(append=records.append, writer=Writer("w", "driver", "n", 1)))
        running.start()

        class Local:
            pass

        def holds_one():
            local, cycle = Local(), Local()
            cycle.itself = cycle
            for _ in range(100):
                pass
            return weakref.ref(local)

        seen["outlived its function"], until = 0, time.thread_time() + 0.4
        while time.thread_time() < until:
            seen["outlived its function"] += holds_one()() is not None
        seen["C sleeps cut short"] = sum(ctypes.CDLL(None).usleep(5000) for _ in range(20))

        woken, waker = socket.socketpair()
        woken.setblocking(False), waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno())
        seen["handlers changed"], ticks = handlers() != before, []
        seen["timers"] = [signal.getitimer(which)[0] for which in range(3)]
        signal.signal(signal.SIGPROF, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_PROF, 0.01)
        while not ticks:
            pass
        seen["signals"] = list(woken.recv(100)) == [signal.SIGPROF]

        gc.disable()
        time.sleep(0.02)
        seen["collector turned on"] = gc.isenabled()
        gc.enable()

        with cProfile.Profile() as profiler:
            for _ in range(2000):
                holds_one()
        seen["profiled calls"] = [row[:2] for key, row in pstats.Stats(profiler).stats.items() if key[2] == "holds_one"]

        sys.setswitchinterval(0.002)
        time.sleep(0.05)
        if not (child := os.fork()):
            os._exit(int(round(sys.getswitchinterval(), 5) != 0.002 or threading.active_count() != 1))
        seen["forked child differs"] = os.waitpid(child, 0)[1]
        status = subprocess.check_output(["cat", "/proc/self/status"], text=True)
        seen["signals blocked in a child"] = int(status.split("SigBlk:")[1].split()[0], 16)
        running.close()
        seen["switch interval"] = round(sys.getswitchinterval(), 5)
        seen["was sampled"] = any(isinstance(record, SampleRecord) for record in records)
        print(json.dumps(seen))
    """
    assert json.loads(run_script(program, tmp_path).stdout) == {
        "outlived its function": 0, "C sleeps cut short": 0, "handlers changed": False, "timers": [0, 0, 0],
        "signals": True, "collector turned on": False, "profiled calls": [[2000, 2000]], "forked child differs": 0,
        "signals blocked in a child": 0, "switch interval": 0.002, "was sampled": True,
    }  # fmt: skip

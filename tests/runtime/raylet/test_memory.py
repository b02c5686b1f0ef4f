"""Who is killed when memory is short. The cgroup's files are the test's; the processes and their use are real."""

import subprocess
import sys

import numpy as np
import pytest

import obsray
from obsray import exceptions
from obsray.runtime.raylet.memory_policy import Candidate, Pressure, choose_victim
from tests.support import leaks
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until

MIB, LIMIT = 1 << 20, 1 << 30
HOG = "import time; kept = b'x' * (250 << 20); print(flush=True); time.sleep(600)"


def working(name, mib, leased_at=0.0, retriable=False):
    return Candidate(name, mib * MIB, leased_at, retriable)


@pytest.mark.parametrize(
    ("candidates", "others", "grown", "victim"),
    [
        ([working("large", 5000), working("new", 60, 9, True)], 0, 0, "large"),
        ([working("precious", 2000, 9), working("retriable", 1900, 1, True)], 0, 0, "retriable"),
        ([working("busy", 2000, 9, True), working("idle", 1900, None)], 0, 0, "idle"),
        ([working("busy", 30), working("idle", 40, None)], 0, 0, "busy"),
        ([working("growing", 1000), working("small", 50, 9, True)], 6500, 900, "growing"),
        ([working("steady", 1000)], 6500, 0, None),
        ([working(str(number), 40) for number in range(30)], 6500, 1200, None),
    ],
)
def test_the_choice(candidates, others, grown, victim):
    chosen = choose_victim(candidates, Pressure(8000 * MIB, others * MIB, 3000 * MIB, grown * MIB))
    assert (chosen and chosen.worker_id) == victim


@pytest.fixture
def use(tmp_path, monkeypatch):
    def use(size):
        (tmp_path / "draft").write_text(str(size))
        (tmp_path / "draft").replace(tmp_path / "memory.current")

    (tmp_path / "memory.max").write_text(str(LIMIT))
    use(0)
    monkeypatch.setenv("OBSRAY_CGROUP_ROOT", str(tmp_path))
    obsray.init(num_cpus=2, object_store_memory=400 * MIB)
    return use


def start_hog():
    hog = subprocess.Popen([sys.executable, "-c", HOG], stdout=subprocess.PIPE, start_new_session=True)
    with hog.stdout:
        hog.stdout.readline()
    return hog


def test_the_worker_whose_child_is_large_is_killed_and_not_a_reader_of_the_store(use, tmp_path):
    gate = Gate(tmp_path)

    def parent():
        (tmp_path / "child").write_text(str(start_hog().pid))
        gate.wait()

    guilty = obsray.remote(max_retries=0)(parent).remote()
    gate.reached()
    reader = obsray.remote(lambda array: (int(array.sum()), gate.wait())[0])
    innocent = reader.remote(obsray.put(np.ones(350 * MIB, np.uint8)))
    gate.reached(2)
    use(LIMIT)
    with pytest.raises(exceptions.OutOfMemoryError, match=r"which used 2\d\d MiB with its child processes"):
        obsray.get(guilty)
    wait_until(lambda: leaks.is_gone(int((tmp_path / "child").read_text())))
    wait_until(lambda: events("node.warning"), what="the monitor to look again")
    gate.open()
    assert obsray.get(innocent) == 350 * MIB
    (death,) = [event.attributes for event in events("worker.dead") if event.reason == "OUT_OF_MEMORY"]
    assert (death["children"], death["memory_used"], death["memory_limit"]) == (1, LIMIT, LIMIT)
    assert death["largest"][0]["memory"] == death["memory"] > 250 * MIB > 2 * death["largest"][1]["memory"]


def test_no_worker_is_killed_for_another_process_and_that_one_is_named(use, tmp_path):
    gate = Gate(tmp_path)
    innocent = obsray.remote(max_retries=0)(lambda: gate.wait()).remote()
    gate.reached()
    hog = start_hog()
    try:
        (tmp_path / "cgroup.procs").write_text(f"{hog.pid}\n{gate.arrivals()[0]}\n")
        use(LIMIT)
        (warning,) = wait_until(lambda: [e for e in events("node.warning") if "memory_used" in e.attributes])
    finally:
        hog.kill()
        use(0)
        hog.wait()
    assert [each["pid"] for each in warning.attributes["largest"]] == [hog.pid]
    gate.open()
    obsray.get(innocent)

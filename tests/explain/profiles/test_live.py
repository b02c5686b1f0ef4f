"""What a running cluster says of its processes and its stored objects."""

import inspect
import os
import subprocess
import time

import numpy as np
import pytest

import obsray
from obsray.explain.evidence import Evidence
from obsray.explain.profiles import samples, usage
from tests.support.programs import cli_json, require_program, run_cli
from tests.support.waiting import wait_until

NVML = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
typedef struct { unsigned pid; unsigned long long used; unsigned instance, compute; } Process;
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, char **device) { *device = "Tesla T4"; return 0; }
int nvmlDeviceGetName(char *device, char *name, unsigned size) { strncpy(name, device, size); return 0; }
int nvmlDeviceGetUtilizationRates(char *device, unsigned *rates) { rates[0] = 75; return 0; }
int nvmlDeviceGetMemoryInfo(char *device, unsigned long long *sizes) { sizes[0] = 16000; sizes[2] = 5000; return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(char *device, unsigned *count, Process *found) {
    if (!found) return *count = 1, 7;
    FILE *file = fopen(getenv("GPU_USER"), "r");
    *count = file && fscanf(file, "%u", &found->pid) == 1;
    found->used = 4000;
    if (file) fclose(file);
    return 0;
}
"""
SIZE = 200_000


@pytest.fixture(scope="module", autouse=True)
def with_a_gpu(module_home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    compile_it = [require_program("cc"), "-shared", "-fPIC", "-xc", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(compile_it, input=NVML, text=True, check=True)
    (folder / "cpu.stat").write_text("nr_throttled 0\nthrottled_usec 0\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
        patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        patch.setenv("GPU_USER", str(folder / "user"))
        patch.setenv("OBSRAY_CGROUP_ROOT", str(folder))
        obsray.init(num_cpus=2, num_gpus=1)
        yield folder
        obsray.shutdown()


def evidence():
    return Evidence(obsray.events.open_history())


def line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


@obsray.remote
class Keeper:
    def keep(self, things):
        self.things = things

    def use_gpu(self):
        self.things = b"x" * 100_000_000
        with open(os.environ["GPU_USER"], "w") as file:
            file.write(str(os.getpid()))


def test_top_and_a_stuck_tasks_stack_show_while_it_runs(with_a_gpu):
    @obsray.remote
    def stuck():
        os.read(os.pipe()[0], 1)

    hog, waiting = Keeper.options(name="hog", num_gpus=1).remote(), stuck.remote()
    obsray.get(hog.use_gpu.remote())
    wait_until(lambda: [row.gpu_memory_bytes for row in obsray.top() if row.memory_bytes].count(4000))
    wait_until(lambda: all(row.memory_bytes for row in obsray.top()) and len(obsray.top()) == 3)
    rows = {row["entity"]: row for row in cli_json("top")}
    assert (rows["actor"]["label"], rows["actor"]["gpu"], rows["task"]["gpu"]) == ("hog", 0.75, None)
    assert rows["actor"]["memory_bytes"] > 100_000_000 > rows["task"]["memory_bytes"]
    assert (rows["task"]["label"], rows["task"]["cpus_reserved"], rows["driver"]["pid"]) == (
        "stuck",
        1,
        os.getpid(),
    )

    task_id = rows["task"]["entity_id"]
    seen = wait_until(
        lambda: [s for s in samples.sightings(evidence(), time.time_ns() - 3 * 10**9) if s.task_id == task_id]
    )
    assert (seen[-1].spent.stack[-1].function, seen[-1].spent.manner, seen[-1].in_obsray) == (
        "stuck",
        "waiting",
        False,
    )
    assert "It was last seen in `stuck` (test_live.py:" in obsray.why(waiting).summary

    (with_a_gpu / "cpu.stat").write_text("nr_throttled 9\nthrottled_usec 900000\n")
    wait_until(lambda: usage.processes(evidence(), 0, label="hog")[0].rate("throttled_seconds"))
    levels = wait_until(lambda: usage.points(evidence(), "obsray_gpu_memory_bytes"))
    assert {point.labels["state"]: point.level for point in levels} == {"used": 5000, "total": 16000}
    obsray.cancel(waiting, force=True)


def test_memory_names_the_line_and_follows_the_holders():
    made, here = [obsray.put(bytes(SIZE)) for _ in range(3)], line()

    def returns():
        return bytes(SIZE)

    def yields():
        yield bytes(SIZE)

    results = [obsray.remote(returns).remote(), *obsray.remote(yields).remote()]
    keeper = Keeper.options(name="keeper").remote()
    obsray.get([*results, keeper.keep.remote(made[:2])])

    def holders():
        site = next(site for site in obsray.memory() if site.call_site == here)
        return [(holder.entity, holder.objects, holder.owner) for holder in site.holders]

    wait_until(lambda: holders() == [("driver", 3, True), ("actor", 2, False)])
    rows = cli_json("memory")
    assert (rows[0]["call_site"], rows[0]["objects"], rows[0]["holders"][1]["label"]) == (here, 3, "keeper")
    assert 3 * SIZE <= rows[0]["bytes"] < 3.1 * SIZE
    lines = (returns.__code__.co_firstlineno, yields.__code__.co_firstlineno + 1)
    assert {row["call_site"] for row in rows[1:]} == {f"{__file__}:{number}" for number in lines}
    obsray.get(keeper.keep.remote(None))
    wait_until(lambda: holders() == [("driver", 3, True)])
    del made, results
    wait_until(lambda: not obsray.memory())
    assert "No object is stored" in run_cli("memory").stderr


def test_memory_shows_an_object_that_only_an_array_keeps_in_the_store():
    array, here = obsray.get(obsray.put(np.ones(SIZE))), line()

    def holders():
        sites = [site for site in obsray.memory() if site.call_site == here]
        return [(holder.entity, holder.owner) for site in sites for holder in site.holders]

    wait_until(lambda: holders() == [("driver", False)])
    del array
    wait_until(lambda: not holders())


def test_a_task_does_not_hold_what_an_earlier_task_of_its_worker_put():
    def task(puts):
        return [obsray.put(bytes(SIZE))] if puts else time.sleep(600)

    def holders():
        (site,) = obsray.memory()
        return {holder.entity for holder in site.holders}

    kept = obsray.get(obsray.remote(task).remote(True))
    later = [obsray.remote(num_cpus=1)(task).remote(False) for _ in range(2)]
    wait_until(lambda: len(evidence().running()) == 2 and len(obsray.memory()) == len(kept))
    assert holders() <= {"worker", "driver"}
    for each in later:
        obsray.cancel(each, force=True)

"""The memory and descriptors of the processes that live through a soak, and the size of its history."""

import contextlib
import os
import statistics
import time

import psutil

import obsray
from benchmarks.harness import print_table
from obsray.base import procfs

_PARTS = 10
_MEBIBYTES_ALLOWED = 4
_SHARE_ALLOWED = 0.15
_DESCRIPTORS_ALLOWED = 12
_BYTES_A_RECORD_ALLOWED = 200
_OPEN_BYTES_ALLOWED = 32 << 20
"""For the newest rows, which are not compressed yet."""


class Gauges:
    def __init__(self, stage, drivers):
        head = stage.nodes[0].info.supervisor_pid
        self._processes = {
            role: process for role, process in stage.daemons() if head in (process.pid, process.ppid())
        }
        lasting = stage.nodes[1].info.supervisor_pid
        self._processes |= {
            f"{role} of another node": process
            for role, process in stage.daemons("raylet", "relay")
            if process.ppid() == lasting
        }
        for name, driver in drivers.items():
            self._processes[name] = psutil.Process(driver.process.pid)
            self._processes |= {
                f"{name}'s {kind}": psutil.Process(pid) for kind, pid in driver.workers.items()
            }
        self._home, self._sizes = stage.home, []
        self._samples = {name: [] for name in self._processes}
        self._began = time.monotonic()

    def sample(self):
        for name, process in self._processes.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._samples[name].append((process.num_fds(), procfs.resident_bytes(process.pid) / 2**20))
        self._sizes.append(_bytes_in(self._home))

    def report(self):
        """Prints the median of each tenth of the soak. Yields what grew from its fourth tenth to its last."""
        minutes = (time.monotonic() - self._began) / 60
        header = [
            "MiB (descriptors) at minute",
            *(f"{minutes * (n + 1) / _PARTS:.3g}" for n in range(_PARTS)),
        ]
        rows = []
        for name, samples in self._samples.items():
            if not self._processes[name].is_running() or len(samples) < _PARTS:
                yield f"the {name} was not measured to the end"
                continue
            medians = [tuple(map(statistics.median, zip(*part, strict=True))) for part in _parts(samples)]
            rows.append([name, *(f"{memory:.0f} ({count:.0f})" for count, memory in medians)])
            (warm_count, warm), (last_count, last) = medians[3], medians[-1]
            if last - warm > max(_MEBIBYTES_ALLOWED, warm * _SHARE_ALLOWED):
                yield f"the {name} grew from {warm:.0f} to {last:.0f} MiB"
            if last_count - warm_count > _DESCRIPTORS_ALLOWED:
                yield f"the {name} went from {warm_count:.0f} to {last_count:.0f} descriptors"
        sizes = [min(part, default=0) for part in _parts(self._sizes)]
        print_table(header, [*rows, ["history and journals", *(f"{size / 2**20:.0f}" for size in sizes)]])
        records = obsray.events.open_history().audit()["stored"] * (_PARTS - 4) / _PARTS
        each = (sizes[-1] - sizes[3]) / records
        print(f"Since the fourth tenth, the home has grown by {each:.0f} bytes for each record.")
        if sizes[-1] - sizes[3] > _OPEN_BYTES_ALLOWED + records * _BYTES_A_RECORD_ALLOWED:
            yield f"the home grew by {each:.0f} bytes for each record"


def _parts(samples):
    return [samples[len(samples) * n // _PARTS : len(samples) * (n + 1) // _PARTS] for n in range(_PARTS)]


def _bytes_in(home):
    """On the disk, without the objects that were spilled."""
    total = 0
    for folder, folders, names in os.walk(home):
        folders[:] = set(folders) - {"spill"}
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(folder, name)).st_blocks * 512
    return total

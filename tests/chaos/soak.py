"""The memory and descriptors of the daemons that live through a soak."""

import contextlib
import statistics
import time

import psutil

from benchmarks.harness import print_table
from obsray.base import system

_PARTS = 10
_MEBIBYTES_ALLOWED = 4
_SHARE_ALLOWED = 0.15
_DESCRIPTORS_ALLOWED = 12


class Gauges:
    def __init__(self, stage):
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
        self._samples = {name: [] for name in self._processes}
        self._began = time.monotonic()

    def sample(self):
        for name, process in self._processes.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._samples[name].append((process.num_fds(), system.resident_bytes(process.pid) / 2**20))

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
            parts = [
                samples[len(samples) * n // _PARTS : len(samples) * (n + 1) // _PARTS] for n in range(_PARTS)
            ]
            medians = [tuple(map(statistics.median, zip(*part, strict=True))) for part in parts]
            rows.append([name, *(f"{memory:.0f} ({count:.0f})" for count, memory in medians)])
            (warm_count, warm), (last_count, last) = medians[3], medians[-1]
            if last - warm > max(_MEBIBYTES_ALLOWED, warm * _SHARE_ALLOWED):
                yield f"the {name} grew from {warm:.0f} to {last:.0f} MiB"
            if last_count - warm_count > _DESCRIPTORS_ALLOWED:
                yield f"the {name} went from {warm_count:.0f} to {last_count:.0f} descriptors"
        print_table(header, rows)

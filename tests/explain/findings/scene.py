"""Made-up windows: a story that also has usage, samples and stored metrics."""

import json

from obsray.explain.findings import detecting
from obsray.explain.findings.window import Window
from obsray.telemetry.profiling.frames import stack_id
from obsray.telemetry.records import Frame, MetricRow, SampleRecord, StackRecord, UsageRecord
from tests.explain.story import JOB, NODE, Story

MIB = 1 << 20
CALLER = Frame("execute", "obsray/runtime/executor/calls.py", 1, 1, "obsray")
FETCH = Frame("fetch", "/app/etl.py", 41, 40, "user")
GET = Frame("get", "obsray/api/calls.py", 1, 1, "obsray")
IMPORT = Frame("_find_and_load", "<frozen importlib._bootstrap>", 1, 1, "python")


class Scene(Story):
    """Figures are written for the seconds that have just passed."""

    def __init__(self):
        super().__init__()
        self.node(CPU=2)
        self._pids = iter(range(100, 10_000))

    def _moments(self, seconds, every=1):
        return [(at, self.now - (seconds - at) * 10**9) for at in range(every, seconds + 1, every)]

    def process(self, label, seconds=30, task=None, actor=None, **columns):
        """A column may be a function of the second. Returns the worker's id."""
        worker, pid = (task or actor or self.new_id())[:16], next(self._pids)
        columns = {"cpu_seconds": 0.0, "memory_bytes": 50 * MIB, "running": int(bool(task)), **columns}
        for at, time in self._moments(seconds):
            figures = {name: value(at) if callable(value) else value for name, value in columns.items()}
            role = figures.pop("role", "actor" if actor else "worker")
            self._write(
                UsageRecord(time, pid, role, JOB, worker, actor, label, task, 0, seconds=1.0, **figures)
            )
        return worker

    def sample(self, task, stack=(CALLER, FETCH), seconds=30, cpu=0.0, waiting=1.0, stuck=False, **who):
        key, who = stack_id(list(stack)), {"thread": "MainThread", "worker_id": task and task[:16], **who}
        self._write(StackRecord(self.now, key, list(stack)))
        for at, time in self._moments(seconds):
            still = float(at) if stuck else None
            self._write(
                SampleRecord(
                    time, 1.0, cpu, waiting, key, task_id=task, attempt=0, stuck_seconds=still, **who
                )
            )

    def gauge(self, name, level, seconds=30, **labels):
        for at, time in self._moments(seconds, 5):
            self._write(
                MetricRow(time, name, json.dumps(labels), level=level(at) if callable(level) else level)
            )

    def node_gauge(self, name, level, **labels):
        self.gauge(name, level, node_id=NODE, **labels)

    def histogram(self, name, count, each, seconds=15, **labels):
        """`count` observations of `each` in every five seconds."""
        for _, time in self._moments(seconds, 5):
            self._write(MetricRow(time, name, json.dumps(labels), count * each, count))

    def peer(self, label, seconds, node_id=NODE, cpu=0.0, **attributes):
        figures = {"run_seconds": seconds, "cpu_seconds": cpu, **attributes}
        task = self.new_id()
        self.add(
            "task.finished",
            task,
            label=label,
            attempt=0,
            node_id=node_id,
            worker_id="ab" * 8,
            attributes=figures,
        )

    def results(self):
        window = Window(self.evidence())
        return [detector.run(window) for detector in detecting.detectors()]

    def findings(self):
        return detecting.combined([finding for findings, _ in self.results() for finding in findings])

    def remarks(self):
        return " ".join(remark for _, remarks in self.results() for remark in remarks)

    def only(self, reason):
        found = self.findings()
        assert [finding.reason for finding in found] == [reason], found
        return found[0]

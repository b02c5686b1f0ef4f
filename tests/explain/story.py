"""A history that is written by hand, event by event, into a real store."""

import itertools
import shutil
import tempfile
import weakref
from pathlib import Path

from obsray.explain import subjects, survey
from obsray.explain.evidence import Evidence
from obsray.history.readers.history import History
from obsray.history.store.files import Folder
from obsray.history.writing.pipeline import Pipeline
from obsray.telemetry import catalogue
from obsray.telemetry.records import EventRecord, LogRecord, UsageRecord, Writer

JOB, NODE, DRIVER = "0b000001", "40de000000000001", "d41fe40000000001"


class Story:
    """A running cluster. Each event comes a microsecond after the last; `wait` lets more time pass."""

    def __init__(self):
        self.now = 1_800_000_000 * 10**9
        self.path = Path(tempfile.mkdtemp(prefix="story-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        self._pipeline = Pipeline(Folder(self.path), "story", lambda: self.now)
        self._writer = Writer(DRIVER, "driver", NODE, 1, JOB)
        self._written = 0
        self._ids = itertools.count(1)

    def new_id(self):
        return f"{next(self._ids) * 0x9E3779B97F4A7C15F39CC0605CEDC835 % (1 << 128):032x}"

    def add(self, name, entity_id, **fields):
        """Returns the event's id, for a later `caused_by`."""
        catalogue.require(name)
        return self._write(EventRecord(self.now, name, entity_id, **fields))

    def use(self, **fields):
        """A row of the table `usage` that ends now."""
        self._write(UsageRecord(self.now, 7, job_id=JOB, **fields))

    def print(self, line, stream="stdout", **fields):
        self._write(LogRecord(self.now, line, stream, **fields))

    def _write(self, record):
        self._pipeline.incoming.submit(self._writer, [record])
        self._written += 1
        self.now += 1000
        return f"{DRIVER}:{self._written}"

    def wait(self, seconds):
        self.now += int(seconds * 10**9)

    def snapshot(self):
        self._pipeline.commit()
        return self._pipeline.store.snapshot

    def history(self):
        return History(self.snapshot())

    def evidence(self):
        return Evidence(self.history(), self.now)

    def why(self, subject=None):
        evidence = self.evidence()
        return survey.survey(evidence) if subject is None else subjects.explain(subject, evidence)

    def node(self, node_id=NODE, **resources):
        self.add("node.alive", node_id, label="host", node_id=node_id, attributes={"resources": resources})
        return node_id

    def actor(self, label, resources=None, node_id=NODE, alive=True, **attributes):
        actor = self.new_id()
        attributes = {"version": 1, "resources": resources or {}, "max_concurrency": 1, **attributes}
        self.add("actor.pending", actor, label=label, attributes=attributes)
        if alive:
            self.add("actor.alive", actor, label=label, node_id=node_id, attributes={"version": 3, "pid": 7})
        return actor

    def submit(self, label, **attributes):
        task = self.new_id()
        self.add("task.submitted", task, label=label, attempt=0, attributes=attributes)
        if attributes.get("arguments"):
            lacking = {"arguments": attributes["arguments"]}
            self.add("task.waiting", task, label=label, attempt=0, reason="DEPENDENCY", attributes=lacking)
        return task

    def run(self, label, node_id=NODE, worker_id=None, **attributes):
        task = self.submit(label, **attributes)
        self.add(
            "task.running", task, label=label, attempt=0, node_id=node_id, worker_id=worker_id or task[:16]
        )
        return task

    def block(self, task, *targets, **attributes):
        attributes = {"targets": list(targets), "needed": len(targets), "total": len(targets), **attributes}
        self.add("task.blocked", task, attempt=0, worker_id=task[:16], attributes=attributes)

    def queued(self, label, reason, resources, tasks=1, **attributes):
        """A task whose queue has recorded why it waits."""
        queue = self.new_id()[:16]
        task, *_ = (self.submit(label, queue=queue, resources=resources) for _ in range(tasks))
        attributes = {"version": 1, "resources": resources, "tasks": 1, **attributes}
        self.add("queue.waiting", queue, label=label, reason=reason, attributes=attributes)
        return task

    def finish(self, label, seconds, waited=0, worker_id="ab" * 8, **attributes):
        """A task that is submitted now, waits for resources, runs and returns."""
        times = {"submitted": self.now}
        task = self.submit(label, **attributes)
        self.wait(waited)
        times["sent"] = times["started"] = self.now
        self.add("task.running", task, label=label, attempt=0, worker_id=worker_id)
        self.wait(seconds)
        times["ended"] = self.now
        self.add(
            "task.finished",
            task,
            label=label,
            attempt=0,
            worker_id=worker_id,
            attributes={**attributes, **times},
        )
        return task

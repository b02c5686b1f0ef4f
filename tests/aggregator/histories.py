"""Clusters made of journals alone, written as the runtime writes them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import msgspec

from obsray.base import ids, layout, procfs
from obsray.base.daemon import DaemonConfig, module_of
from obsray.base.layout import ClusterFolder, ClusterInfo, HeadInfo, NodeInfo
from obsray.history.readers.history import History
from obsray.telemetry.journal import Journal
from obsray.telemetry.records import EventRecord, LogRecord, Writer
from tests.support.ports import free_port


class Author:
    """One process's journal."""

    def __init__(self, cluster, source, node_id, job_id):
        self.id = ids.random_id()
        self.node_id = node_id
        own = self.id if source in ("driver", "worker") else None
        self.folder = layout.make_private(cluster.folder.journals(node_id))
        self.journal = Journal(self.folder, Writer(self.id, source, node_id, os.getpid(), job_id, own))
        self._now = cluster.now
        self._task_ids = ids.TaskIds()

    def event(self, name, entity_id, label=None, **fields):
        """Returns the event's id."""
        return self.journal.append_named(EventRecord(self._now(), name, entity_id, label, **fields))

    def log(self, body, stream="stdout", **fields):
        self.journal.append(LogRecord(self._now(), body, stream, **fields))

    def task(
        self, worker, label="work", until="task.finished", task_id=None, attempt=0, queue="q1", **ending
    ):
        """An attempt that this owner submits, up to and including the event `until`."""
        task_id, submitted = task_id or self._task_ids.next(), self._now()
        attributes = {"resources": {"CPU": 1.0}, "queue": queue}
        self.journal.append(
            EventRecord(submitted, "task.submitted", task_id, label, attempt, attributes=attributes)
        )
        if until != "task.submitted":
            started = self._now()
            worker.journal.append(EventRecord(started, "task.running", task_id, label, attempt))
        if until not in ("task.submitted", "task.running"):
            times = {"submitted": submitted, "started": started, "ended": self._now()}
            self.journal.append(
                EventRecord(
                    self._now(), until, task_id, label, attempt, None, worker.node_id, worker.id, task_id,
                    ids.span_id(task_id, attempt), times | ending.pop("attributes", {}), **ending,
                )
            )  # fmt: skip
        return task_id

    def die(self):
        self.journal.abandon()

    def segments(self):
        return sorted(self.folder.glob(f"{self.id}.*.seg"))


class Paper:
    """A cluster with a head, a job, its driver and one worker, none of which is a process."""

    def __init__(self, home, now=time.time_ns):
        self.now = now
        self.id, self.node_id, self.job_id = ids.random_id(), ids.random_id(), ids.random_id(4)
        self.folder = ClusterFolder(layout.make_private(home / self.id))
        layout.write_json(self.folder.history / "cluster.json", ClusterInfo(self.id, now(), "0"))
        self.authors, self.daemons = [], []
        self.token, self.head, self._listener = ids.random_id(16), None, None
        self.gcs = self.author("gcs", job_id=None)
        self.raylet = self.author("raylet", job_id=None)
        self.gcs.event("node.alive", self.node_id, "head", node_id=self.node_id, attributes={"head": True})
        self.gcs.event("job.running", self.job_id, "main.py", job_id=self.job_id)
        self.driver = self.author("driver")
        self.worker = self.add_worker()

    def author(self, source, node_id=None, job_id=""):
        author = Author(self, source, node_id or self.node_id, self.job_id if job_id == "" else job_id)
        self.authors.append(author)
        return author

    def add_node(self):
        node_id = ids.random_id()
        self.gcs.event("node.alive", node_id, "other", node_id=node_id, attributes={"head": False})
        return node_id

    def add_worker(self, node_id=None):
        worker = self.author("worker", node_id)
        self.raylet.event("worker.alive", worker.id, node_id=worker.node_id, worker_id=worker.id)
        return worker

    def task(self, *args, **options):
        return self.driver.task(self.worker, *args, **options)

    def shut_down(self):
        self.gcs.event("job.succeeded", self.job_id, "main.py", job_id=self.job_id)
        self.raylet.event("worker.dead", self.worker.id, reason="SHUTDOWN", worker_id=self.worker.id)
        self.gcs.event("node.dead", self.node_id, "head", node_id=self.node_id, reason="SHUTDOWN")
        for author in self.authors:
            author.journal.close()
        self._stop_daemons(signal.SIGTERM)
        return self

    def crash(self):
        self._stop_daemons(signal.SIGKILL)
        for author in self.authors:
            author.die()
        return self

    def history(self):
        return History.open(self.folder)

    def announce(self):
        """Look like a running cluster, with this process as its supervisor."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.head = HeadInfo(
            self.id, self.node_id, "127.0.0.1:1", f"127.0.0.1:{free_port()}", url, f"{url}/metrics"
        )
        node = NodeInfo(self.node_id, self.head, "", os.getpid(), procfs.birth_of(os.getpid()), [], False)
        layout.write_json(layout.make_private(self.folder.node(self.node_id)) / "node.json", node)
        layout.write_json(self.folder.private / "head.json", self.head)
        (self.folder.private / "token").write_text(self.token)

    def start_daemon(self, role="aggregator", node_id=None, folder=None, env=None, **options):
        if self.head is None:
            self.announce()
        fd = self._listener.fileno() if role == "aggregator" else None
        folder = folder or self.folder
        layout.make_private(folder.node(node_id or self.node_id))
        config = DaemonConfig(str(folder.history), node_id or self.node_id, self.head, self.token, fd)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            process = subprocess.Popen(
                [sys.executable, "-m", module_of(role)], stdin=subprocess.PIPE,
                pass_fds=[fd] if fd else [], env={**os.environ, **(env or {})}, **options,
            )  # fmt: skip
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        with process.stdin:
            process.stdin.write(msgspec.json.encode(config))
        self.daemons.append(process)
        return process

    def _stop_daemons(self, number):
        while self.daemons:
            process = self.daemons.pop()
            if process.poll() is None:
                process.send_signal(number)
                assert process.wait(90) == (0 if number == signal.SIGTERM else -number)
        if self._listener is not None:
            self._listener.close()
            with contextlib.suppress(FileNotFoundError):
                (self.folder.node(self.node_id) / "node.json").unlink()

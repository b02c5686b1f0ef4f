"""Machines that run nodes by `obsray start`, and a PostgreSQL server for their heads."""

import contextlib
import glob
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from obsray.base import layout
from tests.support import leaks
from tests.support.ports import free_port
from tests.support.programs import missing, require_module, run_cli
from tests.support.waiting import wait_until

PASSWORD = "open-sesame-7319"
TOKEN = "the-token-of-these-tests"


class Database:
    """A real server on a TCP port, which asks for a password."""

    def __init__(self, folder, synced=False):
        initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
        self._programs = os.path.dirname(initdb or missing("PostgreSQL"))
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._synced = synced
        self._folder, self.port, self._made = folder, free_port(), 0
        self.url = self.url_of("postgres")
        if self._user:
            shutil.chown(folder, self._user)
        Path(folder, "password").write_text(PASSWORD)
        self._run(
            "initdb", "--no-sync", "--auth=scram-sha-256", "--username=test", f"--pwfile={folder}/password"
        )

    def url_of(self, name, port=None):
        return f"postgresql://test:{PASSWORD}@127.0.0.1:{port or self.port}/{name}"

    def fresh(self):
        """Point `url` at a new, empty database."""
        import psycopg

        self._made += 1
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE cluster{self._made}")
        self.url = self.url_of(f"cluster{self._made}")
        return self.url

    def start(self):
        options = f"-c fsync={self._synced} -h 127.0.0.1 -p {self.port} -k {self._folder}"
        self._run("pg_ctl", "-l", f"{self._folder}/log", "-o", options, "--wait", "start")

    def stop(self):
        if Path(self._folder, "data", "postmaster.pid").exists():
            self._run("pg_ctl", "--mode=immediate", "--wait", "stop")

    def _run(self, program, *args):
        command = [f"{self._programs}/{program}", "-D", f"{self._folder}/data", *args]
        env = {name: value for name, value in os.environ.items() if name != leaks.MARK}  # It outlives a test.
        subprocess.run(
            command, user=self._user, cwd=self._folder, env=env, check=True, stdout=subprocess.DEVNULL
        )


@contextlib.contextmanager
def running_database(synced=False):
    require_module("psycopg")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server = Database(folder, synced)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="module")
def database():
    """Call `fresh` in each test."""
    with running_database() as server:
        yield server


class Wire:
    """Carries connections to a port, until it is `cut`. From then on it swallows them, as a dead network does."""

    def __init__(self, port):
        self.cut = False
        self.lose_answer_to = None
        """Bytes. The first connection that sends them is broken once the server has answered."""
        self._target, self._sockets, self._threads = port, [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._spawn(self._accept)

    def close(self):
        for sock in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for sock in (self._listener, *self._sockets):
            sock.close()

    def _spawn(self, *call):
        self._threads.append(threading.Thread(target=call[0], args=call[1:], daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends, doomed = (
                    (self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))),
                    [],
                )
                self._sockets += ends
                self._spawn(self._copy, *ends, doomed)
                self._spawn(self._copy, *reversed(ends), doomed)

    def _copy(self, source, sink, doomed):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not doomed:
                if self.lose_answer_to and self.lose_answer_to in data:
                    self.lose_answer_to = None
                    doomed.append(True)
                if not self.cut:
                    sink.sendall(data)
            if not self.cut:
                sink.shutdown(socket.SHUT_RDWR)


class Machine:
    """One node that `obsray start` began. Machines with the same `home` are one machine."""

    def __init__(self, home, **variables):
        self.home = Path(home)
        self.env = {"OBSRAY_HOME": str(home), "OBSRAY_TOKEN": TOKEN, **variables}
        self._pid = None
        self._paused = []

    def cli(self, *args, **options):
        return run_cli(*args, env=self.env, **options)

    def json(self, *args):
        return [json.loads(line) for line in self.cli(*args, "--format", "json").stdout.splitlines()]

    def start(self, *args, cpus=1):
        """Returns what the command printed."""
        before = {node.supervisor_pid for node in layout.running_nodes(self.home)}
        sizes = () if "--resume" in args else ("--num-cpus", cpus, "--object-store-memory", "50MiB")
        said = self.cli("start", *args, *sizes).stdout
        (self._pid,) = {node.supervisor_pid for node in layout.running_nodes(self.home)} - before
        self.address = self.node.standby or self.node.head.address
        return said

    def start_head(self, *args, **options):
        return self.start("--head", "--port", free_port(), "--dashboard-port", free_port(), *args, **options)

    @property
    def node(self):
        """`None` once it has ended."""
        return next(
            (node for node in layout.running_nodes(self.home) if node.supervisor_pid == self._pid), None
        )

    def pid_of(self, role):
        return next(each.pid for each in self.node.processes if each.role == role)

    def processes(self):
        with contextlib.suppress(psutil.Error):
            if self.node:
                return [supervisor := psutil.Process(self._pid), *supervisor.children(recursive=True)]
        return []

    def pause(self):
        for _ in range(2):  # The second time, for a child that was being forked.
            self._paused = self.processes() or self._paused
            self._signal(signal.SIGSTOP)

    def wake(self):
        self._signal(signal.SIGCONT)

    def kill(self):
        """As a loss of power does: no process sees another end."""
        self.pause()
        self._signal(signal.SIGKILL)
        wait_until(self.has_ended)

    def has_ended(self):
        """Whether the supervisor has gone, and every process that it had when it was last paused."""

        def is_gone(process):
            with contextlib.suppress(psutil.Error):
                return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
            return True

        return self.node is None and all(map(is_gone, self._paused))

    def wipe(self):
        shutil.rmtree(self.home)

    def _signal(self, number):
        for process in self._paused:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


@pytest.fixture
def machines(tmp_path):
    """`machines(name)` makes a `Machine` whose home has that name. All are killed after the test."""
    made = []

    def make(name, **variables):
        made.append(Machine(tmp_path / name, **variables))
        return made[-1]

    yield make
    for machine in made:
        machine.kill()

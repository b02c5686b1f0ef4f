"""Starting worker processes: building their runtime environments, and talking to the fork server."""

import contextlib
import errno
import functools
import os
import socket
import threading
from collections import deque
from collections.abc import Callable, Sized
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from obsray.base import system
from obsray.runtime.raylet.worker_process import WorkerProcess
from obsray.telemetry import secrets
from obsray.wire import messages
from obsray.wire.gcs_kv import GcsKeyValue
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Failure
from obsray.wire.messages.leases import Exited, Spawn, Spawned, WorkerConfig

if TYPE_CHECKING:
    from obsray.runtime.environments.builder import Builder, Launch

_FORKS_AT_ONCE = 8
_SPARE_DESCRIPTORS = 16
"""No worker starts unless so many are left: for its pipes, and for the node to go on working."""

OnBuilt = Callable[[Failure | None], None]


class Launcher:
    """The workers that wait for an environment or a fork. Builds have threads; the rest is the raylet's loop's."""

    def __init__(self, loop: Loop, fork_server: socket.socket, node_folder: Path, kv: GcsKeyValue) -> None:
        self.on_news: Callable[[Spawned | Exited | None], None] = lambda _: None
        """`None` means that the fork server has gone."""
        self.starting: Sized = ()
        """The workers that have yet to connect."""
        self._loop = loop
        self._socket = fork_server
        self._node_folder = node_folder
        self._kv = kv
        self._builder: Builder | None = None
        self._builder_lock = threading.Lock()
        self._queued: deque[tuple[WorkerProcess, WorkerConfig, Launch | None, OnBuilt]] = deque()
        self._forking = 0
        loop.watch(fork_server.fileno(), self._read)

    def launch(self, worker: WorkerProcess, config: WorkerConfig, on_built: OnBuilt) -> None:
        """`on_built` gets `None` once the environment is there, and the reason if no process can start."""

        def built(launch: "Launch | None") -> None:
            on_built(None)
            self._queued.append((worker, config, launch, on_built))
            self._spawn_queued()

        def build() -> None:
            try:
                self._loop.soon(built, self._get_builder().acquire(worker.env, worker.job.job_id))
            except Exception as error:
                cause = getattr(error, "event_id", None)
                self._loop.soon(on_built, Failure("RUNTIME_ENV", str(error) or repr(error), cause))

        if not worker.env:
            built(None)
        elif not _in_a_thread(build):
            self._loop.soon(
                on_built, Failure("RUNTIME_ENV", "the node cannot start another thread to build it")
            )

    def release(self, worker: WorkerProcess) -> None:
        def release(builder: "Builder") -> None:
            with contextlib.suppress(OSError):  # The environment stays in the cache.
                builder.release(worker.env)

        if worker.env and self._builder is not None:
            _in_a_thread(functools.partial(release, self._builder))

    def close(self) -> None:
        if self._builder is not None:
            self._builder.close()

    def _get_builder(self) -> "Builder":
        with self._builder_lock:
            if self._builder is None:
                from obsray.runtime.environments.builder import Builder

                self._builder = Builder(self._node_folder, self._kv)
            return self._builder

    def _spawn_queued(self) -> None:
        while self._queued and self._forking < _FORKS_AT_ONCE:
            worker, config, launch, on_built = self._queued.popleft()
            spawn = Spawn(worker.worker_id, launch.python if launch else None)
            env_vars = dict(launch.env_vars) if launch else {}
            if launch is not None:
                secrets.record(env_vars, config.token)
                config.sys_path, config.cwd = launch.sys_path, launch.cwd
            if config.gpu_ids:
                env_vars["CUDA_VISIBLE_DEVICES"] = ",".join(config.gpu_ids)
            config.env_vars = env_vars
            fds: list[int] = []
            try:
                system.check_descriptors(_SPARE_DESCRIPTORS + len(self.starting) - len(self._queued))
                fds.append(system.file_holding(msgspec.msgpack.encode(config)))
                for stream in ("stdout", "stderr"):
                    fds.append(worker.output.open_pipe(stream))
                socket.send_fds(self._socket, [messages.encode(spawn)], fds)
                self._forking += 1
            except OSError as error:
                self.release(worker)
                self._loop.soon(on_built, _why_not(error))
            finally:
                for fd in fds:
                    os.close(fd)

    def _read(self, mask: int) -> None:
        try:
            data = self._socket.recv(4096)
        except OSError:
            data = b""
        if not data:
            self._loop.unwatch(self._socket.fileno())
            self.on_news(None)
            return
        news = messages.decode(data)
        assert isinstance(news, Spawned | Exited)
        self.on_news(news)
        if isinstance(news, Spawned):
            self._forking -= 1
            self._spawn_queued()


def _in_a_thread(work: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=work, name="runtime-env", daemon=True).start()
    except RuntimeError:
        return False
    return True


def _why_not(error: OSError) -> Failure:
    if error.errno != errno.EMFILE:
        return Failure("WORKER_DIED", f"the raylet could not start a process: {error}")
    return Failure(
        "OUT_OF_DESCRIPTORS",
        f"too many open files: the raylet is at its hard limit of {system.descriptor_limit():,} descriptors, and "
        "each worker takes three. Raise the limit (`ulimit -Hn`, `LimitNOFILE`), or use fewer actors on this node",
    )

"""Starting worker processes: building their runtime environments, and talking to the fork server."""

import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from obsray.common import system
from obsray.raylet.worker_process import WorkerProcess
from obsray.transport import messages
from obsray.transport.loop import Loop
from obsray.transport.messages.base import Failure
from obsray.transport.messages.leases import Exited, Spawn, Spawned, WorkerConfig

if TYPE_CHECKING:
    from obsray.runtime_env.builder import Builder, Launch
    from obsray.runtime_env.store import KeyValue

_FORKS_AT_ONCE = 8


class Launcher:
    def __init__(self, loop: Loop, fork_server: socket.socket, node_folder: Path, kv: "KeyValue") -> None:
        self.on_news: Callable[[Spawned | Exited | None], None] = lambda _: None
        """`None` means that the fork server has gone."""
        self._loop = loop
        self._socket = fork_server
        self._node_folder = node_folder
        self._kv = kv
        self._builder: Builder | None = None
        self._builder_lock = threading.Lock()
        self._queued: deque[tuple[WorkerProcess, WorkerConfig, Launch | None]] = deque()
        self._forking = 0
        loop.watch(fork_server.fileno(), self._read)

    def launch(
        self, worker: WorkerProcess, config: WorkerConfig, on_built: Callable[[Failure | None], None]
    ) -> None:
        """`on_built` gets the reason if the environment could not be built, and then no process starts."""

        def built(launch: "Launch | None") -> None:
            on_built(None)
            self._queued.append((worker, config, launch))
            self._spawn_queued()

        def build() -> None:
            try:
                self._loop.soon(built, self._get_builder().acquire(worker.env, worker.job.job_id))
            except Exception as error:
                cause = getattr(error, "event_id", None)
                self._loop.soon(on_built, Failure("RUNTIME_ENV", str(error) or repr(error), cause))

        if worker.env:
            threading.Thread(target=build, name="runtime-env", daemon=True).start()
        else:
            built(None)

    def release(self, worker: WorkerProcess) -> None:
        if worker.env and self._builder is not None:
            threading.Thread(target=self._builder.release, args=(worker.env,), daemon=True).start()

    def close(self) -> None:
        if self._builder is not None:
            self._builder.close()

    def _get_builder(self) -> "Builder":
        with self._builder_lock:
            if self._builder is None:
                from obsray.runtime_env.builder import Builder

                self._builder = Builder(self._node_folder, self._kv)
            return self._builder

    def _spawn_queued(self) -> None:
        while self._queued and self._forking < _FORKS_AT_ONCE:
            worker, config, launch = self._queued.popleft()
            spawn = Spawn(worker.worker_id, launch.python if launch else None)
            env_vars = dict(launch.env_vars) if launch else {}
            if launch is not None:
                config.sys_path, config.cwd = launch.sys_path, launch.cwd
            if config.gpu_ids:
                env_vars["CUDA_VISIBLE_DEVICES"] = ",".join(config.gpu_ids)
            config.env_vars = env_vars
            fds = [system.file_holding(msgspec.msgpack.encode(config))]
            try:
                fds += [worker.output.open_pipe("stdout"), worker.output.open_pipe("stderr")]
                socket.send_fds(self._socket, [messages.encode(spawn)], fds)
                self._forking += 1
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

"""Each machine is one host of the list. Which are in use is written down, for the next autoscaler."""

import contextlib
import functools
import itertools
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from obsray.autoscaler.config import ClusterConfig, NodeType
from obsray.autoscaler.machines import Machine, ProviderError, node_options
from obsray.autoscaler.providers.ssh import shell
from obsray.base.daemon import DaemonConfig
from obsray.wire.head_files import HeadFile

KEY_FILE = "ssh_key"
"""`obsray up` leaves the key beside the head's copy of the cluster file."""


class _InUse(msgspec.Struct):
    """What is written down about a host that runs a node."""

    kind: str
    host: str


class SshProvider:
    """Starts and stops nodes on the hosts of the cluster file."""

    def __init__(self, config: ClusterConfig, daemon: DaemonConfig) -> None:
        key = Path(daemon.daemons.get("autoscaler", "")).with_name(KEY_FILE)
        auth = msgspec.structs.replace(config.auth, private_key=str(key)) if key.exists() else config.auth
        self._config = config
        self._daemon = daemon
        self._shell = shell.Shell(auth, config.launch_timeout)
        self._record = HeadFile(daemon, "hosts.json")
        self._last_tried: dict[str, int] = {}
        self._turns = itertools.count(1)
        self._lock = threading.Lock()

    @functools.cached_property
    def _in_use(self) -> dict[str, _InUse]:
        try:
            return self._record.read(dict[str, _InUse]) or {}
        except OSError as error:
            raise ProviderError(f"cannot read which hosts are in use: {error}") from None

    def machines(self) -> list[Machine]:
        with self._lock:
            return [Machine(machine_id, used.kind) for machine_id, used in self._in_use.items()]

    def launch(self, machine_id: str, kind: NodeType) -> None:
        host = self._take(machine_id, kind)
        for remote, local in self._config.file_mounts.items():
            on_head = Path(remote).expanduser() if remote.startswith(("~", "/")) else Path.home() / remote
            self._shell.copy(
                host, str(on_head) if on_head.exists() else local, remote, self._config.mount_excludes
            )
        options = [
            f"--address={self._daemon.head.addresses}",
            f"--host={host}",
            *node_options(kind, machine_id),
        ]
        self._run(host, shell.start(kind.setup_commands, self._daemon.token, shlex.join(options)))

    def terminate(self, machine_id: str) -> None:
        if used := self._in_use.get(machine_id):
            # A host that cannot be reached is given back all the same: a launch there stops what is left.
            with contextlib.suppress(ProviderError):
                self._run(used.host, shell.stop())
            with self._lock:
                self._in_use.pop(machine_id, None)
                self._record.write(self._in_use)

    def close(self) -> None:
        self._shell.close()
        with ThreadPoolExecutor(32) as threads:
            list(threads.map(self.terminate, list(self._in_use)))

    def _take(self, machine_id: str, kind: NodeType) -> str:
        """The host that was tried longest ago, so that a broken one does not get every launch."""
        with self._lock:
            taken = {used.host for used in self._in_use.values()}
            if not (free := [host for host in kind.ips if host not in taken]):
                raise ProviderError(f"all {len(kind.ips)} machines for type {kind.name} are in use")
            host = min(free, key=lambda host: self._last_tried.get(host, 0))
            self._last_tried[host] = next(self._turns)
            self._in_use[machine_id] = _InUse(kind.name, host)
            self._record.write(self._in_use)
            return host

    def _run(self, host: str, script: str) -> None:
        self._shell.run(host, f"{shell.prelude(shell.home_on(self._config, host))}\n{script}")


def create(config: ClusterConfig, daemon: DaemonConfig) -> SshProvider:
    return SshProvider(config, daemon)

"""Each machine is an `obsray start --block`, noted in a file so that a restarted autoscaler finds it."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import msgspec

from obsray.autoscaler.config import ClusterConfig, NodeType
from obsray.autoscaler.machines import Machine, ProviderError, last_lines, node_options
from obsray.base import hosts, layout, procfs
from obsray.base.daemon import DaemonConfig

_GRACE = 20.0


class _Noted(msgspec.Struct):
    """What is written down about a launched process, to find it again."""

    kind: str
    pid: int
    birth: int | None
    host: hosts.Host | None = None

    def is_running(self) -> bool:
        is_here = self.host in (None, hosts.here())
        return is_here and self.birth is not None and procfs.birth_of(self.pid) == self.birth

    def signal(self, number: int) -> None:
        if self.is_running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class LocalProvider:
    """Launches, lists and ends nodes on this machine."""

    def __init__(self, daemon: DaemonConfig) -> None:
        self._daemon = daemon
        self._folder = layout.make_private(daemon.folder.private / "machines")
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def machines(self) -> list[Machine]:
        return [self._machine(machine_id, noted) for machine_id, noted in self._noted().items()]

    def launch(self, machine_id: str, kind: NodeType) -> None:
        head = self._daemon.head
        command = [sys.executable, "-P", "-m", "obsray", "start", f"--address={head.addresses}", "--block"]
        # All these nodes share one machine, so only a type that asks for its GPUs gets them.
        kind = msgspec.structs.replace(kind, resources={"GPU": 0, **kind.resources})
        try:
            with open(self._folder / f"{machine_id}.log", "wb") as log:
                child = subprocess.Popen(
                    [*command, f"--host={head.address.rpartition(':')[0]}", *node_options(kind, machine_id)],
                    env={**os.environ, "OBSRAY_TOKEN": self._daemon.token},
                    stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
                )  # fmt: skip
        except OSError as error:
            raise ProviderError(f"cannot start a process: {error}") from None
        self._children[machine_id] = child
        noted = _Noted(kind.name, child.pid, procfs.birth_of(child.pid), hosts.here())
        layout.write_json(self._folder / f"{machine_id}.json", noted)

    def terminate(self, machine_id: str) -> None:
        if noted := layout.read_json(self._folder / f"{machine_id}.json", _Noted):
            _end([noted])
        if child := self._children.pop(machine_id, None):
            child.wait()
        for suffix in ("json", "log"):
            (self._folder / f"{machine_id}.{suffix}").unlink(missing_ok=True)

    def close(self) -> None:
        _end(list(self._noted().values()))

    def _noted(self) -> dict[str, _Noted]:
        found = {path.stem: layout.read_json(path, _Noted) for path in self._folder.glob("[!.]*.json")}
        return {machine_id: noted for machine_id, noted in found.items() if noted}

    def _machine(self, machine_id: str, noted: _Noted) -> Machine:
        if noted.is_running():
            return Machine(machine_id, noted.kind)
        child = self._children.get(machine_id)
        status = child.wait() if child else None
        if status == 0:
            return Machine(machine_id, noted.kind, ended=True)
        how = (
            "ended"
            if status is None
            else f"was killed by signal {-status}"
            if status < 0
            else f"exited with {status}"
        )
        output = ""
        with contextlib.suppress(OSError):
            output = last_lines((self._folder / f"{machine_id}.log").read_text(errors="replace"))
        return Machine(
            machine_id, noted.kind, ended=True, note=f"process {noted.pid} {how}. {output}".strip()
        )


def _end(processes: list[_Noted]) -> None:
    for noted in processes:
        noted.signal(signal.SIGINT)
    deadline = time.monotonic() + _GRACE
    while any(noted.is_running() for noted in processes) and time.monotonic() < deadline:
        time.sleep(0.05)
    for noted in processes:
        noted.signal(signal.SIGKILL)


def create(config: ClusterConfig, daemon: DaemonConfig) -> LocalProvider:
    return LocalProvider(daemon)

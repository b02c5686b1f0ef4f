"""What the supervisor tells a daemon that it starts afresh, and what the daemon can say back.

The daemon runs as `python -m`, with the node's environment, and reads its `DaemonConfig` as JSON from
standard input. SIGTERM asks it to finish its work and exit with 0; it is sent to the aggregator and the
relay only once the node's workers have gone. SIGTERM is blocked when the daemon starts, so an early one
waits until `on_stop` is called.

A side process is a daemon of the head that does work which must not endanger the storing of events. It is
started when it is first wanted, and restarted if it dies, stalls or takes too much memory.
"""

import contextlib
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec

from obsray.base import hosts
from obsray.base.layout import ClusterFolder, HeadInfo

EXIT_NOTE = "exit-note.txt"
"""A daemon leaves its last words for the user in this file of its node's folder."""
SIDE_PROCESSES = {
    "archiver": "obsray.aggregator.archiver",
    "dashboard": "obsray.dashboard.main",
    "exporter": "obsray.aggregator.export.main",
    "watcher": "obsray.explain.watcher",
}
"""For each kind, the module whose `run(config)` does its work."""
SINK_CHECK = "obsray.aggregator.export.sinks"
"""The program that checks the sinks' settings, and names the exporter processes that they need."""
NOTIFY_CHECK = "obsray.explain.notifications.targets"
"""The program that checks the URLs of `OBSRAY_NOTIFY`."""


class DaemonConfig(msgspec.Struct):
    """One daemon's place in its cluster. The supervisor keeps each socket open across restarts."""

    history: str
    node_id: str
    head: HeadInfo
    token: str
    http_fd: int | None = None
    """The aggregator's listening socket, for `/metrics` and the dashboard."""
    include_dashboard: bool = True
    ingest_only: bool = False
    daemons: dict[str, str] = {}
    """The libraries' daemons on this node, each with the text that its starter gave it."""
    role: str = ""
    """Its kind and, if there may be several of that kind, a dash and a name."""
    last_failure: str | None = None
    """Why the side process that had this role before has ended."""
    supervisor_fd: int | None = None
    handover_fd: int | None = None
    """The aggregator passes HTTP connections to the dashboard through this socket."""

    @property
    def folder(self) -> ClusterFolder:
        return ClusterFolder(Path(self.history))

    def head_ending(self) -> Literal["", "head", "cluster"]:
        """For a process on the head: nothing while it runs, and then what ends. A head that died ended alone."""
        node = self.folder.node_info(self.node_id)
        if node is None:  # It is written once the daemons have started, and removed when they have ended.
            return "" if hosts.is_held(self.folder.node(self.node_id) / "alive") else "head"
        return node.ending or ("" if node.is_running() else "head")


def kind_of(role: str) -> str:
    return role.partition("-")[0]


def module_of(role: str) -> str:
    if kind_of(role) in SIDE_PROCESSES:
        return "obsray.runtime.node.side_main"
    return "obsray.aggregator.ingest.relay_main" if role == "relay" else f"obsray.{role}.main"


def tell_supervisor(config: DaemonConfig, news: Literal["wanted", "alive", "done"], role: str) -> None:
    """Say something about a side process. This never blocks."""
    if config.supervisor_fd is not None:
        with contextlib.suppress(OSError):
            os.write(config.supervisor_fd, f"{news} {role}".encode())


def wait_for_exporters(config: DaemonConfig) -> None:
    """When the cluster ends: wait until the supervisor says that every exporter is done or has failed."""
    if config.supervisor_fd is not None:
        poll = select.poll()
        poll.register(config.supervisor_fd, select.POLLIN)
        poll.poll(90_000)


def read_config() -> DaemonConfig:
    return msgspec.json.decode(sys.stdin.buffer.read(), type=DaemonConfig)


def end_when_a_thread_fails() -> None:
    """Whoever waits for that thread would otherwise wait for ever. The supervisor records the ending."""

    def end(failure: threading.ExceptHookArgs) -> None:
        try:
            threading.__excepthook__(failure)
        finally:
            os._exit(1)

    threading.excepthook = end


def on_stop(handler: Callable[[], None]) -> None:
    """Call `handler` on the main thread at SIGTERM, including one that has already been sent."""
    signal.signal(signal.SIGTERM, lambda *_: handler())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

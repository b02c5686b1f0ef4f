"""What the supervisor tells a daemon that it starts afresh: the aggregator, a relay or a library's.

The daemon runs as `python -m obsray.<role>.main`, with the node's environment, and reads its
`DaemonConfig` as JSON from standard input. SIGTERM asks it to finish its work and exit with 0; it is
sent to the aggregator and the relay only once every other process of the node has gone. SIGTERM is
blocked when the daemon starts, so an early one waits until `on_stop` is called.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from obsray.base.layout import ClusterFolder, HeadInfo

EXIT_NOTE = "exit-note.txt"
"""A daemon leaves its last words for the user in this file of its node's folder."""


class DaemonConfig(msgspec.Struct):
    history: str
    node_id: str
    head: HeadInfo
    token: str
    http_fd: int | None = None
    """A listening socket for `/metrics` and the dashboard. The supervisor keeps it open across restarts."""
    include_dashboard: bool = True
    ingest_only: bool = False
    daemons: dict[str, str] = {}
    """The libraries' daemons on this node, each with the text that its starter gave it."""

    @property
    def folder(self) -> ClusterFolder:
        return ClusterFolder(Path(self.history))


def module_of(role: str) -> str:
    return "obsray.aggregator.ingest.relay_main" if role == "relay" else f"obsray.{role}.main"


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

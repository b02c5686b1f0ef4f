"""The aggregator's process: the store's writer and its two servers."""

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from obsray.base import arrow_imports, daemon, system
from obsray.base.daemon import DaemonConfig
from obsray.history import pruning
from obsray.history.store.lock import StoreLock
from obsray.telemetry import parts, recorder, setup
from obsray.telemetry.catalogue.archive import ARCHIVE

if TYPE_CHECKING:
    from obsray.aggregator.ingest.service import Service

_HEAD_START = 0.25
"""Seconds that the cluster's first tasks get the cores to themselves. Their events wait in journals."""
_ARCHIVE_PATIENCE = 8.0
_PRUNE_EVERY = 3600.0
_TRIM_EVERY = 10.0
_WORTH_COLLECTING = 1000
"""New containers. The few cycles that libraries make would take many minutes to reach the usual threshold."""
_ORPHAN_GRACE = 1.0
"""When the supervisor is killed, the node's other processes get this long to write their last records."""


def _in_background(name: str, work: Callable[[], object]) -> None:
    threading.Thread(target=work, name=name, daemon=True).start()


def _offer_http(service: "Service", listener: socket.socket) -> None:
    def serve() -> None:
        import asyncio

        from obsray.aggregator.ingest import web

        asyncio.run(web.serve(service, listener))

    service.when_called(listener, lambda: _in_background("http", serve))


def _offer_grpc(service: "Service") -> None:
    """gRPC cannot take over a socket, so the first caller is turned away, and tries again."""
    host, _, port = service.config.head.aggregator_address.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        placeholder = socket.create_server((host.strip("[]"), int(port)), family=family)
    except (OSError, ValueError) as error:
        message = f"other nodes' events cannot be received at {host}:{port}: {error}"
        recorder.record("node.warning", service.config.node_id, message=message)
        return

    def serve() -> None:
        from obsray.aggregator.ingest import shipping

        placeholder.close()
        shipping.serve(service)

    service.when_called(placeholder, lambda: _in_background("grpc", serve))


def _keep_pruning(config: DaemonConfig, first_pass: threading.Event) -> None:
    while True:
        with parts.guarded("deletion of old histories"):
            pruning.prune(config.folder)
        first_pass.set()
        time.sleep(_PRUNE_EVERY)


def _keep_trimming() -> None:
    while True:
        time.sleep(_TRIM_EVERY)
        if gc.get_count()[0] > _WORTH_COLLECTING:
            gc.collect()
        system.give_back_freed_memory()


def _await_archive(config: DaemonConfig) -> None:
    """A new head that waits a moment for the archive's history need not store its first records twice."""
    from obsray.history.writing import succession

    deadline = time.monotonic() + _ARCHIVE_PATIENCE * ARCHIVE.is_set()
    while time.monotonic() < deadline and succession.awaits_archive(config.folder, config.head.epoch):
        time.sleep(0.05)


def _start_again(config: DaemonConfig, service: "Service") -> None:
    """In the same process, which keeps its sockets, since nothing has failed."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    if service.is_stopping:
        signal.raise_signal(signal.SIGTERM)
    recorder.close_journal()
    os.dup2(system.file_holding(msgspec.json.encode(config)), 0)
    os.execv(sys.executable, [sys.executable, "-P", "-m", daemon.module_of(config.role)])


def run(config: DaemonConfig) -> list[str]:
    """Returns notes for the user."""
    parent = os.getppid()
    if config.head.epoch > 1:  # The libraries' routes take over what the last head left, without being asked.
        daemon.tell_supervisor(config, "wanted", "dashboard")
    if system.await_signal({signal.SIGTERM}, _HEAD_START):
        signal.raise_signal(signal.SIGTERM)
    lock = StoreLock(config.folder.history)
    lock.acquire(blocking=True)
    setup.open_daemon_journal(config.folder, config.node_id, "aggregator")

    gc.disable()
    from obsray.aggregator.ingest.service import Service

    _await_archive(config)
    service = Service(config)
    gc.freeze()
    gc.set_threshold(100_000)  # A batch makes many containers and no cycles.
    gc.enable()

    _offer_grpc(service)
    if config.http_fd is not None:
        _offer_http(service, socket.socket(fileno=config.http_fd))
    if service.snapshot().manifest.missing_heads() and not config.ingest_only:
        from obsray.aggregator.ingest.restating import restate

        _in_background("restate", lambda: restate(service))
    pruned = threading.Event()
    _in_background("prune", lambda: _keep_pruning(config, pruned))
    _in_background("trim", _keep_trimming)
    daemon.on_stop(service.stop)
    service.run(abandoned=lambda: os.getppid() != parent)
    if service.must_restart:
        _start_again(config, service)
    if os.getppid() != parent:
        time.sleep(_ORPHAN_GRACE)
    pruned.wait(1.0)
    notes = service.finish()
    recorder.close_journal()
    return [*notes, *filter(None, [service.close()])]


def main() -> None:
    system.share_one_heap()
    arrow_imports.load_arrow_alone()
    system.raise_descriptor_limit()
    daemon.end_when_a_thread_fails()
    config = daemon.read_config()
    if notes := run(config):
        with contextlib.suppress(OSError):
            (config.folder.node(config.node_id) / daemon.EXIT_NOTE).write_text("\n".join(notes) + "\n")
    sys.stderr.flush()
    os._exit(0)  # Everything is committed, and servers' threads would only delay the user's exit.


if __name__ == "__main__":
    main()

"""The side process of one plug-in sink. It reads the history's files, as any other reader does."""

import math
import signal
import time

from obsray.aggregator.export import sinks
from obsray.aggregator.export.live import Export
from obsray.base import daemon, system
from obsray.base.daemon import DaemonConfig
from obsray.history import liveness
from obsray.history.readers import remote
from obsray.history.store.files import HeadsFolder
from obsray.history.store.snapshot import Snapshot
from obsray.telemetry.catalogue.history import SIDE_TIMEOUT

_POLL_SECONDS = 0.1
_LAST_EVENTS_SECONDS = 10.0
"""How long to wait for the aggregator to store the cluster's last events."""


def run(config: DaemonConfig) -> None:
    folder, sink = config.folder, next(sink for sink in sinks.configured() if sink.role == config.role)
    snapshot, deadline = Snapshot.load(HeadsFolder(folder.history)), math.inf
    while snapshot.manifest.epoch < config.head.epoch:  # The aggregator has yet to take the history on.
        if system.await_signal({signal.SIGTERM}, _POLL_SECONDS):
            return
        snapshot = Snapshot.load(snapshot.files, snapshot)
    aggregator = remote.connect(config.head, config.token)

    def begin() -> Export:
        return Export(config, [sink], lambda: snapshot, lambda: aggregator.read("metrics"))

    export = begin()

    def refresh(catch_up: bool = True) -> None:
        nonlocal snapshot, export
        if catch_up:
            liveness.catch_up(folder, _LAST_EVENTS_SECONDS)
        newest = Snapshot.load(snapshot.files, snapshot)
        if newest.manifest.adopted != snapshot.manifest.adopted and not catch_up:
            export.delivery.finish(limit=0)
            snapshot = newest
            export = begin()
        elif newest is not snapshot:
            snapshot = newest
            export.delivery.wake()

    def stop() -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + _LAST_EVENTS_SECONDS)

    daemon.on_stop(stop)
    while deadline == math.inf or (time.monotonic() < deadline and not snapshot.manifest.ended):
        time.sleep(_POLL_SECONDS)
        refresh(catch_up=False)
        export.delivery.report()
        # The heartbeat misses an exporter that waits without the GIL. A restart would starve a slow one.
        export.delivery.report_silence(SIDE_TIMEOUT.get())
    export.finish(refresh)

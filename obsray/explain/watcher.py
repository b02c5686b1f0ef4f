"""The watcher: a side process that reads the history while the cluster runs, and records what it finds.

The aggregator asks for it once the history holds one of the catalogue's `WATCHED_EVENTS`, or a few seconds
after one of its `WORK_EVENTS`. It may be restarted at any time, so a
watch keeps nothing that it cannot read again from the history.
"""

import time

from obsray.base.daemon import DaemonConfig
from obsray.explain.findings.watch import FindingsWatch
from obsray.explain.watch import DeadlockWatch
from obsray.history.readers.history import History
from obsray.telemetry import parts

_TICK_SECONDS = 1.0


def run(config: DaemonConfig) -> None:
    watches: dict[str, DeadlockWatch | FindingsWatch] = {
        "deadlock watch": DeadlockWatch(config),
        "findings watch": FindingsWatch(),
    }
    history = History.open(config.folder)  # With all that an earlier watcher wrote.
    while True:
        for name, watch in watches.items():
            with parts.guarded(name):
                watch.tick(history)
        time.sleep(_TICK_SECONDS)
        history = history.refreshed()

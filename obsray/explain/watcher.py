"""The watcher: a side process that reads the history while the cluster runs, and records what it finds.

The aggregator asks for it once the history holds one of the catalogue's `WATCHED_EVENTS`, or a few seconds
after one of its `WORK_EVENTS`. It may be restarted at any time, so a
watch keeps nothing that it cannot read again from the history.
"""

import signal

from obsray.base import system
from obsray.base.daemon import DaemonConfig
from obsray.explain.evidence import Evidence
from obsray.explain.findings.watch import FindingsWatch
from obsray.explain.watch import DeadlockWatch
from obsray.history import liveness
from obsray.history.readers.history import History
from obsray.history.store.files import HeadsFolder
from obsray.history.store.snapshot import Snapshot
from obsray.telemetry import parts
from obsray.telemetry.catalogue.incidents import NOTIFY

_TICK_SECONDS = 1.0
_LAST_EVENTS_SECONDS = 5.0


def run(config: DaemonConfig) -> None:
    findings = FindingsWatch()
    watches = {"deadlock watch": DeadlockWatch(config).tick, "findings watch": findings.tick}
    notifier = None
    if NOTIFY.get():
        from obsray.explain.notifications.notifier import Notifier

        notifier = Notifier(config)
        watches = ({} if config.ingest_only else watches) | {"notifications": notifier.tick}
    history = History(Snapshot.load(HeadsFolder(config.folder.history)))
    history = history.refreshed(catch_up=True)  # With all that an earlier watcher wrote.
    while True:
        for name, tick in watches.items():
            with parts.guarded(name):
                tick(history)
        if system.await_signal({signal.SIGTERM}, _TICK_SECONDS):
            break
        history = history.refreshed()
    # What a head that hands over has not yet sent is sent by the next.
    if notifier is not None and config.head_ending() != "head":
        with parts.guarded("findings watch"):  # The last job may have ended since the last look.
            if not config.ingest_only and liveness.catch_up(config.folder, _LAST_EVENTS_SECONDS):
                findings.look(Evidence(history.refreshed()))
        notifier.finish(history)

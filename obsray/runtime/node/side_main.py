"""How every side process begins. It shows that it is alive before it loads anything slow."""

import faulthandler
import importlib
import os
import signal
import sys
import threading
import time

from obsray.base import arrow_imports, daemon, system
from obsray.base.daemon import DaemonConfig
from obsray.telemetry import recorder, setup
from obsray.telemetry.catalogue.incidents import NOTIFY

_BEAT_SECONDS = 0.5


def _keep_beating(config: DaemonConfig) -> None:
    """Code that hangs while it holds the GIL stops this thread too, which is how the supervisor finds out."""
    while True:
        daemon.tell_supervisor(config, "alive", config.role)
        time.sleep(_BEAT_SECONDS)


def main() -> None:
    faulthandler.enable()
    system.share_one_heap()
    config = daemon.read_config()
    kind = daemon.kind_of(config.role)
    threading.Thread(target=_keep_beating, args=(config,), name="heartbeat", daemon=True).start()
    setup.open_daemon_journal(config.folder, config.node_id, kind)
    if kind != "exporter":  # That may use numpy, and has work to finish when it is told to stop.
        arrow_imports.load_arrow_alone()
        # The archiver has a last upload to make, and a watcher that has this setting has last messages to send.
        if kind != "archiver" and not NOTIFY.get():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    importlib.import_module(daemon.SIDE_PROCESSES[kind]).run(config)
    recorder.close_journal()
    sys.stderr.flush()
    os._exit(0)  # A plug-in's threads must not delay the end of the cluster.


if __name__ == "__main__":
    main()

"""The autoscaler's process, on a head that was started with a cluster file."""

import os
import threading

from obsray.autoscaler.monitor import Monitor
from obsray.base import daemon, ids
from obsray.telemetry import recorder, setup
from obsray.telemetry.records import Writer


def main() -> None:
    config = daemon.read_config()
    writer = Writer(ids.random_id(), "autoscaler", config.node_id, os.getpid())
    recorder.open_journal(config.folder.journals(config.node_id), writer)
    setup.install("autoscaler")
    stop = threading.Event()
    # From a thread, since the handler may interrupt the main thread while that holds the event's lock.
    daemon.on_stop(lambda: threading.Thread(target=stop.set).start())
    try:
        Monitor(config, config.daemons["autoscaler"]).run(stop)
    finally:
        recorder.close_journal()


if __name__ == "__main__":
    main()

"""The autoscaler's process, on a head that was started with a cluster file."""

import threading

from obsray.autoscaler.monitor import Monitor
from obsray.base import daemon
from obsray.telemetry import recorder, setup


def main() -> None:
    config = daemon.read_config()
    setup.open_daemon_journal(config.folder, config.node_id, "autoscaler")
    stop = threading.Event()
    # From a thread, since the handler may interrupt the main thread while that holds the event's lock.
    daemon.on_stop(lambda: threading.Thread(target=stop.set).start())
    try:
        Monitor(config, config.daemons["autoscaler"]).run(stop)
    finally:
        recorder.close_journal()


if __name__ == "__main__":
    main()

"""The relay's process, on every node but the head."""

import contextlib
import gc
import os
import sys

from obsray.aggregator.ingest.relay import Relay
from obsray.base import arrow_imports, daemon, system
from obsray.history import liveness


def main() -> None:
    system.share_one_heap()
    arrow_imports.load_arrow_alone()
    gc.set_threshold(100_000)  # A shipment makes many containers and no cycles.
    config, parent = daemon.read_config(), os.getppid()
    system.raise_descriptor_limit()
    daemon.end_when_a_thread_fails()
    folder = config.folder

    def address() -> str:
        return (folder.head_known_to(config.node_id) or config.head).aggregator_address

    journals = folder.journals(config.node_id)
    relay = Relay(journals, config.head.cluster_id, config.node_id, address, config.token)
    daemon.on_stop(relay.stop)

    def is_read_directly() -> bool:
        return folder.info() is not None and not liveness.is_running(folder) and folder.head() is not None

    if not relay.run(lambda: os.getppid() != parent, is_read_directly):
        note = (
            f"The aggregator at {address()} did not take this node's last events. They are in {journals}; "
            "copy that folder into `journals` in the cluster's history to add them.\n"
        )
        with contextlib.suppress(OSError):
            (folder.node(config.node_id) / daemon.EXIT_NOTE).write_text(note)
    sys.stderr.flush()
    os._exit(0)  # An export's thread may still be waiting for its sink.


if __name__ == "__main__":
    main()

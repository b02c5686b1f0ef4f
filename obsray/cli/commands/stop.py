"""`obsray stop`."""

import signal
from typing import Annotated

import typer

from obsray.base import layout
from obsray.runtime.node import launch


def command(force: Annotated[bool, typer.Option("--force", "-f", hidden=True)] = False) -> None:
    """Stop the nodes started from this OBSRAY_HOME, and nothing else."""

    nodes = layout.running_nodes()
    heads = [node for node in nodes if node.node_id == node.head.node_id]
    # Heads go last: the other nodes' last events have to reach them.
    for group in ([node for node in nodes if node not in heads], heads):
        for node in group:
            launch.signal_node(node, signal.SIGINT)
        for node in group:
            launch.stop_node(node)
    count = f"{len(nodes)} node{'' if len(nodes) == 1 else 's'}"
    print(f"Stopped {count}." if nodes else f"No node is running from {layout.home()}.")

"""`up` and `down` on this machine. A cluster is known by its name within one `OBSRAY_HOME`."""

import fcntl
import shlex
from collections.abc import Callable
from pathlib import Path

from obsray.autoscaler.config import ClusterConfig
from obsray.autoscaler.machines import TYPE_LABEL, ProviderError, head_options, node_options
from obsray.base import layout
from obsray.runtime.node import launch


def preview(config: ClusterConfig) -> str:
    lines = ["# The head:", shlex.join(["obsray", "start", *head_options(config, str(_copy(config)))])]
    for kind in config.workers.values():
        lines.append(f"# {kind.min_workers} to {kind.max_workers} of type {kind.name}:")
        lines.append(shlex.join(["obsray", "start", "--address=HEAD", *node_options(kind, None)]))
    return "\n".join(lines)


def up(config: ClusterConfig, say: Callable[[str], None], wait: bool) -> str:
    copy = _copy(config)
    layout.make_private(copy.parent)
    with open(copy.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        copy.with_suffix(".new").write_text(config.text, "utf-8")
        copy.with_suffix(".new").replace(copy)
        if head := _head(config):
            return (
                f"Cluster {config.name} is already running at {head.head.address}, and now follows this file."
            )
        try:
            node = launch.start_node(_head_options(config))
        except launch.NodeStartError as error:
            raise ProviderError(str(error)) from None
        layout.write_json(copy.with_suffix(".head"), node.node_id)
    return (
        f"Cluster {config.name} is up at {node.head.address}.\n"
        "  Run a job:      obsray job submit --working-dir . -- python script.py\n"
        "  Watch it scale: obsray events --entity autoscaler --follow\n"
        "  See it:         obsray status, obsray dashboard"
    )


def down(config: ClusterConfig, say: Callable[[str], None]) -> str:
    if (head := _head(config)) is None:
        return f"Cluster {config.name} is not running."
    launch.stop_node(head)
    for node in launch.folder_of(head).running_nodes():
        launch.stop_node(node)
    return f"Cluster {config.name} is down. `obsray events` still reads its history."


def _copy(config: ClusterConfig) -> Path:
    """The head follows a copy, so that a half-edited file changes nothing until `up` is run again."""
    return layout.home() / ".private" / "cluster-files" / f"{config.name}.yaml"


def _head(config: ClusterConfig) -> layout.NodeInfo | None:
    node_id = layout.read_json(_copy(config).with_suffix(".head"), str)
    return next((node for node in layout.running_nodes() if node.node_id == node_id), None)


def _head_options(config: ClusterConfig) -> launch.NodeOptions:
    others = dict(config.head.resources)
    memory, store = (others.pop(name, None) for name in ("memory", "object_store_memory"))
    return launch.NodeOptions(
        num_cpus=others.pop("CPU", None),
        num_gpus=others.pop("GPU", None),
        memory=None if memory is None else int(memory),
        object_store_memory=None if store is None else int(store),
        resources=others,
        labels={**config.head.labels, TYPE_LABEL: config.head.name},
        port=config.provider.port or 0,
        dashboard_port=config.provider.dashboard_port,
        min_worker_port=config.provider.min_worker_port,
        max_worker_port=config.provider.max_worker_port,
        daemons={"autoscaler": str(_copy(config))},
        detached=True,
    )

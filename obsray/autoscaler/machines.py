"""What the autoscaler asks of a provider, and how a machine's node is started and recognised."""

import json
from typing import Protocol

import msgspec

from obsray.autoscaler.config import ClusterConfig, NodeType

MACHINE_LABEL = "obsray.io/machine"
TYPE_LABEL = "obsray.io/node-type"


class ProviderError(Exception):
    """The provider refused, or could not be reached. The message is for the user."""


class Machine(msgspec.Struct, frozen=True):
    """A process, host or pod that runs one node."""

    id: str
    kind: str
    ended: bool = False
    note: str = ""
    """Why it has not started, is being taken away, or ended, as far as the provider knows."""
    reason: str | None = None
    """OUT_OF_MEMORY or PREEMPTED, where the provider says so."""


class Provider(Protocol):
    """Its machines outlive the autoscaler's process. Several threads call `launch` and `terminate`."""

    def machines(self) -> list[Machine]:
        """Every machine that was launched and not yet terminated, ended ones too."""

    def launch(self, machine_id: str, kind: NodeType) -> None:
        """May block. Once it has returned, `machines` lists the machine."""

    def terminate(self, machine_id: str) -> None:
        """May block, and may be called again."""

    def close(self) -> None:
        """The cluster is ending: end its machines."""


def node_options(kind: NodeType, machine_id: str | None) -> list[str]:
    """Options of `obsray start` that give a node its type's resources and labels."""
    others = dict(kind.resources)
    flags = {
        "CPU": "num-cpus",
        "GPU": "num-gpus",
        "memory": "memory",
        "object_store_memory": "object-store-memory",
    }
    options = [f"--{flag}={others.pop(name):.15g}" for name, flag in flags.items() if name in others]
    if others:
        options.append(f"--resources={json.dumps(others)}")
    labels = {**kind.labels, TYPE_LABEL: kind.name} | ({MACHINE_LABEL: machine_id} if machine_id else {})
    return [*options, f"--labels={json.dumps(labels)}"]


def head_options(config: ClusterConfig, cluster_file: str) -> list[str]:
    """The other nodes take their range of ports from the head."""
    ports = {
        "port": config.provider.port,
        "dashboard-port": config.provider.dashboard_port,
        "min-worker-port": config.provider.min_worker_port,
        "max-worker-port": config.provider.max_worker_port,
    }
    chosen = [f"--{flag}={port}" for flag, port in ports.items() if port]
    return ["--head", *chosen, *node_options(config.head, None), f"--autoscaling-config={cluster_file}"]


def last_lines(output: str) -> str:
    return "\n".join(output.strip().splitlines()[-8:])[-2000:]

"""What a node is started with, and what the supervisor answers."""

import hashlib
import os
from collections.abc import Mapping

import msgspec

from obsray.base.layout import NodeInfo

LOOPBACK = "127.0.0.1"


class NodeOptions(msgspec.Struct, kw_only=True):
    address: str | None = None
    """The head to join, or several with commas. Without one, this node is a head."""
    resume: str | None = None
    """Carry on the cluster whose id starts so, or the newest if this is empty."""
    state: str | None = None
    """The URL of the database that has the cluster's state. It may hold a password."""
    token: str | None = None
    num_cpus: float | None = None
    num_gpus: float | None = None
    memory: int | None = None
    object_store_memory: int | None = None
    resources: dict[str, float] = {}
    labels: dict[str, str] = {}
    host: str = LOOPBACK
    port: int | None = None
    """If it is given, it must be free. Otherwise `default_port` is tried, and then any."""
    default_port: int = 0
    dashboard_host: str | None = None
    dashboard_port: int | None = None
    """If it is given, it must be free. Otherwise `default_dashboard_port` is tried, and then any."""
    default_dashboard_port: int = 8265
    min_worker_port: int | None = None
    max_worker_port: int | None = None
    """The range of the node's other ports. Without either, it is the head's."""
    include_dashboard: bool = True
    spill_folder: str | None = None
    daemons: dict[str, str] = {}
    """Libraries whose `main` module runs as a daemon of this node, each with a text that it is given."""
    ingest_only: bool = False
    remote_drivers: bool = True
    """Whether the head's port also takes `ray://` drivers, which costs a process."""
    detached: bool = False
    """Started as by `obsray start`: `init()` without an address joins it."""
    parent_pid: int | None = None
    """The node stops when this process, its parent, has gone."""


class Started(msgspec.Struct):
    node: NodeInfo | None = None
    error: str | None = None
    warnings: list[str] = []


class NodeStartError(RuntimeError):
    pass


def sinks_digest(environment: Mapping[str, str] = os.environ) -> str:
    """Tells whether two processes were given the same sinks, without holding their credentials."""
    chosen = sorted(
        (name, value)
        for name, value in environment.items()
        if value
        and (
            name in ("OBSRAY_EXPORTERS", "OBSRAY_NOTIFY")
            or (name.startswith("OTEL_EXPORTER_OTLP") and name.endswith("ENDPOINT"))
        )
    )
    return hashlib.sha256(repr(chosen).encode()).hexdigest()[:4] if chosen else ""

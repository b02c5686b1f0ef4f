"""`obsray start`."""

import json
import os
import shlex
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from obsray.base import addresses, settings, system
from obsray.bridge import ray_variables
from obsray.cli.errors import Failure, Misuse
from obsray.cli.output import dashboard_link
from obsray.runtime.gcs import state_url
from obsray.runtime.node import launch
from obsray.runtime.node.options import NodeOptions
from obsray.wire.ports import Ports

if TYPE_CHECKING:
    from obsray.base.layout import NodeInfo

_DEFAULT_PORT = 6379


def _mapping(flag: str, text: str | None, kinds: tuple[type, ...], example: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict) or not all(type(item) in kinds for item in value.values()):
        raise Misuse(f"{flag} takes a JSON object, such as '{example}'.")
    return value


def _size(flag: str, text: str | None) -> int | None:
    try:
        return None if text is None else settings.size(text)
    except ValueError as error:
        raise Misuse(f"{flag}: {error}.") from None


def _state(url: str | None) -> str | None:
    """From here on, the list of processes shows the URL without its password."""
    if not url:
        return None
    try:
        system.replace_in_title(url, state_url.shown(url))
    except ValueError as error:
        raise Misuse(f"{error}.") from None
    return url


def command(
    head: Annotated[bool, typer.Option("--head", help="Start a new cluster.")] = False,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join the cluster with this head, or these: A,B.")
    ] = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Carry on the cluster whose head died here, with its earlier options."),
    ] = False,
    cluster: Annotated[
        str | None, typer.Option(metavar="ID", help="The cluster to resume. Default: the newest.")
    ] = None,
    state: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Keep the cluster's state in PostgreSQL. A further head stands by."),
    ] = None,
    host: Annotated[
        str,
        typer.Option(
            "--host", "--node-ip-address", help="The address to listen on, for other machines to reach."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The head's port. Default: 6379 if it is free.")
    ] = None,
    dashboard_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: 8265 if it is free.")
    ] = None,
    dashboard_host: Annotated[str | None, typer.Option(help="Default: as --host.")] = None,
    min_worker_port: Annotated[
        int | None, typer.Option(help="The lowest of the node's other ports. Default: the head's, or any.")
    ] = None,
    max_worker_port: Annotated[int | None, typer.Option(help="The highest of them.")] = None,
    include_dashboard: Annotated[
        str, typer.Option(metavar="BOOL", help="false leaves only /metrics.")
    ] = "true",
    num_cpus: Annotated[float | None, typer.Option(min=0, help="Default: what the cgroup allows.")] = None,
    num_gpus: Annotated[int | None, typer.Option(min=0)] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The `memory` resource.")] = None,
    object_store_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Default: 30% of memory.")
    ] = None,
    resources: Annotated[str | None, typer.Option(metavar="JSON", help="Custom resources.")] = None,
    labels: Annotated[str | None, typer.Option(metavar="JSON", help="For label selectors.")] = None,
    block: Annotated[
        bool, typer.Option("--block", help="Stay until the node ends. SIGTERM drains it.")
    ] = False,
    autoscaling_config: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A cluster file.")
    ] = None,
    ingest_only: Annotated[
        bool, typer.Option("--ingest-only", help="Only take a Ray cluster's events.")
    ] = False,
    disable_usage_stats: Annotated[bool, typer.Option("--disable-usage-stats", hidden=True)] = False,
) -> None:
    """Start a node, and return once it is ready."""
    state = _state(state or (settings.STATE.get() if head and not ingest_only else None))

    from obsray.wire.endpoint import split_host

    if head == (address is not None):
        raise Misuse("give --head to start a cluster, or --address HOST:PORT to join one.")
    if not head and (ingest_only or autoscaling_config or port is not None or dashboard_port is not None):
        raise Misuse("--port, --dashboard-port, --ingest-only and --autoscaling-config go with --head.")
    if (resume or state) and (not head or ingest_only):
        raise Misuse("--resume and --state go with --head, and not with --ingest-only.")
    if cluster and (state or not resume):
        raise Misuse("--cluster goes with --resume, and not with --state, whose database has one cluster.")
    try:
        with_dashboard = settings.flag(include_dashboard)
        Ports.between(min_worker_port, max_worker_port)
        for each in addresses.split(address) if address is not None else ():
            split_host(each)
        if autoscaling_config:
            from obsray.autoscaler import config

            config.load(str(autoscaling_config))
    except ValueError as error:
        raise Misuse(f"{error}.") from None
    options = NodeOptions(
        address=address, host=host, port=port, default_port=_DEFAULT_PORT, dashboard_port=dashboard_port,
        dashboard_host=dashboard_host, include_dashboard=with_dashboard, num_cpus=num_cpus, num_gpus=num_gpus,
        memory=_size("--memory", memory), object_store_memory=_size("--object-store-memory", object_store_memory),
        resources=_mapping("--resources", resources, (int, float), '{"disk": 2}'),
        labels=_mapping("--labels", labels, (str,), '{"zone": "a"}'),
        daemons={"autoscaler": str(autoscaling_config.absolute())} if autoscaling_config else {},
        min_worker_port=min_worker_port, max_worker_port=max_worker_port,
        resume=(cluster or "") if resume else None, state=state,
        ingest_only=ingest_only, detached=True, parent_pid=os.getpid() if block else None,
    )  # fmt: skip
    if block:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        node = launch.start_node(options)
    except launch.NodeStartError as error:
        raise Failure(str(error)) from None
    print(_directions(node, host), flush=True)
    if block:
        _stay(node)


def _directions(node: "NodeInfo", host: str) -> str:

    head, folder = node.head, launch.folder_of(node)
    if node.standby:
        return (
            f"This head, at {node.standby}, stands by for cluster {head.cluster_id} at {head.address}.\n"
            f"  Give nodes and drivers both: --address {head.addresses}"
        )
    if node.node_id != head.node_id:
        return f"Node {node.node_id} has joined the cluster at {head.address}."
    token = folder.token() or ""
    dashboard = []
    if head.dashboard_url:
        # Whoever chose the token has it, and a pod's or a service's log may be a terminal.
        link = head.dashboard_url if settings.TOKEN.get() else dashboard_link(head.dashboard_url, token)
        hint = "   (`obsray dashboard` prints a link that opens it)" if link == head.dashboard_url else ""
        dashboard = [f"  Dashboard:    {link}{hint}"]
    if not node.raylet_address:
        exports = [
            f"export {name}={shlex.quote(value)}" for name, value in ray_variables(head, token).items()
        ]
        heading = f"Cluster {head.cluster_id} takes the events of a Ray cluster."
        return "\n".join([heading, *dashboard, "Set these on every Ray node before it starts:", *exports])
    join = f"obsray start --address {head.address}"
    if not head.address.startswith("127."):
        join += f" --host ITS_ADDRESS   (with OBSRAY_TOKEN from {folder.private / 'token'})"
    return "\n".join([
        f"Cluster {head.cluster_id} is running at {head.address}."
        + (f" This head has carried it on, in epoch {head.epoch}." if head.epoch > 1 else ""),
        f'  Use it:       obsray.init(address="{head.address}")',
        f"  Add a node:   {join}",
        *dashboard,
        "  Stop it:      obsray stop",
    ])  # fmt: skip


def _stay(node: "NodeInfo") -> None:

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: launch.signal_node(node, signal.Signals(received)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    _, status = os.waitpid(node.supervisor_pid, 0)
    launch.stop_node(node)
    if status:
        raise Failure(
            f"node {node.node_id} did not end in good order. `obsray events --entity node` says why."
        )

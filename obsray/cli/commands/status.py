"""`obsray status`."""

from typing import Any

import msgspec

from obsray.base import formatting, ids, layout, resources
from obsray.base.layout import HeadInfo
from obsray.cli.errors import Failure
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, connect
from obsray.cli.output import dashboard_link, print_object, print_table
from obsray.history.times import iso
from obsray.wire.messages.control import ClusterState, GetClusterState, NodeStatus

_BYTES = ("memory", "object_store_memory")
_COLOURS = {"ALIVE": None, "DRAINING": "warning", "DEAD": "debug"}


def command(
    cluster: ClusterOption = None, address: AddressOption = None, format: FormatOption = Format.table
) -> None:
    """Show a running cluster: its nodes, what waits, and its processes."""
    head, token = connect(cluster, address)
    status = _describe(head, token)
    if format is not Format.table:
        print_object(status, format)
        return
    print(f"Cluster {status['cluster_id']} at {status['address']}")
    for each in status["heads"][1:]:
        print(f"A head stands by at {each['address']}")
    if trouble := status["heads"][0]["message"]:
        print(f"New work waits: the head {trouble}")
    if status["dashboard_url"]:
        print(f"Dashboard {status['dashboard_url']}")
    print()
    rows = [
        (
            ids.short(node["node_id"]),
            node["state"],
            node["host"] + " (head)" * node["head"],
            _memory(node),
            _reserved(node),
        )
        for node in status["nodes"]
    ]
    print_table(
        ("NODE", "STATE", "HOST", "MEMORY IN USE", "RESERVED"),
        rows,
        [_COLOURS[node["state"]] for node in status["nodes"]],
    )
    print()
    waiting = [
        (
            str(each["count"]),
            each["label"],
            each["reason"],
            resources.describe(resources.to_units(each["resources"])),
        )
        for each in status["demand"]
    ]
    if waiting:
        print_table(("WAITING", "LABEL", "REASON", "EACH NEEDS"), waiting)
    else:
        print("Nothing waits for resources.")


def _describe(head: HeadInfo, token: str) -> dict[str, Any]:
    local = {node.node_id: node for node in layout.running_nodes() if node.head.cluster_id == head.cluster_id}
    # A head that only takes a Ray cluster's events has no GCS to ask.
    state = (
        None
        if not head.resumable and head.node_id in local and not local[head.node_id].raylet_address
        else _ask(head, token)
    )
    processes = {each.view.node_id: each.processes for each in state.nodes} if state else {}
    processes |= {node.raylet_id or node.node_id: node.processes for node in local.values()}
    return {
        "cluster_id": head.cluster_id,
        "address": head.address,
        "epoch": head.epoch,
        "heads": [
            {"address": head.address, "state": "ACTIVE", "message": (state and state.trouble) or None},
            *(
                {"address": each, "state": "STANDBY", "message": None}
                for each in (state.standbys if state else ())
            ),
        ],
        "dashboard_url": head.dashboard_url and dashboard_link(head.dashboard_url, token),
        "metrics_url": head.metrics_url,
        "nodes": [_node(each) for each in state.nodes] if state else [],
        "demand": _demand(state) if state else [],
        "processes": msgspec.to_builtins([process for of_node in processes.values() for process in of_node]),
    }


def _ask(head: HeadInfo, token: str) -> ClusterState:
    from obsray.wire.gcs_client import GcsClient, GcsRefused

    with GcsClient(head.address, token) as gcs:
        try:
            return gcs.call(GetClusterState(), ClusterState)
        except GcsRefused as error:
            raise Failure(str(error)) from None


def _node(status: NodeStatus) -> dict[str, Any]:
    view = status.view
    used, limit = status.memory if status.memory and view.state != "DEAD" else (None, None)
    return {
        "node_id": view.node_id,
        "state": view.state,
        "head": view.head,
        "host": view.host,
        "resources": resources.to_floats(view.total),
        "available": resources.to_floats(view.available),
        "memory_used": used,
        "memory_limit": limit,
        "labels": view.labels,
        "drain_reason": view.drain_reason,
        "drain_deadline": view.drain_deadline and iso(view.drain_deadline),
        "message": view.death and view.death.message,
    }


def _demand(state: ClusterState) -> list[dict[str, Any]]:
    demand = [
        {
            "resources": resources.to_floats(each.demand.resources),
            "count": each.count,
            "reason": each.reason,
            "label": each.label,
        }
        for each in state.backlog
    ]
    for group in state.pending_groups:
        label = f"placement group {ids.short(group.group_id)}"
        demand += [
            {
                "resources": resources.to_floats(bundle),
                "count": 1,
                "reason": "PLACEMENT_GROUP",
                "label": label,
            }
            for bundle in group.bundles
        ]
    return demand


def _memory(node: dict[str, Any]) -> str:
    used, limit = node["memory_used"], node["memory_limit"]
    return "-" if used is None else f"{formatting.size(used)} of {formatting.size(limit)}"


def _reserved(node: dict[str, Any]) -> str:
    """What tasks and actors have asked for, whether or not they use it."""
    if node["state"] == "DEAD":
        return str(node["message"])
    used = {name: total - node["available"].get(name, 0) for name, total in node["resources"].items()}
    parts = [
        f"{formatting.size(used[name])}/{formatting.size(total)} {name}"
        if name in _BYTES
        else f"{used[name]:g}/{total:g} {name}"
        for name, total in node["resources"].items()
        if not name.startswith("node:") and name != "object_store_memory"
    ]
    if node["state"] == "DRAINING":
        parts.append(f"until {node['drain_deadline'][:19]}Z {node['drain_reason']}")
    return ", ".join(parts)

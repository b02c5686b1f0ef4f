"""`nodes`, `cluster_resources` and `available_resources`."""

from collections.abc import Iterable, Mapping
from typing import Any

from obsray.api.lifecycle import ensure_session
from obsray.base import resources
from obsray.runtime.scheduling import limits
from obsray.wire.endpoint import split_host
from obsray.wire.messages.base import NodeView
from obsray.wire.messages.control import ClusterState, GetClusterState

_DEATH_CODES = {"SHUTDOWN": 1, "NODE_DIED": 2, "PREEMPTED": 3, "DRAINED": 4}


def _state() -> ClusterState:
    session = ensure_session()
    session.post(session.work.return_idle)
    state: ClusterState = session.call_gcs(GetClusterState())
    return state


def _views() -> list[NodeView]:
    return [status.view for status in _state().nodes]


def _within(amounts: dict[str, float], allowed: Mapping[str, int]) -> dict[str, float]:
    most = resources.to_floats(allowed)
    return {
        name: left for name, amount in amounts.items() if (left := min(amount, most.get(name, amount))) > 0
    }


def _summed(amounts: Iterable[dict[str, int]]) -> dict[str, float]:
    total: dict[str, int] = {}
    for each in amounts:
        resources.add(total, {name: units for name, units in each.items() if units > 0})
    return resources.to_floats(total)


def cluster_resources() -> dict[str, float]:
    """The totals of every node that is not dead, but no more than this job's `max_resources`."""
    totals = _summed(view.total for view in _views() if view.state != "DEAD")
    return _within(totals, ensure_session().job.terms.limits)


def available_resources() -> dict[str, float]:
    """What is free now on nodes that take work, but no more than this job's `max_resources` still allows.

    A resource of which nothing is free is left out.
    """
    state, terms = _state(), ensure_session().job.terms
    held = state.limited.get(terms.account, {})
    free = _summed(node.view.available for node in state.nodes if node.view.state == "ALIVE")
    return _within(free, {name: units - held.get(name, 0) for name, units in terms.limits.items()})


def beyond_limit(amounts: Mapping[str, float]) -> str | None:
    """Why this job could never hold so much, if its `max_resources` rules that out."""
    return limits.beyond(ensure_session().job.terms, resources.to_units(amounts))


def nodes() -> list[dict[str, Any]]:
    """Every node that has ever joined, with Ray's keys and `State`, `Head`, `Available` and `DrainDeadline`."""
    return [
        {
            "NodeID": view.node_id,
            "Alive": view.state != "DEAD",
            "alive": view.state != "DEAD",
            "State": view.state,
            "Head": view.head,
            "NodeName": view.host,
            "NodeManagerAddress": view.host,
            "NodeManagerHostname": view.hostname,
            "NodeManagerPort": split_host(view.address)[1],
            "Resources": _summed([view.total] if view.state != "DEAD" else []),
            "Available": _summed([view.available]),
            "Labels": view.labels,
            "DrainDeadline": view.drain_deadline and view.drain_deadline / 1e9,
            "DeathReason": _DEATH_CODES.get(view.death.reason, 0) if view.death else 0,
            "DeathReasonMessage": view.death.message if view.death else "",
        }
        for view in _views()
    ]

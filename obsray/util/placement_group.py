"""Reserving resources on several nodes at once."""

from typing import Any, get_args

from obsray.api.lifecycle import ensure_session
from obsray.api.options import check_amount
from obsray.api.runtime_context import get_runtime_context
from obsray.base import exceptions, ids, resources
from obsray.runtime.scheduling import labels, limits
from obsray.runtime.session import serialization
from obsray.runtime.session.identifiers import PlacementGroupID
from obsray.runtime.session.refs import ObjectRef
from obsray.telemetry import context, tracing
from obsray.wire.messages import control
from obsray.wire.messages.base import Refused
from obsray.wire.messages.calls import Value

_STRATEGIES = get_args(control.GroupStrategy)


class PlacementGroup:
    """A handle to a placement group. It can be passed to tasks and actors."""

    def __init__(self, id: PlacementGroupID, bundle_cache: list[dict[str, float]] | None = None) -> None:
        self.id = id
        self._bundles = bundle_cache

    @staticmethod
    def empty() -> "PlacementGroup":
        return PlacementGroup(PlacementGroupID.nil(), [])

    @property
    def is_empty(self) -> bool:
        return self.id.is_nil()

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        if self._bundles is None:
            self._bundles = _bundles_of(_status(self))
        return self._bundles

    @property
    def bundle_count(self) -> int:
        return len(self.bundle_specs)

    def ready(self) -> ObjectRef["PlacementGroup"]:
        """Ready once every bundle is reserved. `get` raises if the group is removed first."""
        session, group_id = ensure_session(), self.id.hex()
        ref = session.objects.new_ref(group_id)
        session.work.when_placed(ref, group_id, Value(serialization.dumps(self)))
        return ref

    def wait(self, timeout_seconds: float = 30) -> bool:
        try:
            ensure_session().objects.get([self.ready()], timeout_seconds)
        except exceptions.GetTimeoutError:
            return _status(self).state == "CREATED"
        except exceptions.TaskPlacementGroupRemoved:
            return False
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id.hex()})"


def placement_group(
    bundles: list[dict[str, float]],
    strategy: str = "PACK",
    name: str = "",
    lifetime: str | None = None,
    _soft_target_node_id: str | None = None,
    bundle_label_selector: list[dict[str, str]] | None = None,
) -> PlacementGroup:
    """Ask for a group, and return without waiting for it to be placed."""
    _check_bundles(bundles)
    if strategy not in _STRATEGIES:
        raise ValueError(f"strategy must be one of {', '.join(_STRATEGIES)}, not {strategy!r}")
    if lifetime not in (None, "detached"):
        raise ValueError(f"lifetime must be None or 'detached', not {lifetime!r}")
    selectors = [labels.check(each, selector=True) for each in bundle_label_selector or ()]
    if selectors and len(selectors) != len(bundles):
        raise ValueError(f"bundle_label_selector has {len(selectors)} entries for {len(bundles)} bundles")
    session, group_id = ensure_session(), ids.random_id(16)
    spec = control.GroupSpec(
        group_id, session.job_id, [resources.to_units(bundle) for bundle in bundles], strategy,  # type: ignore[arg-type]
        selectors, name or "", session.job.namespace, lifetime == "detached", session.job.detached_actor,
        tracing.outgoing(group_id, context.current()), session.job.terms,
    )  # fmt: skip
    if why := limits.beyond(spec.terms, limits.of_group(spec)):
        raise ValueError(f"this placement group can never be placed: {why}")
    if isinstance(answer := session.call_gcs(control.CreateGroup(spec)), Refused):
        raise exceptions.RaySystemError(answer.why)
    return PlacementGroup(
        PlacementGroupID(group_id), [resources.to_floats(bundle) for bundle in spec.bundles]
    )


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Give its resources back. Tasks and actors inside it are ended."""
    session = ensure_session()
    session.call_gcs(control.RemoveGroup(placement_group.id.hex()))
    session.post(session.work.group_removed, placement_group.id.hex())


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    """The placement group of that name in this job's namespace."""
    session = ensure_session()
    for status in session.call_gcs(control.ListGroups()).groups:
        found = (status.spec.name, status.spec.namespace) == (placement_group_name, session.job.namespace)
        if found and placement_group_name and status.state != "REMOVED":
            return PlacementGroup(PlacementGroupID(status.spec.group_id), _bundles_of(status))
    raise ValueError(
        f"Failed to look up placement group with name {placement_group_name!r} in this namespace"
    )


def get_current_placement_group() -> PlacementGroup | None:
    """The placement group that the calling task or actor runs in, if any."""
    group_id = get_runtime_context().get_placement_group_id()
    return None if group_id is None else PlacementGroup(PlacementGroupID(group_id))


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """One group's row; or without a group, every row by id."""
    if placement_group is not None:
        return _row(_status(placement_group))
    return {
        status.spec.group_id: _row(status)
        for status in ensure_session().call_gcs(control.ListGroups()).groups
    }


def _check_bundles(bundles: object) -> None:
    if not isinstance(bundles, list) or not bundles:
        raise ValueError(f"bundles must be a list of dicts that is not empty, not {bundles!r}")
    for bundle in bundles:
        if not isinstance(bundle, dict) or not all(
            isinstance(amount, int | float) for amount in bundle.values()
        ):
            raise ValueError(
                f"a bundle must be a dict of resources and amounts, such as {{'CPU': 1}}, not {bundle!r}"
            )
        for name, amount in bundle.items():
            check_amount(name, amount)
        if not any(bundle.values()):
            raise ValueError(f"a bundle must ask for some resource, and {bundle!r} does not")


def _status(group: PlacementGroup) -> control.GroupStatus:
    status: control.GroupStatus = ensure_session().call_gcs(control.WatchGroup(group.id.hex(), -1))
    return status


def _bundles_of(status: control.GroupStatus) -> list[dict[str, float]]:
    return [resources.to_floats(bundle) for bundle in status.spec.bundles]


def _row(status: control.GroupStatus) -> dict[str, Any]:
    progress = {"CREATED": "FINISHED", "REMOVED": "REMOVED"}.get(status.state, "QUEUED")
    if status.wait is not None:
        progress = "INFEASIBLE" if status.wait.reason == "INFEASIBLE" else "NO_RESOURCES"
    return {
        "placement_group_id": status.spec.group_id,
        "name": status.spec.name,
        "bundles": dict(enumerate(_bundles_of(status))),
        "bundles_to_node_id": {index: node_id or "" for index, node_id in enumerate(status.nodes)},
        "strategy": status.spec.strategy,
        "state": status.state,
        "stats": {"scheduling_state": progress},
    }

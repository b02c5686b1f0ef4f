"""Works out who holds resources. A `waiting` event names them only for the work that is first in line."""

from collections.abc import Iterator, Mapping
from typing import Any

from obsray.explain.deadlock import LISTED_HOLDERS
from obsray.explain.evidence import Evidence, Record


def from_history(
    wait: Mapping[str, Any], evidence: Evidence, job_id: str | None = None
) -> list[dict[str, Any]]:
    """As the `holders` attribute of a `waiting` event would be now. With `job_id`, only that job's."""
    asked, objections = wait.get("resources") or {}, wait.get("nodes") or {}
    return [
        {
            "entity": record.entity, "entity_id": record.entity_id, "label": record.label,
            "resources": held, "node_id": node_id,
        }
        for record, node_id, held in _holdings(evidence)
        if record.attributes.get("placement_group") == wait.get("placement_group")
        and job_id in (None, record.job_id)
        and objections.get(node_id, "busy").endswith("busy")
        and any(held.get(name) for name in asked)
    ][:LISTED_HOLDERS]  # fmt: skip


def _holdings(evidence: Evidence) -> Iterator[tuple[Record, str | None, Mapping[str, float]]]:
    for actor in evidence.records("actor", states=["ALIVE"]):
        yield actor, actor.node_id, actor.attributes.get("resources") or {}
    for group in evidence.records("placement_group", states=["CREATED"]):
        details = group.attributes
        for node_id, bundle in zip(
            details.get("bundle_nodes") or (), details.get("bundles") or (), strict=False
        ):
            yield group, node_id, bundle
    for task in evidence.running():
        if not task.attributes.get("actor"):
            held = dict(task.attributes.get("resources") or {})
            if task.entity_id in evidence.blocked():
                held.pop("CPU", None)
            yield task, task.node_id, held

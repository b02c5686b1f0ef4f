"""What is alive, told as events, for a new head whose history lacks how it began. No I/O."""

from collections.abc import Iterator

from obsray.runtime.gcs import actors, nodes
from obsray.runtime.gcs.actor_records import Actor
from obsray.runtime.gcs.groups import Group, attributes_of
from obsray.runtime.gcs.jobs import Job
from obsray.telemetry.recorder import event
from obsray.telemetry.records import EventRecord
from obsray.wire.endpoint import name_of
from obsray.wire.messages.base import NodeView


def of_node(view: NodeView) -> Iterator[EventRecord]:
    attributes = nodes.attributes_of(view)
    yield event("node.alive", view.node_id, label=view.hostname, node_id=view.node_id, attributes=attributes)


def of_job(job: Job) -> Iterator[EventRecord]:
    yield event(
        "job.running", job.job_id, label=job.label, job_id=job.job_id, node_id=job.node_id, worker_id=job.driver_id,
        attributes={"submission_id": job.submission_id} if job.submission_id else None,
    )  # fmt: skip


def of_actor(actor: Actor) -> Iterator[EventRecord]:
    spec, life = actor.spec, actor.life
    fields = {"label": actor.label, "job_id": spec.job.job_id}
    yield event(
        "actor.pending", spec.actor_id, attributes={**actors.attributes_of(spec), "version": 1}, **fields
    )
    if life.state != "PENDING":
        yield event(
            f"actor.{life.state.lower()}", spec.actor_id, node_id=life.node_id,
            worker_id=life.address and name_of(life.address),
            attributes={"restarts": life.incarnation, "version": life.version}, **fields,
        )  # fmt: skip


def of_group(group: Group) -> Iterator[EventRecord]:
    spec = group.spec
    fields = {"label": spec.name or None, "job_id": spec.job_id}
    yield event(
        "placement_group.pending", spec.group_id, attributes={**attributes_of(spec), "version": 1}, **fields
    )
    if group.state != "PENDING":
        attributes = {"bundle_nodes": list(group.nodes), "version": group.version}
        yield event(f"placement_group.{group.state.lower()}", spec.group_id, attributes=attributes, **fields)

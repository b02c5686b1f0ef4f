"""Objects that went into a node's store."""

from obsray.base import ids
from obsray.explain import endings, wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.model import Diagnosis

_OBSTACLES = {
    "CHANGED": (
        "Its task was run again and gave other bytes or fewer items. The program may have read the first value, "
        "so obsray does not use the new one.",
        "Make the task give the same result each time, for example with a seed. Or submit a new task.",
    ),
    "TASK_ENDED": ("Its task could not make it again: it failed or was cancelled.", "Submit a new task."),
    "LINEAGE_LIMIT": ("Its owner had no room to remember how it was made.", "Raise OBSRAY_LINEAGE_LIMIT."),
    "STILL_RUNNING": (
        "Its generator is still running and has passed that item, so it cannot be run again for it.",
        "Read each item soon after it is yielded.",
    ),
    "OWNER_DIED": ("An object ends with the process that created it.", "Create it in one that lives longer."),
}  # fmt: skip


def stored_object(record: Record, evidence: Evidence) -> Diagnosis:
    title = wording.titled(record)
    events = evidence.events(record.entity_id)
    if size := next((event.attributes["size"] for event in events if event.attributes.get("size")), None):
        title += f" ({wording.size(size)})"
    fate = endings.last_named(events, "object.lost", "object.reconstructed")
    if record.state == "LOST" or (
        fate and fate.name == "object.lost" and not fate.attributes.get("will_rebuild")
    ):
        return _lost(title, endings.last_named(events, "object.lost") or events[-1], events, evidence)
    if record.state == "CREATED" and (transport := record.attributes.get("transport")):
        holder = wording.short(record.attributes.get("actor") or record.worker_id or "")
        kind = "actor" if record.attributes.get("actor") else "process"
        summary = (
            f"{title} has tensors that {kind} {holder} holds for {transport} until no reference is left."
        )
        return Diagnosis(summary, trouble=False)
    where = f"node {wording.short(record.node_id or '')}"
    summary = {
        "SPILLED": f"{title} was written to disk on {where}, to make room.",
        "RESTORED": f"{title} was written to disk to make room, and is back in the store of {where}.",
        "RECONSTRUCTED": f"{title} was lost, and its task made it again.",
        "FREED": f"{title} was freed{endings.because(record.reason or 'OUT_OF_SCOPE')}",
    }.get(record.state or "", f"{title} is in the store of {where}.")
    spilled = record.state in ("SPILLED", "RESTORED")
    advice = "The disk is slow. Hold fewer objects at once, or raise object_store_memory." if spilled else ""
    return Diagnosis(summary, advice=advice, trouble=False)


def _lost(title: str, loss: Event, events: list[Event], evidence: Evidence) -> Diagnosis:
    created = [event for event in events if event.name == "object.created" and event.time <= loss.time]
    home = evidence.record(created[-1].node_id or "") if created else None
    owner = created[-1].attributes.get("owner") if created else None
    cause = endings.cause_of(loss, evidence, owner) or (home if home and home.state == "DEAD" else None)
    summary = f"{title} was lost{endings.because(loss.reason) if loss.reason else '.'}"
    if loss.attributes.get("will_rebuild"):
        return Diagnosis(f"{summary} Its task is being run again to replace it.", loss.reason, cause=cause)
    if (known := _OBSTACLES.get(loss.attributes.get("obstacle") or loss.reason or "")) is not None:
        outlook, advice = known
    elif evidence.record(loss.attributes.get("task") or ids.maker_of(loss.entity_id or "")) is None:
        outlook = "The history shows no task that made it, and a value from `put` cannot be made again."
        advice = "Return the value from a task that has retries, so that obsray can make it again."
    else:
        outlook = "It will not be made again."
        advice = "An object is made again only while its task has retries left: raise max_retries."
    said = "" if cause else wording.sentence(loss.message)
    return Diagnosis(wording.paragraph(summary, said, outlook), loss.reason, advice, cause)


EXPLAINERS = {"object": stored_object}

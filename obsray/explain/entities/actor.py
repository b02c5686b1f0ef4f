"""Actors and placement groups: what the GCS places, and places again."""

from collections.abc import Iterable, Sequence

from obsray.explain import endings, waits, wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.model import Diagnosis, Section


def actor(record: Record, evidence: Evidence) -> Diagnosis:
    events = evidence.events(record.entity_id)
    if record.state == "ALIVE":
        diagnosis = _alive(record, evidence)
    elif record.state == "PENDING":
        diagnosis = _unplaced(record, evidence) or waits.unexplained(record, evidence)
    else:
        diagnosis = _lost(record, events, evidence)
    diagnosis.sections = [*diagnosis.sections, _restarts(events)]
    return diagnosis


def _alive(record: Record, evidence: Evidence) -> Diagnosis:
    calls = waits.calls_of(record, evidence)
    held = record.attributes.get("resources") or {}
    restarts = record.attributes.get("restarts")
    summary = wording.paragraph(
        f"{wording.titled(record)} is alive on node {wording.short(record.node_id or '')},",
        f"running {wording.listing(map(wording.named, calls), 3)}." if calls else "and idle.",
        f"It holds {wording.resources(held)}." if any(held.values()) else "",
        f"It was restarted {wording.count(restarts, 'time')}." if restarts else "",
    )
    blocked = [call for call in calls if call.entity_id in evidence.blocked()]
    return Diagnosis(summary, reason="", cause=next(iter(blocked or calls), None), trouble=False)


def _unplaced(record: Record, evidence: Evidence) -> Diagnosis | None:
    if diagnosis := waits.in_deadlock(record, evidence):
        return diagnosis
    opening = waits.opening(record, evidence)
    if record.entity == "actor" and (constructor := waits.calls_of(record, evidence)):
        return Diagnosis(f"{opening} its constructor to return.", "ACTOR_NOT_READY", cause=constructor[0])
    if lacking := waits.lacking(record.attributes.get("arguments") or [], evidence):
        return waits.for_results(opening, lacking)
    wait = evidence.wait_of(record.entity_id)
    return waits.as_recorded(opening, wait, evidence) if wait else None


def _lost(record: Record, events: Sequence[Event], evidence: Evidence) -> Diagnosis:
    title, since = wording.titled(record), waits.began(record)
    name = f"actor.{(record.state or '').lower()}"
    loss = endings.last_named([event for event in events if event.time <= since], name)
    if loss is None:
        return Diagnosis(f"{title} {wording.state(record.state)}. The history does not say why.")
    still_so = not any(event.state and event.time > loss.time for event in events)
    if record.state == "RESTARTING" and still_so and (diagnosis := _unplaced(record, evidence)):
        diagnosis.summary = f"{title} is restarting{endings.because(loss.reason)} {diagnosis.summary}"
        return diagnosis
    if loss.reason == "EXCEPTION":
        return Diagnosis(
            wording.paragraph(
                f"{title} died: its constructor raised an exception.", wording.sentence(loss.message)
            ),
            loss.reason,
            "The error came from the class's __init__. The traceback shows where.",
            sections=endings.text_section("Traceback", loss.attributes.get("traceback")),
        )
    cause = endings.cause_of(loss, evidence, record.attributes.get("owner"))
    if cause is None and loss.reason in endings.OF_THE_WORKER:
        workers = evidence.events(name="worker.dead", attributes={"actor": record.entity_id})
        nearest = min(workers, key=lambda death: abs(death.time - loss.time), default=None)
        cause = evidence.as_left_by(nearest) if nearest else None
    intended = loss.reason in endings.INTENDED
    verb = "was restarted" if record.state == "RESTARTING" else "ended" if intended else "died"
    summary = wording.paragraph(
        f"{title} {verb}{endings.how(loss, cause)}", endings.inferred(record), _restart_budget(record, loss)
    )
    advice = _ADVICE.get(loss.reason or "") or endings.advice_for(loss)
    output = [] if intended else endings.last_output(record.entity_id, evidence)
    trouble = not intended or loss.reason in ("KILLED", "OUT_OF_SCOPE")
    return endings.until_then(
        Diagnosis(summary, loss.reason, advice, cause, output, trouble), record, evidence
    )


_ADVICE = {
    "KILLED": "The program asked for this. If it still needs the actor, find the call that ended it.",
    "OUT_OF_SCOPE": "An actor ends when its last handle is dropped. To keep it, keep a handle, or give it a "
    'name and lifetime="detached".',
}


def _restart_budget(record: Record, loss: Event) -> str:
    budget = record.attributes.get("max_restarts")
    restartable = loss.reason in (*endings.OF_THE_WORKER, *endings.OF_THE_NODE, "TIMEOUT")
    if record.state != "DEAD" or budget is None or not restartable:
        return ""
    return (
        f"It has no restart left (max_restarts={budget})."
        if budget
        else "Its max_restarts is 0, so it stays dead."
    )


def _restarts(events: Sequence[Event]) -> Section:
    rows = [
        [wording.clock(event.time), event.reason, wording.first_line(event.message, 100)]
        for event in events
        if event.name == "actor.restarting"
    ]
    return Section("Restarts", ["time", "reason", "message"], rows[-20:])


def placement_group(record: Record, evidence: Evidence) -> Diagnosis:
    title = wording.titled(record)
    if record.state == "CREATED":
        diagnosis = Diagnosis(
            f"{title} is placed, and keeps its resources until it is removed.", "", trouble=False
        )
    elif record.state == "REMOVED":
        ending = endings.because(record.reason) if record.reason not in (None, "KILLED") else "."
        diagnosis = endings.until_then(
            Diagnosis(f"{title} was removed{ending}", trouble=False), record, evidence
        )
    else:
        diagnosis = _unplaced(record, evidence) or waits.unexplained(record, evidence)
        wait = evidence.wait_of(record.entity_id)
        diagnosis.summary = wording.paragraph(
            diagnosis.summary,
            f"Bundle {wait.attributes['bundle']} does not fit with the strategy {record.attributes.get('strategy')}."
            if wait and wait.attributes.get("bundle") is not None
            else "",
            "It was placed before, but one of its nodes has gone." if record.state == "RESCHEDULING" else "",
        )
        if diagnosis.reason in ("INFEASIBLE", "RESOURCES_BUSY") and wait:
            diagnosis.advice += " Fewer or smaller bundles, or a looser strategy, may also fit."
    bundles = record.attributes.get("bundles") or []
    nodes = record.attributes.get("bundle_nodes") if record.state == "CREATED" else None
    rows = [
        [index, wording.resources(bundle), nodes[index] if nodes else None]
        for index, bundle in enumerate(bundles)
    ]
    diagnosis.sections = [*diagnosis.sections, Section("Bundles", ["bundle", "resources", "node"], rows)]
    return diagnosis


def attention(evidence: Evidence) -> Iterable[Record]:
    yield from evidence.records("actor", states=["PENDING", "RESTARTING"], limit=50)
    yield from evidence.records("placement_group", states=["PENDING", "RESCHEDULING"], limit=50)


EXPLAINERS = {"actor": actor, "placement_group": placement_group}

"""How a training run stands: who failed first, who is slow, and who has not come to a report."""

from collections.abc import Iterable

from obsray.base import formatting
from obsray.explain import endings, wording
from obsray.explain.evidence import Event, Evidence, Record
from obsray.explain.model import Diagnosis, Section

_RECENT = 10


def _pace(reports: list[Event], actors: list[str]) -> tuple[str, list[Section]]:
    """Names a straggler only if it was one in most of the recent reports."""
    if not reports:
        return "", []
    last = reports[-1].attributes
    steps = zip(actors, last["step_seconds"], last["own_seconds"], strict=False)
    rows = [
        [
            rank,
            wording.short(actor),
            formatting.seconds(whole),
            formatting.seconds(own),
            formatting.seconds(max(whole - own, 0)),
        ]
        for rank, (actor, whole, own) in enumerate(steps)
    ]
    sections = [Section("Time between reports", ["rank", "actor", "in all", "working", "waiting"], rows)]
    slow = last["straggler"]
    if slow is None or 2 * sum(each.attributes["straggler"] == slow for each in reports) <= len(reports):
        return "", sections
    others = [seconds for rank, seconds in enumerate(last["own_seconds"]) if rank != slow]
    text = (
        f"Rank {slow} is the straggler, the slowest worker: it works for "
        f"{formatting.seconds(last['own_seconds'][slow])} between reports, and no other rank for more than "
        f"{formatting.seconds(max(others))}."
    )
    return text, sections


def _progress(reports: list[Event], checkpoints: list[Event]) -> str:
    if not reports:
        return "It has no report yet."
    last = reports[-1].attributes
    values = [f"{name} {value:.4g}" for name, value in last["metrics"].items() if value is not None]
    saved = f"Its latest checkpoint is {checkpoints[-1].attributes['checkpoint']}." if checkpoints else ""
    latest = f", the last with {wording.listing(values)}" if values else ""
    made = wording.count(last["reports"], "report")
    return f"Its workers have made {made}{latest}. {saved or 'It has no checkpoint.'}"


def _failed(name: str, ending: Event, progress: str, sections: list[Section]) -> Diagnosis:
    died = ending.reason == "ACTOR_DIED"
    return Diagnosis(
        wording.paragraph(f"{name} failed.", wording.sentence(ending.message), progress),
        advice="" if died else "Fix the error, and run again with the same name to resume.",
        cause=ending.attributes.get("actor") if died else None,
        sections=[*endings.text_section("Traceback", ending.attributes.get("traceback")), *sections],
    )


def train_run(record: Record, evidence: Evidence) -> Diagnosis:
    def events(name: str, limit: int = 1) -> list[Event]:
        return evidence.events(record.entity_id, name=f"train_run.{name}", limit=limit)

    name, reports = wording.titled(record), events("reported", _RECENT)
    progress = _progress(reports, events("checkpointed"))
    slow, sections = _pace(reports, record.attributes.get("actors") or [])
    restarts = sorted(events("restarting", _RECENT) + events("moved", _RECENT), key=lambda each: each.time)
    if restarts:
        rows = [[wording.clock(each.time), each.reason, each.message] for each in restarts[-_RECENT:]]
        sections.append(Section("Restarts", ["time", "reason", "message"], rows))
        times = wording.count(record.attributes["restarts"], "time")
        progress += (
            f" It has restarted {times}. The last cause was this: {wording.sentence(restarts[-1].message)}"
        )
    latest = evidence.events(record.entity_id, limit=1)[-1]
    if record.inferred or record.state == "STOPPED":
        summary = wording.paragraph(f"{name} was cut short: {wording.sentence(record.message)}", progress)
        advice = "Run it again with the same name to resume."
        return Diagnosis(summary, advice=advice, sections=sections, trouble=record.state == "FAILED")
    if record.state == "FAILED":
        return _failed(name, latest, progress, sections)
    if record.state == "PENDING":
        return _pending(record, evidence, progress if restarts else "", sections)
    if latest.name == "train_run.waiting":
        stacks = [Section(f"Where rank {r} is", text=text) for r, text in latest.attributes["stacks"].items()]
        since = latest.attributes.get("since")
        began = since or latest.attributes.get("noticed", latest.time)
        waited = ("" if since else "over ") + wording.duration(evidence.now - began)
        return Diagnosis(
            wording.paragraph(f"{name} has waited for {waited}: {latest.message}.", progress),
            reason="DEPENDENCY",
            advice="Every rank must call `report` and each collective equally often. See where the late rank is.",
            sections=[*stacks, *sections],
        )
    running = record.state == "RUNNING"
    return Diagnosis(
        wording.paragraph(f"{name} {'is training' if running else 'has finished'}.", slow, progress),
        reason="",
        advice="Compare that rank's share of the data, and the load on its node." if slow else "",
        sections=sections,
        trouble=running and bool(slow),
    )


def _pending(record: Record, evidence: Evidence, progress: str, sections: list[Section]) -> Diagnosis:
    group = evidence.record(record.attributes["placement_group"], "placement_group")
    workers = wording.count(record.attributes["workers"], "worker")
    if group is not None and group.state != "CREATED":
        each = wording.resources(record.attributes["resources"])
        summary = f"{wording.titled(record)} waits for room for {workers} ({each} each)."
        return Diagnosis(wording.paragraph(summary, progress), "PLACEMENT_GROUP", "", group, sections)
    actors = evidence.records("actor", states=["PENDING"], job_id=record.job_id)
    starting = next((actor for actor in actors if actor.label == "TrainWorker"), None)
    summary = wording.paragraph(
        f"{wording.titled(record)} is starting its {workers} and connecting them.", progress
    )
    return Diagnosis(summary, "WORKER_STARTING", cause=starting, sections=sections, trouble=False)


def attention(evidence: Evidence) -> Iterable[Record]:
    return evidence.records("train_run", states=["PENDING", "RUNNING", "FAILED"])


EXPLAINERS = {"train_run": train_run}

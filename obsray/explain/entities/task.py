"""Tasks: waiting, running, slow, failed or cancelled."""

from collections.abc import Sequence

from obsray.explain import endings, timing, waits, wording
from obsray.explain.attempts import FINAL
from obsray.explain.entities import breakpoint
from obsray.explain.evidence import JOB_WIDE_ENDINGS, Event, Evidence, Record
from obsray.explain.model import Diagnosis, Section

SLOW = 2.0
"""An attempt is slow if it took this many times the median of its label."""
NOTICEABLE = wording.SECOND // 10
BLOCKED_AFTER = wording.SECOND
"""How long a wait has lasted when `task.blocked` is written."""


def task(record: Record, evidence: Evidence) -> Diagnosis:
    events = evidence.events(record.entity_id)
    own = [event for event in events if event.attempt == record.attempt]
    final = endings.last_named(own, *FINAL)
    if final is None:
        explain_open = _running if record.state == "RUNNING" else _pending
        diagnosis = waits.in_deadlock(record, evidence) or explain_open(record, own, evidence)
    elif record.state == "FINISHED":
        diagnosis = _finished(record, final, evidence)
    else:
        diagnosis = endings.until_then(_ended_badly(record, final, own, evidence), record, evidence)
    diagnosis.sections = [*diagnosis.sections, _attempts(events)]
    return diagnosis


def _pending(record: Record, events: Sequence[Event], evidence: Evidence) -> Diagnosis:
    opening = waits.opening(record, evidence)
    said = [event for event in events if event.name == "task.waiting"]
    for_arguments = [event for event in said if event.reason == "DEPENDENCY"]
    arguments = for_arguments[-1].attributes.get("arguments") or [] if for_arguments else []
    if lacking := waits.lacking(arguments, evidence):
        return waits.for_results(opening, lacking)
    actor = evidence.record(record.attributes.get("actor") or "")
    if actor and (diagnosis := waits.for_actor(opening, actor, evidence)):
        return diagnosis
    if wait := evidence.wait_of(record.attributes.get("queue") or ""):
        return waits.as_recorded(opening, wait, evidence)
    if said and said[-1].reason != "DEPENDENCY" and not record.attributes.get("queue"):
        return waits.as_recorded(opening, said[-1], evidence)
    if for_arguments and (diagnosis := waits.for_owners(opening, for_arguments[-1])):
        return diagnosis
    if for_arguments and (not arguments or len(evidence.several(arguments)) < len(arguments)):
        return Diagnosis(
            f"{opening} an argument. The history does not say which task produces it.", "DEPENDENCY"
        )
    return waits.unexplained(record, evidence)


def _running(record: Record, events: Sequence[Event], evidence: Evidence) -> Diagnosis:
    title, ran = wording.titled(record), evidence.now - waits.began(record)
    if stop := evidence.breakpoint_of(record.entity_id):
        return breakpoint.diagnosis(stop, title, evidence)
    blocked = evidence.blocked().get(record.entity_id)
    if blocked is not None:
        waited = wording.duration(evidence.now - blocked.time + BLOCKED_AFTER)
        opening = f"{title} is blocked. It has waited {waited} for"
        if lacking := waits.lacking(blocked.attributes.get("targets") or [], evidence):
            return waits.for_results(opening, lacking)
        if blocked.reason not in (None, "DEPENDENCY"):
            return waits.as_recorded(opening, blocked, evidence)
        unknown = Diagnosis(
            f"{opening} a value. The history does not say which task produces it.", "DEPENDENCY"
        )
        return waits.for_owners(opening, blocked) or unknown
    typical = evidence.typical(record.label, record.job_id)
    usual = f" Such tasks usually run for {wording.duration(typical.phases.running)}." if typical else ""
    where = f" on node {wording.short(record.node_id)}" if record.node_id else ""
    advice = "Run `obsray profile` with its id to see what its code was doing."
    if evidence.live:
        advice = f"`obsray stack {wording.short(record.entity_id)}` shows what it is doing."
    return Diagnosis(
        f"{title} has been running for {wording.duration(ran)}{where}.{usual}",
        reason="",
        advice=advice,
        sections=endings.last_output(record.entity_id, evidence),
        trouble=False,
    )


def _finished(record: Record, final: Event, evidence: Evidence) -> Diagnosis:
    title = wording.titled(record)
    retried = f" at attempt {record.attempt + 1}" if record.attempt else ""
    spent = timing.phases(final.attributes, final.time)
    if spent is None:
        return Diagnosis(
            f"{title} finished{retried}. The history does not say where its time went.", trouble=False
        )
    names = _CALL_PHASES if final.attributes.get("actor") else _PHASES
    typical = evidence.typical(record.label, record.job_id)
    medians = typical.phases if typical and typical.attempts > 1 else None
    excess = [own - usual for own, usual in zip(spent, medians or (0, 0, 0, 0), strict=True)]
    worst = excess.index(max(excess))
    summary = f"{title} finished{retried} in {wording.duration(spent.total)}"
    rows = [[name, wording.duration(own)] for name, own in zip(names, spent, strict=True)]
    columns = ["phase", "time"]
    slow = spent[worst] > NOTICEABLE and worst != _RUNNING
    if typical and medians:
        slow = excess[worst] > NOTICEABLE and spent.total > SLOW * typical.total
        summary += (
            f". The median of {typical.attempts:,} tasks with its label is {wording.duration(typical.total)}"
        )
        columns.append("median")
        for row, usual in zip(rows, medians, strict=True):
            row.append(wording.duration(usual))
    stands_out = worst if slow else spent.index(max(spent))
    last_argument = (
        _last_to_finish(final.attributes.get("arguments") or [], evidence) if slow and not worst else None
    )
    return Diagnosis(
        f"{summary}. It spent {wording.duration(spent[stands_out])} {names[stands_out]}.",
        reason="",
        advice=(_CALL_ADVICE if final.attributes.get("actor") else _ADVICE)[worst] if slow else "",
        cause=last_argument,
        sections=[Section("Where its time went", columns, [row for row in rows if row[0]])],
        trouble=False,
    )


_RUNNING = 3
_PHASES = ("waiting for arguments", "waiting for resources", "waiting for a worker", "running")
_CALL_PHASES = ("waiting for arguments", "waiting for its actor", "", "running")
_ADVICE = (
    "It waited for its arguments. Speed up the task that produced the last of them.",
    "Other work held the resources. Ask for less, or add a node.",
    "Its worker was starting, or finishing tasks that were sent ahead of it.",
    "Its own code took the time. Run `obsray profile` with its id to see which lines were slow.",
)
_CALL_ADVICE = (
    _ADVICE[0],
    "Its actor was starting or busy. Raise max_concurrency, or use more actors.",
    "",
    _ADVICE[3],
)


_TIMEOUT_ADVICE = (
    "The stack shows what it was doing, and `obsray profile` with its id shows where the time went. "
    "Raise timeout_s if it needs longer."
)


def _last_to_finish(task_ids: Sequence[str], evidence: Evidence) -> Record | None:
    return max(evidence.several(task_ids).values(), key=lambda maker: maker.ended or 0, default=None)


def _ended_badly(record: Record, final: Event, events: Sequence[Event], evidence: Evidence) -> Diagnosis:
    title, details = wording.titled(record), final.attributes
    retry = "It will be tried again." if details.get("will_retry") else ""
    times = f" at attempt {record.attempt + 1}" if record.attempt else ""
    sections = endings.text_section("Traceback", details.get("traceback"))
    if "\n" in (final.message or "").strip() and not sections:
        sections = endings.text_section("Message", final.message)
    if any(event.name == "task.running" for event in events):
        sections += endings.last_output(record.entity_id, evidence)
    if final.reason == "EXCEPTION":
        diagnosis = _raised(record, final, evidence)
        diagnosis.summary, diagnosis.sections = wording.paragraph(diagnosis.summary, retry), sections
        return diagnosis
    if final.reason == "TIMEOUT":
        summary = wording.paragraph(f"{title} failed{times}{endings.how(final, None)}", retry)
        stack = endings.text_section("Its stack when the time was up", details.get("stack"))
        return Diagnosis(summary, final.reason, _TIMEOUT_ADVICE, sections=[*stack, *sections])
    verb = "was cancelled" if record.state == "CANCELLED" else "failed"
    owner = next((event.id.partition(":")[0] for event in events if event.name == "task.submitted"), None)
    cause = _failed_input(final, evidence) or endings.cause_of(final, evidence, owner)
    summary = wording.paragraph(
        f"{title} {verb}{times}{endings.how(final, cause)}", endings.inferred(record), retry
    )
    advice = endings.advice_for(final)
    if final.reason == "JOB_ENDED":
        advice = "The driver ended while this was unfinished. Call get or wait on it first, if you need it."
    return Diagnosis(
        summary, final.reason, advice, cause, sections, trouble=final.reason not in endings.INTENDED
    )


def _raised(record: Record, final: Event, evidence: Evidence) -> Diagnosis:
    kind, message = final.attributes.get("error_type") or "an exception", wording.first_line(final.message)
    error = message if message.startswith(kind) else ": ".join(filter(None, [kind, message]))
    times = f", at attempt {record.attempt + 1}," if record.attempt else ""
    summary = wording.sentence(f"{wording.titled(record)}{times} raised {error}")
    children = evidence.failed_during(record, parent=record.entity_id)
    quoting = f"{final.message}\n{final.attributes.get('traceback')}"
    if cause := endings.cause_of(final, evidence) or endings.quoted_failure(quoting, children):
        return Diagnosis(summary, final.reason, cause=cause)
    advice = "The error came from the task's own code. The traceback shows where."
    if not record.attempt and not final.attributes.get("will_retry"):
        advice += " If another try might succeed, set retry_exceptions."
    return Diagnosis(summary, final.reason, advice)


def _failed_input(final: Event, evidence: Evidence) -> Record | None:
    """The lost object, failed argument or dead actor that the attempt could not do without."""
    details = final.attributes
    if details.get("object") and (losses := evidence.events(details["object"], name="object.lost")):
        return evidence.as_left_by(losses[-1])
    if final.reason == "DEPENDENCY_FAILED":
        return evidence.record(details.get("dependency") or "")
    if details.get("actor") and final.reason not in ("CANCELLED", "OUT_OF_DESCRIPTORS", *JOB_WIDE_ENDINGS):
        deaths = [
            e for e in evidence.events(details["actor"]) if e.name in ("actor.restarting", "actor.dead")
        ]
        if deaths:
            return evidence.as_left_by(min(deaths, key=lambda death: abs(death.time - final.time)))
    return None


def _attempts(events: Sequence[Event]) -> Section:
    numbers = sorted({event.attempt or 0 for event in events})
    rows = []
    for number in numbers:
        own = [event for event in events if (event.attempt or 0) == number]
        last = endings.last_named(own, *FINAL) or own[-1]
        rows.append(
            [number + 1, last.state, last.reason, last.node_id, wording.first_line(last.message, 100)]
        )
    return Section(
        "Attempts", ["attempt", "state", "reason", "node", "message"], rows if len(rows) > 1 else []
    )


def queue(record: Record, evidence: Evidence) -> Diagnosis:
    wait = evidence.wait_of(record.entity_id)
    if wait is None:
        return Diagnosis(f"No task waits in the queue of {wording.named(record)} now.", "", trouble=False)
    waited = wording.duration(evidence.now - waits.began(record))
    opening = f"The tasks in the queue of {wording.named(record)} have waited {waited} for"
    return waits.as_recorded(opening, wait, evidence)


EXPLAINERS = {"task": task, "queue": queue}

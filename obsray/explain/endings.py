"""What tasks, actors and other entities share when they end: the words for a reason, and its cause."""

from collections.abc import Sequence

from obsray.base import system
from obsray.explain import wording
from obsray.explain.evidence import JOB_WIDE_ENDINGS, Event, Evidence, Record
from obsray.explain.model import Diagnosis, Section
from obsray.telemetry import catalogue

_LAST_LINES = 20

OF_THE_NODE = ("NODE_DIED", "PREEMPTED", "DRAINED", "HEARTBEAT_LOST")
OF_THE_WORKER = ("WORKER_DIED", "OUT_OF_MEMORY")
INTENDED = ("KILLED", "CANCELLED", "OUT_OF_SCOPE", "JOB_ENDED", "DRAINED", "IDLE", "SHUTDOWN")

ADVICE = {
    "CLUSTER_LOST": "Every process ended without recording why, as when a machine stops or all get SIGKILL. "
    "Run `obsray audit` to see how much of the history is complete.",
    "UNSCHEDULABLE": "Check the node id or the placement group in its scheduling_strategy. "
    "With soft=True, work that is tied to a missing node runs on another.",
    "OUT_OF_DESCRIPTORS": "Close files that are not needed, or raise the hard limit (`ulimit -Hn`, `LimitNOFILE`).",
    "TIMEOUT": "The call did not stop when it was interrupted: it was in C code, or caught the exception, or was "
    "cleaning up. Give that code a time limit of its own, or raise timeout_s or OBSRAY_TIMEOUT_GRACE.",
    "OUT_OF_PORTS": "Each worker, actor and driver takes one port. Start the node with a wider range "
    "(--min-worker-port, --max-worker-port), or use fewer actors on it.",
    "RUNTIME_ENV": "Correct the runtime_env option. The error message ends with the installer's last lines.",
    "OWNER_DIED": "A task, actor or object ends with the process that created it. Create it from the "
    'driver or a long-lived actor, or give an actor lifetime="detached".',
    "OBJECT_STORE_FULL": "Drop references that are no longer needed, or raise object_store_memory.",
}


def because(reason: str | None) -> str:
    """The catalogue's own sentence for a reason, as the end of ours."""
    if reason is None:
        return ". The history gives no reason."
    spec = catalogue.reasons().get(reason)
    return f": {spec.doc[0].lower()}{spec.doc[1:]}" if spec else f" ({reason})."


def how(ending: Event, cause: Record | None) -> str:
    """The end of a sentence about an ending. Its own message is used unless the cause will say it better."""
    said = wording.first_line(ending.message)
    if user := ending.attributes.get("cancelled_by"):
        return f": {user} ran `obsray cancel`{f' on its {cause.entity}' if cause else ''}."
    return because(ending.reason) if cause or not said else f": {said.removesuffix('.')}."


def advice_for(ending: Event) -> str:
    if ending.reason == "UNSCHEDULABLE" and "its job's max_resources" in (ending.message or ""):
        return "Ask for less, or start the job with a higher max_resources. Another node would not help."
    return ADVICE.get(ending.reason or "", "")


def last_output(entity_id: str, evidence: Evidence) -> list[Section]:
    lines = [line for line in evidence.logs(entity_id, 10 * _LAST_LINES) if not system.is_own_frame(line)]
    return text_section("Last output", lines[-_LAST_LINES:])


def last_named(events: Sequence[Event], *names: str) -> Event | None:
    """An observed event outranks an inferred one, whichever came later."""
    matching = [event for event in events if event.name in names]
    return max(reversed(matching), key=lambda event: not event.inferred, default=None)


def inferred(record: Record) -> str:
    return (
        "No process recorded this ending, so obsray inferred it from other events." if record.inferred else ""
    )


def cause_of(ending: Event, evidence: Evidence, owner: str | None = None) -> Record | None:
    """The entity whose own ending explains this one. It counts only if the history shows that it ended."""
    if (earlier := evidence.event(ending.caused_by)) and earlier.entity_id not in (None, ending.entity_id):
        return evidence.as_left_by(earlier)
    if ending.reason in OF_THE_WORKER:
        return _ended(ending.worker_id, evidence)
    if ending.reason in OF_THE_NODE:
        return _ended(ending.node_id, evidence)
    if ending.reason == "OWNER_DIED":
        return _ended(owner, evidence) or _ended(ending.job_id, evidence)
    if ending.reason == "DRIVER_DIED":
        return _ended(ending.job_id, evidence)
    if ending.reason == "RUNTIME_ENV":
        return build_of(ending, "FAILED", evidence)
    return None


def build_of(event: Event, state: str, evidence: Evidence) -> Record | None:
    """The latest build in that state of the runtime environment that an event names."""
    digest = event.attributes.get("runtime_env")
    builds = evidence.records("runtime_env", states=[state], attributes={"digest": digest}) if digest else []
    return builds[-1] if builds else None


def _ended(entity_id: str | None, evidence: Evidence) -> Record | None:
    record = evidence.record(entity_id or "")
    return record if record and record.ended is not None else None


def until_then(diagnosis: Diagnosis, record: Record, evidence: Evidence) -> Diagnosis:
    """What the end of its job cut short is explained further by what it was waiting for."""
    if record.reason not in JOB_WIDE_ENDINGS or record.ended is None:
        return diagnosis
    moment = evidence.before_the_end(record.job_id, record.ended)
    before = evidence.at(moment).record(record.entity_id)
    if before is None or before.ended is not None:
        return diagnosis
    working = before.state in ("RUNNING", "ALIVE", "CREATED")
    then = evidence.at(moment)
    if working and before.entity_id not in then.blocked() and not then.breakpoint_of(before.entity_id):
        return diagnosis
    if isinstance(diagnosis.cause, Record):
        diagnosis.summary = wording.paragraph(diagnosis.summary, wording.sentence(diagnosis.cause.message))
    diagnosis.summary = wording.paragraph(diagnosis.summary, "What follows describes it just before that.")
    diagnosis.cause, diagnosis.as_of, diagnosis.advice = before, moment, ""
    return diagnosis


def text_section(title: str, text: str | Sequence[str] | None) -> list[Section]:
    joined = text if isinstance(text, str) else "\n".join(text or ())
    return [Section(title, text=joined.rstrip())] if joined.strip() else []


def quoted_failure(quoting: str, candidates: Sequence[Record]) -> Record | None:
    """The failed task whose error is repeated in this traceback, which `get` therefore raised again."""
    for task in reversed(candidates):
        if task.entity_id[:8] in quoting or (task.message and wording.first_line(task.message) in quoting):
            return task
    return None

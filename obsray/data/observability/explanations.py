"""Data: what limits a dataset, what an operator waits for, and where either failed."""

from collections.abc import Iterable

from obsray.base import formatting
from obsray.explain import endings, wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.model import Diagnosis, Section

UNASKED_NS = 25 * 10**9
"""While its consumer waits for it, a dataset reports at least every 10 s."""
_SETBACKS = {
    "resumed_inputs": ("input", "It skipped {} that an earlier run had written."),
    "retries": ("task", "It retried {}."),
    "rebuilds": ("task", "It ran {} again to replace lost blocks."),
    "bad_rows": ("bad row", "It set {} aside in DataContext.bad_rows_path."),
    "errored_blocks": ("block", "It dropped {} after errors, as DataContext.max_errored_blocks allows."),
}


def operators_of(record: Record, evidence: Evidence) -> list[Record]:
    listed = record.attributes.get("operators") or []
    found = evidence.several(listed)
    return [found[entity_id] for entity_id in listed if entity_id in found]


def is_waiting(operator: Record) -> bool:
    return operator.state == "RUNNING" and operator.last == "operator.waiting"


def _seconds(seconds: float | None) -> str:
    return formatting.seconds(seconds or 0)


def _made(record: Record) -> str:
    facts = record.attributes
    return f"{wording.count(facts.get('rows', 0), 'row')} ({wording.size(facts.get('bytes', 0))})"


def setbacks(record: Record) -> str:
    """What went wrong along the way without ending it, and what an earlier run had done."""
    return " ".join(
        text.format(wording.count(record.attributes[name], noun))
        for name, (noun, text) in _SETBACKS.items()
        if record.attributes.get(name)
    )


def _operators_section(operators: list[Record]) -> Section:
    rows = [
        [
            op.label,
            op.state,
            f"{op.attributes.get('rows', 0):,}",
            wording.size(op.attributes.get("bytes", 0)),
            op.attributes.get("tasks", 0),
            _seconds(op.attributes.get("busy_seconds")),
            _seconds(op.attributes.get("held_back_seconds")),
        ]
        for op in operators
    ]
    return Section("Operators", ["operator", "state", "rows", "size", "tasks", "task time", "paused"], rows)


def dataset(record: Record, evidence: Evidence) -> Diagnosis:
    name, facts = wording.titled(record), record.attributes
    operators = operators_of(record, evidence)
    sections = [_operators_section(operators)]
    if record.inferred:
        return Diagnosis(f"{name} did not finish. {endings.inferred(record)}", sections=sections)
    if record.state == "FAILED":
        cause = facts.get("failed_operator")
        summary = f"{name} failed after {_seconds(facts.get('seconds'))}."
        return Diagnosis(summary if cause else f"{summary} {record.message}", cause=cause, sections=sections)
    if waiting := next(filter(is_waiting, operators), None):
        summary = f"{name} is held up by its operator {waiting.label}."
        return Diagnosis(summary, reason=waiting.reason, cause=waiting.entity_id, sections=sections)
    if record.state != "RUNNING":
        verb = "produced" if record.state == "FINISHED" else "was stopped early, after it had produced"
        summary = f"{name} {verb} {_made(record)} in {_seconds(facts.get('seconds'))}."
        if "path" in facts:
            summary += f" They are in {wording.count(facts['files'], 'file')} in {facts['path']}."
    elif (silence := evidence.now - evidence.events(record.entity_id, limit=1)[-1].time) > UNASKED_NS:
        return Diagnosis(
            f"{name} is paused: the code that reads it has not asked for a block in {wording.duration(silence)}.",
            advice="A dataset runs only while something reads it. Look at what the loop over it is doing.",
            sections=sections,
            trouble=False,
        )
    else:
        age = wording.duration(evidence.lasted(record))
        summary = f"{name} has run for {age}, and has produced {_made(record)}."
    limit = f"Its bottleneck is {facts['bottleneck']}. {facts['finding']}" if facts.get("bottleneck") else ""
    return Diagnosis(
        wording.paragraph(summary, setbacks(record), limit),
        advice=facts.get("advice") or "",
        cause=facts.get("bottleneck_operator"),
        sections=sections,
        trouble=False,
    )


def operator(record: Record, evidence: Evidence) -> Diagnosis:
    name, facts = wording.titled(record), record.attributes
    if record.inferred:
        return Diagnosis(f"{name} did not finish. {endings.inferred(record)}")
    if record.state == "FAILED":
        in_code = record.reason == "EXCEPTION"
        return Diagnosis(
            wording.paragraph(f"{name} failed.", wording.sentence(record.message)),
            advice="Fix the function or the file that the error names." if in_code else "",
            cause=facts.get("task"),
        )
    if is_waiting(record):
        return Diagnosis(record.message or f"{name} is waiting.", cause=facts.get("waits_for"))
    if record.state == "PENDING":
        if record.message:
            return Diagnosis(f"{name} has not started. {record.message}", trouble=False)
        return Diagnosis(f"{name} waits for blocks from the operators before it.", trouble=False)
    stages = [
        [stage["name"], f"{stage['rows']:,}", wording.size(stage["bytes"]), _seconds(stage["seconds"])]
        for stage in facts.get("stages") or ()
    ]
    verb = {"RUNNING": "has produced", "FINISHED": "produced"}.get(
        record.state or "", "was stopped after producing"
    )
    summary = f"{name} {verb} {_made(record)} from {wording.count(facts.get('tasks', 0), 'task')}."
    if facts.get("held_back_seconds", 0) >= 0.1:
        summary += (
            f" It was paused for {_seconds(facts['held_back_seconds'])} as its output was not read in time."
        )
    return Diagnosis(
        wording.paragraph(summary, setbacks(record)),
        sections=[Section("Stages", ["stage", "rows", "size", "time"], stages)],
        trouble=False,
    )


def attention(evidence: Evidence) -> Iterable[Record]:
    waiting = filter(is_waiting, evidence.records("operator", states=["RUNNING"]))
    held_up = evidence.several([op.attributes["dataset"] for op in waiting])
    return [*evidence.records("dataset", states=["FAILED"], limit=100), *held_up.values()]


EXPLAINERS = {"dataset": dataset, "operator": operator}

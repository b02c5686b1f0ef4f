"""Follows one entity's explainer to the next, from the symptom to the root cause."""

import contextlib
import functools
from collections.abc import Callable

from obsray.explain import endings, hooks, wording
from obsray.explain.answers import Explanation
from obsray.explain.evidence import Evidence, Record
from obsray.explain.model import Diagnosis, Link, Section
from obsray.telemetry import parts

MOST_LINKS = 40
SHOWN_IN_A_ROW = 4
"""After this many tasks that only pass on a dependency, the rest of them are stepped over at once."""
MOST_STEPPED_OVER = 100_000

_PASSED_ON = {"DEPENDENCY": "PENDING", "DEPENDENCY_FAILED": "FAILED"}


@functools.cache
def _explainers(entity: str) -> list[Callable[[Record, Evidence], Diagnosis | None]]:
    return [table[entity] for table in reversed(hooks.declared("EXPLAINERS")) if entity in table]


def _diagnose(record: Record, evidence: Evidence) -> Diagnosis:
    """A library's explainer that fails is reported and passed over, so that it cannot hide other answers."""
    for explainer in _explainers(record.entity):
        is_core = explainer.__module__.startswith("obsray.explain.")
        with contextlib.nullcontext() if is_core else parts.guarded(f"{record.entity} explainer"):
            if diagnosis := explainer(record, evidence):
                return diagnosis
    return as_recorded(record, evidence)


def explain(subject: Record, evidence: Evidence) -> Explanation:
    chain: list[Link] = []
    sections: list[Section] = []
    advice = ""
    seen: set[tuple[str, int | None, str | None]] = set()
    record: Record | None = subject
    while record is not None and (key := (record.entity_id, record.attempt, record.state)) not in seen:
        if len(chain) >= MOST_LINKS:
            advice = (
                f"There are more causes than fit here. Run `obsray why {record.entity_id}` to follow them."
            )
            break
        seen.add(key)
        diagnosis = _diagnose(record, evidence)
        reason = record.reason if diagnosis.reason is None else diagnosis.reason or None
        chain.append(Link.to(record, reason, diagnosis.summary, diagnosis.trouble))
        chain += diagnosis.through
        _gather(sections, diagnosis, None if record.entity_id == subject.entity_id else record)
        advice = diagnosis.advice if reason == "DEADLOCK" else advice or diagnosis.advice
        evidence = evidence if diagnosis.as_of is None else evidence.at(diagnosis.as_of)
        record = evidence.record(diagnosis.cause) if isinstance(diagnosis.cause, str) else diagnosis.cause
        if record is not None:
            record = _step_over(record, chain, evidence)
    first = chain[0]
    advice = advice or _default_advice(chain)
    who = (first.entity, first.entity_id, first.label, first.state)
    return Explanation(*who, first.reason, first.summary, advice, chain, sections)


def _gather(sections: list[Section], diagnosis: Diagnosis, cause: Record | None) -> None:
    """Leave out what is empty, and a traceback that an earlier link has shown."""
    for section in diagnosis.sections:
        repeated = section.text and any(_lines(section) <= _lines(other) for other in sections)
        if (section.rows or section.text) and not repeated:
            title = f"{section.title}, for {wording.named(cause)}" if cause else section.title
            sections.append(Section(title, section.columns, section.rows, section.text))


def _lines(section: Section) -> set[str]:
    return set(section.text.splitlines())


def _default_advice(chain: list[Link]) -> str:
    if not any(link.trouble for link in chain):
        return "No problem was found. Its history was checked for stuck waits and for failures."
    last = wording.brief_id(chain[-1].entity, chain[-1].entity_id)
    return f"The history shows no further cause. Run `obsray events --for {last}` to see all of its events."


def _step_over(record: Record, chain: list[Link], evidence: Evidence) -> Record:
    """The far end of a long line of tasks, each of which only waits for the next, or failed with it."""
    recent = {(link.entity, link.state, link.reason) for link in chain[-SHOWN_IN_A_ROW:]}
    reason = chain[-1].reason or ""
    if len(chain) < SHOWN_IN_A_ROW or recent != {("task", _PASSED_ON.get(reason), reason)}:
        return record
    alike = evidence.records(
        "task", states=[_PASSED_ON[reason]], job_id=record.job_id, limit=MOST_STEPPED_OVER
    )
    unvisited = {task.entity_id: task for task in alike}
    end, steps = record, 0
    while unvisited.pop(end.entity_id, None) and end.reason == reason:
        inputs = [failed] if (failed := end.attributes.get("dependency")) else end.attributes.get("arguments")
        further = next((unvisited[key] for key in inputs or () if key in unvisited), None)
        if further is None:
            break
        end, steps = further, steps + 1
    if steps < 2:
        return record
    fate = "waits for the next" if reason == "DEPENDENCY" else "failed because the next one did"
    summary = f"There are {steps:,} more tasks in this chain, from {wording.named(record)} on. Each {fate}."
    chain.append(Link.to(record, reason, summary))
    return end


def as_recorded(record: Record, evidence: Evidence) -> Diagnosis:
    """For an entity without an explainer: its state, what its last event said, and what caused that."""
    ending = endings.because(record.reason) if record.reason else "."
    opening = f"{wording.titled(record)} {wording.state(record.state)}{ending}"
    summary = wording.paragraph(opening, wording.sentence(record.message), endings.inferred(record))
    earlier = evidence.event(record.caused_by)
    return Diagnosis(
        summary,
        advice=endings.ADVICE.get(record.reason or "", ""),
        cause=evidence.as_left_by(earlier) if earlier else None,
        sections=endings.text_section("Traceback", record.attributes.get("traceback")),
        trouble=record.severity in ("warning", "error"),
    )

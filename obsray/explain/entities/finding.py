"""Findings: what was found, and whether it is over."""

from obsray.explain import render, wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.findings import recorded
from obsray.explain.model import Diagnosis, Section


def finding(record: Record, evidence: Evidence) -> Diagnosis | None:
    found = next((each for each in recorded.findings(evidence) if each.id == record.entity_id), None)
    if found is None:
        return None
    return Diagnosis(
        wording.paragraph(found.summary, render.how_it_ended(found)),
        found.reason,
        found.advice,
        cause=found.entity_id,
        sections=[Section("Evidence", ["figure", "value"], list(found.evidence.items()))],
    )


EXPLAINERS = {"finding": finding}

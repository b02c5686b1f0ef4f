"""Findings as events, and back."""

from typing import Any

from obsray.explain import render
from obsray.explain.evidence import Event, Evidence
from obsray.explain.model import Finding

MOST_READ = 4000
"""Events. Findings older than these are forgotten."""


def fields_of(finding: Finding) -> dict[str, Any]:
    """Of its `finding.opened` if it is open, and else of its `finding.closed`."""
    fields = {name: getattr(finding, name) for name in ("label", "reason", "job_id", "node_id")}
    if finding.until is None:
        culprit = {name: getattr(finding, name) for name in ("entity", "entity_id", "label")}
        names = ("key", "advice", "affected", "number", "since", "evidence")
        attributes = {"culprit": culprit, **{name: getattr(finding, name) for name in names}}
        return {**fields, "severity": finding.severity, "message": finding.summary, "attributes": attributes}
    attributes = {name: getattr(finding, name) for name in ("ending", "until", "summary", "evidence")}
    return {**fields, "message": render.how_it_ended(finding), "attributes": attributes}


def findings(evidence: Evidence) -> list[Finding]:
    """What the watcher has recorded, oldest first."""
    found: dict[str | None, Finding] = {}
    for event in evidence.events(name="finding.*", limit=MOST_READ) if evidence.has("finding.") else ():
        if event.name == "finding.opened":
            found.setdefault(event.entity_id, _opened(event))
        elif finding := found.get(event.entity_id):
            details = event.attributes
            finding.until, finding.ending = (
                details.get("until", event.time),
                details.get("ending", event.reason),
            )
            finding.summary = details.get("summary", finding.summary)
            finding.evidence = details.get("evidence", finding.evidence)
    return list(found.values())


def open_findings(evidence: Evidence) -> list[Finding]:
    return [finding for finding in findings(evidence) if finding.open]


def _opened(event: Event) -> Finding:
    details = dict(event.attributes)
    return Finding(
        id=event.entity_id or "", reason=event.reason or "", severity=event.severity, summary=event.message or "",
        job_id=event.job_id, node_id=event.node_id, **details.pop("culprit"), **details,
    )  # fmt: skip

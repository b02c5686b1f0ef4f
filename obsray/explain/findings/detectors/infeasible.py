"""INFEASIBLE: work that has waited for a long time, and that no node could run."""

from collections.abc import Iterator

from obsray.explain import hooks, waits, wording
from obsray.explain.findings.detecting import Detector
from obsray.explain.findings.window import Culprit, Window
from obsray.explain.model import Finding

PATIENCE, PATIENCE_WITH_AUTOSCALER = 60, 300
"""Seconds in which a node that fits may be starting."""


def find(window: Window) -> Iterator[Finding]:
    evidence = window.evidence
    scales = any(hook(evidence) is not None for hook in hooks.declared("may_add_nodes"))
    for record, wait, since in window.waiting("INFEASIBLE", PATIENCE_WITH_AUTOSCALER if scales else PATIENCE):
        who = f"Task {wording.named(record)}" if record.entity == "queue" else wording.titled(record)
        waited = window.now - since
        diagnosis = waits.as_recorded(f"{who} has waited {wording.duration(waited)} for", wait, evidence)
        yield Finding(
            **Culprit.of(record)._replace(node_id=None)._asdict(),
            key=f"{record.entity} {record.label}",
            since=since,
            summary=diagnosis.summary,
            advice=diagnosis.advice,
            evidence={"waited_seconds": waited // wording.SECOND},
        )


DETECTORS = [Detector("INFEASIBLE", "work that no node could run", find)]

"""What is wrong in the whole cluster, grouped by root cause."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow.compute as pc

from obsray.explain import chain, deadlock, entities, wording
from obsray.explain.evidence import Evidence, Record
from obsray.explain.model import Affected, Explanation, Link, Problem, Report

RECENT = 3600 * wording.SECOND
"""While a cluster runs, older failures are no longer what is wrong with it now."""
MOST_TRACED = 30
"""Of waits, and of kinds of failure."""

_SEVERITIES = ("error", "warning", "info")
_ENDS_BY_ITSELF = (
    None,
    "DEPENDENCY",
    "RESOURCES_BUSY",
    "WORKER_STARTING",
    "ACTOR_NOT_READY",
    "ACTOR_BUSY",
    "RUNTIME_ENV",
)


class _Symptom(NamedTuple):
    number: int
    record: Record
    evidence: Evidence
    failed: bool = False


def survey(evidence: Evidence) -> Report:
    waiting, failing = list(_waits(evidence)), _failures(evidence)
    problems: dict[object, Problem] = {}
    for symptom in [*waiting[:MOST_TRACED], *_traced(failing[:MOST_TRACED], evidence)]:
        _add(problems, symptom, chain.explain(symptom.record, symptom.evidence))
    found = sorted(
        [*problems.values(), *_telemetry(evidence)],
        key=lambda p: (
            _SEVERITIES.index(p.severity),
            p.reason != "DEADLOCK",
            -sum(a.number for a in p.affected),
        ),
    )
    left_out = max(len(waiting) - MOST_TRACED, 0) + max(len(failing) - MOST_TRACED, 0)
    return Report(evidence.history.cluster_id, evidence.live, _summary(found, left_out, evidence), found)


def _summary(problems: list[Problem], left_out: int, evidence: Evidence) -> str:
    serious = sum(problem.severity != "info" for problem in problems)
    scope = (
        "now, or has failed in the last hour"
        if evidence.live
        else "when the cluster ended, and nothing failed"
    )
    if serious:
        verdict = f"{wording.count(serious, 'problem')}, grouped by cause."
    elif problems:
        verdict = "Nothing has failed. Some work waits its turn." if evidence.live else "Nothing failed."
    else:
        verdict = f"Nothing {'is' if evidence.live else 'was'} stuck {scope}."
    return wording.paragraph(
        verdict, f"{left_out:,} more waits or kinds of failure are left out." if left_out else ""
    )


def _waits(evidence: Evidence) -> Iterator[_Symptom]:
    """For a cluster that has ended, what still waited just before."""
    then = evidence
    if not evidence.live and (jobs := evidence.records("job")):
        last = max(jobs, key=lambda job: job.ended or 0)
        then = evidence.at(evidence.before_the_end(last.entity_id, last.ended or evidence.now))
    for cycle in then.once(deadlock.Deadlocks).cycles():
        yield _Symptom(1, cycle[0].wait.record, then)
    for queue in then.records("queue", states=["WAITING"]):
        yield _Symptom(queue.attributes.get("tasks") or 1, queue, then)
    for attention in entities.declared("attention"):
        yield from (_Symptom(1, record, then) for record in attention(then))


def _failures(evidence: Evidence) -> list[tuple[int, int]]:
    """For each kind of error event, how many there are and the cursor of the latest. The commonest first."""
    since = evidence.now - RECENT if evidence.live else None
    columns = ["cursor", "name", "label", "reason", "message"]
    errors = evidence.history.event_table(columns, severity="error", since=since)
    if not errors.num_rows:
        return []
    error_class = pc.struct_field(pc.extract_regex(errors["message"], r"^(?P<kind>[\w.]+):"), "kind")
    kinds = errors.append_column("kind", error_class).group_by(
        ["name", "label", "reason", "kind"], use_threads=False
    )
    rows = kinds.aggregate([("cursor", "count"), ("cursor", "max")]).to_pylist()
    counted = (
        row
        for row in rows
        if row["reason"] != "DEADLOCK" and not row["name"].startswith(("telemetry.", "user."))
    )
    return sorted(((row["cursor_count"], row["cursor_max"]) for row in counted), reverse=True)


def _traced(failures: list[tuple[int, int]], evidence: Evidence) -> Iterator[_Symptom]:
    for number, cursor in failures:
        for event in evidence.history.events(after=cursor - 1, limit=1):
            if record := evidence.as_left_by(event):
                yield _Symptom(number, record, evidence, failed=True)


def _add(problems: dict[object, Problem], symptom: _Symptom, explanation: Explanation) -> None:
    if not any(link.trouble for link in explanation.chain):
        return
    root = explanation.root
    key: object = root.entity_id
    if root.reason == "DEADLOCK":
        knot = [link for link in explanation.chain if link.reason == "DEADLOCK"]
        root, key = knot[0], frozenset(link.entity_id for link in knot)
    elif root.entity in ("task", "worker") or (root.entity == "actor" and root.state == "PENDING"):
        key = (root.entity, root.label, root.reason, root.summary.partition(" raised ")[2].partition(":")[0])
    if symptom.failed or root.reason == "DEADLOCK":
        severity = "error"
    else:
        severity = (
            "info"
            if root.reason in _ENDS_BY_ITSELF and root.state in ("PENDING", "WAITING", "RUNNING")
            else "warning"
        )
    whole_story = [link for link in explanation.chain if link.reason == "DEADLOCK"] or [root]
    summary = " ".join(link.summary for link in whole_story)
    problem = problems.setdefault(key, Problem(severity, root.reason, summary, explanation.advice, root, []))
    problem.severity = min(problem.severity, severity, key=_SEVERITIES.index)
    if all(each.example.entity_id != explanation.entity_id for each in problem.affected):
        problem.affected.append(Affected(symptom.number, explanation.chain[0]))


def _telemetry(evidence: Evidence) -> Iterator[Problem]:
    """Lost events, and sinks that are still down."""
    events = evidence.events(name="telemetry.*") if evidence.has("telemetry.") else []
    latest = {
        (event.name == "telemetry.gap", event.reason if event.name == "telemetry.gap" else event.label): event
        for event in events
    }
    for event in latest.values():
        if event.severity in ("warning", "error"):
            summary = wording.sentence(event.message or event.name)
            link = Link(event.entity, event.entity_id or "", event.label, event.state, event.reason, summary)
            yield Problem("warning", event.reason, summary, "`obsray audit` has the figures.", link, [])

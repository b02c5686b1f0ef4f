"""What is wrong in the whole cluster, grouped by root cause."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from obsray.explain import chain, deadlock, hooks, render, sharing, wording
from obsray.explain.answers import Explanation, Report
from obsray.explain.evidence import Evidence, Record
from obsray.explain.findings import review
from obsray.explain.findings.review import RECENT
from obsray.explain.model import Affected, Check, Finding, Link, Problem

MOST_TRACED = 30
"""Of waits, and of kinds of failure."""

MOST_COUNTED = 5000
"""With more tasks pending than this, a queue is counted by its first task's label."""

_NOT_FAILURES = ("telemetry.", "user.", "finding.", "task.deadlocked")
_KIND = r"[A-Z][\w.]+:|SIG[A-Z]+|code -?\d+"
"""An exception's class, a signal or an exit code."""
_TELEMETRY_ADVICE = {
    "telemetry.notification_failed": "Check that URL and its service. While the cluster runs, obsray keeps trying.",
    "telemetry.archive_down": "Check OBSRAY_ARCHIVE and its service. `obsray audit` shows what the archive is owed. "
    "obsray keeps trying while the cluster runs, and `obsray export` uploads the rest afterwards.",
}
_SEVERITIES = ("error", "warning", "info")
_ENDS_BY_ITSELF = (
    None, "DEPENDENCY", "RESOURCES_BUSY", "WORKER_STARTING", "ACTOR_NOT_READY", "ACTOR_BUSY", "RUNTIME_ENV",
    "JOB_LIMIT",
)  # fmt: skip


class _Symptom(NamedTuple):
    """A number of waits or failures that are alike. Only `record` is traced to its cause."""

    number: int
    record: Record
    evidence: Evidence
    failed: bool = False
    same_label: bool = True


def survey(evidence: Evidence) -> Report:
    waiting, failing = list(_waits(evidence)), _failures(evidence)
    problems: dict[object, Problem] = {}
    for symptom in [*waiting[:MOST_TRACED], *_traced(failing[:MOST_TRACED], evidence)]:
        _add(problems, symptom, chain.explain(symptom.record, symptom.evidence))
    findings, checked = evidence.once(review.review)
    current, earlier = _current_and_earlier(findings, evidence)
    current = [f for f in current if not review.repeats(f, [p.root for p in problems.values()])]
    found = sorted(
        [*map(_of_finding, current), *problems.values(), *_telemetry(evidence)],
        key=lambda p: (
            p.reason != "DEADLOCK",
            _SEVERITIES.index(p.severity),
            p.finding is None,
            -sum(a.number for a in p.affected),
        ),
    )
    left_out = max(len(waiting) - MOST_TRACED, 0) + max(len(failing) - MOST_TRACED, 0)
    checked = [Check(None, "waits"), Check("DEADLOCK", "deadlocks"), Check(None, "failures"), *checked]
    summary = _summary(found, left_out, checked, evidence)
    ends = evidence.now if evidence.history.cut_off else None
    return Report(evidence.history.cluster_id, evidence.live, summary, found, earlier, checked, ends)


def _current_and_earlier(findings: list[Finding], evidence: Evidence) -> tuple[list[Finding], list[Finding]]:
    """Once the cluster or its newest job has ended, what went wrong in it is still what its user asks about."""
    latest = list({finding.key: finding for finding in findings}.values())
    if not evidence.live:
        return latest[::-1], []
    newest = max(evidence.records("job"), key=lambda job: job.started, default=None)
    over = newest.entity_id if newest and newest.ended and newest.ended > evidence.now - RECENT else ""
    current = [finding for finding in latest if finding.open or finding.job_id == over]
    return current, [f for f in latest if f not in current and (f.until or 0) > evidence.now - RECENT]


def _of_finding(finding: Finding) -> Problem:
    summary = wording.paragraph(finding.summary, render.how_it_ended(finding))
    culprit = Link(finding.entity, finding.entity_id, finding.label, None, finding.reason, summary)
    return Problem(finding.severity, finding.reason, summary, finding.advice, culprit, [], finding)


def _summary(problems: list[Problem], left_out: int, checked: list[Check], evidence: Evidence) -> str:
    serious = sum(problem.severity != "info" for problem in problems)
    if serious:
        verdict = (
            f"It has {wording.count(serious, 'problem')}. Waits and failures are grouped by their cause."
        )
    elif not all(check.complete for check in checked):
        missing = wording.listing(dict.fromkeys(check.what for check in checked if not check.complete))
        verdict = f"No problem was found, but not everything could be checked: {missing}."
    elif problems:
        verdict = "Nothing has failed. Some work is waiting its turn." if evidence.live else "Nothing failed."
    elif evidence.live:
        verdict = "No problem was found. Nothing has failed in the last hour."
    else:
        verdict = "No problem was found. Nothing failed."
    moment = "where the record ends" if evidence.history.cut_off else "just before the cluster ended"
    past = not evidence.live and any(p.severity != "error" and not p.finding for p in problems)
    return wording.paragraph(
        verdict,
        f"Waits are described as they were {moment}." if past else "",
        f"{left_out:,} more waits or kinds of failure are not shown." if left_out else "",
    )


def _waits(evidence: Evidence) -> Iterator[_Symptom]:
    """For a cluster that has ended, what still waited just before."""
    then = evidence
    if not (evidence.live or evidence.history.cut_off) and (jobs := evidence.records("job")):
        last = max(jobs, key=lambda job: job.ended or 0)
        then = evidence.at(evidence.before_the_end(last.entity_id, last.ended or evidence.now))
    for cycle in then.once(deadlock.Deadlocks).cycles():
        yield _Symptom(1, cycle[0].wait.record, then)
    yield from _queues(then)
    yield from (_Symptom(1, task, then) for task in sharing.waiting_to_go_on(then))
    for attention in hooks.declared("attention"):
        yield from (_Symptom(1, record, then) for record in attention(then))


def _queues(evidence: Evidence) -> Iterator[_Symptom]:
    """Each by its first task. A queue's own count is as old as its reason, so its tasks are counted."""
    queues = evidence.records("queue", states=["WAITING"])
    if not queues:
        return
    by_label = evidence.history.count("task", ("label",), where={"state": "PENDING"}, at=evidence.as_of)
    if sum(by_label.values()) > MOST_COUNTED:
        yield from (_Symptom(by_label.get((queue.label,), 1), queue, evidence) for queue in queues)
        return
    pending = evidence.records("task", states=["PENDING"], limit=None)
    unfinished = {task.entity_id for task in (*pending, *evidence.running())}
    members = defaultdict(list)
    for task in pending:
        # A task joins its queue only once its arguments are ready.
        if unfinished.isdisjoint(task.attributes.get("arguments") or ()):
            members[task.attributes.get("queue")].append(task)
    for queue in queues:
        if tasks := members[queue.entity_id]:
            first = next((task for task in tasks if task.reason != "DEPENDENCY"), queue)
            yield _Symptom(len(tasks), first, evidence, same_label=all(t.label == first.label for t in tasks))


def _failures(evidence: Evidence) -> list[tuple[int, int, bool]]:
    """For each kind of error event, commonest first: its count, its latest cursor, and whether it has one label."""
    since = evidence.now - RECENT if evidence.live else None
    names = [name for name in evidence.history.name_counts() if not name.startswith(_NOT_FAILURES)]
    columns = ["cursor", "name", "entity", "label", "reason", "message", "caused_by"]
    errors = evidence.history.event_table(columns, name=names, severity="error", since=since)
    if not errors.num_rows:
        return []
    kinds = pa.table(
        {
            **{name: errors[name] for name in ("cursor", "name", "reason", "caused_by")},
            "label": pc.if_else(pc.equal(errors["entity"], "worker"), "", errors["label"]),
            "kind": pc.struct_field(pc.extract_regex(errors["message"], f"(?P<kind>{_KIND})"), "kind"),
        }
    )
    # As finely as there is room for.
    for keys in (["label", "kind", "caused_by"], ["label", "kind"], ["kind"]):
        grouped = kinds.group_by(["name", "reason", *keys], use_threads=False)
        groups = grouped.aggregate([("cursor", "count"), ("cursor", "max")])
        if groups.num_rows <= MOST_TRACED:
            break
    counted = zip(groups["cursor_count"].to_pylist(), groups["cursor_max"].to_pylist(), strict=True)
    return sorted(((number, cursor, "label" in keys) for number, cursor in counted), reverse=True)


def _traced(failures: list[tuple[int, int, bool]], evidence: Evidence) -> Iterator[_Symptom]:
    for number, cursor, same_label in failures:
        for event in evidence.history.events(after=cursor - 1, limit=1):
            resolved = any(is_resolved(event, evidence) for is_resolved in hooks.declared("is_resolved"))
            if not resolved and (record := evidence.as_left_by(event)):
                yield _Symptom(number, record, evidence, failed=True, same_label=same_label)


def _add(problems: dict[object, Problem], symptom: _Symptom, explanation: Explanation) -> None:
    if not any(link.trouble for link in explanation.chain):
        return
    root = explanation.root
    key: object = root.entity_id
    if root.reason == "DEADLOCK":
        cycle = [link for link in explanation.chain if link.reason == "DEADLOCK"]
        root, key = cycle[0], frozenset(link.entity_id for link in cycle)
    elif root.entity in ("task", "worker") or (root.entity == "actor" and root.state == "PENDING"):
        kind = re.search(_KIND, root.summary)
        key = (root.entity, wording.own_label(root), root.reason, kind and kind[0], explanation.advice)
    passing = root.reason in _ENDS_BY_ITSELF and root.state in ("PENDING", "WAITING", "RUNNING")
    severity = "error" if symptom.failed or root.reason == "DEADLOCK" else "info" if passing else "warning"
    told = [link for link in explanation.chain if link.reason == "DEADLOCK"] or [root]
    summary = " ".join(link.summary for link in told)
    problem = problems.setdefault(key, Problem(severity, root.reason, summary, explanation.advice, root, []))
    problem.severity = min(problem.severity, severity, key=_SEVERITIES.index)
    if all(each.example.entity_id != explanation.entity_id for each in problem.affected):
        problem.affected.append(Affected(symptom.number, explanation.chain[0], symptom.same_label))


def _telemetry(evidence: Evidence) -> Iterator[Problem]:
    """Lost events, and sinks and an archive that are still down."""
    events = evidence.events(name="telemetry.*") if evidence.has("telemetry.") else []
    latest = {
        (event.name == "telemetry.gap", event.reason if event.name == "telemetry.gap" else event.label): event
        for event in events
    }
    for event in latest.values():
        if event.severity in ("warning", "error"):
            summary = wording.sentence(event.message or event.name)
            link = Link.to(event, event.reason, summary)
            advice = _TELEMETRY_ADVICE.get(
                event.name, "Run `obsray audit` to see how many records were lost or not exported."
            )
            yield Problem("warning", event.reason, summary, advice, link, [])

"""`obsray report`: one HTML file for someone who has neither obsray nor the history."""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from markupsafe import Markup, escape

from obsray.base import formatting
from obsray.explain import attempts, chain, hiding, html_answers, subjects, survey, wording
from obsray.explain.answers import Explanation, Report
from obsray.explain.attempts import Attempt
from obsray.explain.evidence import Evidence, Record
from obsray.explain.findings import review
from obsray.explain.model import Finding
from obsray.explain.profiles import flame, samples, scope
from obsray.explain.profiles.model import Profile
from obsray.history.model import Log
from obsray.history.readers import filters

_MOST_ATTEMPTS, _MOST_WORKERS, _MOST_EVENTS, _MOST_DETAILS = 3000, 60, 100, 10
_MOST_LINES, _MOST_CHARACTERS = 1000, 300_000
_WIDTH = 1000
_WITH_OUTPUT = ("task", "actor", "worker", "node")
_NO_TOKEN = (
    "The cluster's token was not at hand, so the values of its environment could not be recognised. Hidden are only "
    "those of the environment that made this report, and text that looks like a password or a token."
)


class _Bar(NamedTuple):
    row: int
    left: float
    width: float
    state: str
    title: str


class _Timeline(NamedTuple):
    workers: list[str]
    bars: list[_Bar]
    start: int
    length: int
    note: str


def page(name: str | None, evidence: Evidence, token: str | None) -> tuple[str, list[str]]:
    """The report on one entity or on the whole cluster, and what its sender should know about it."""
    hide = hiding.secrets_of(evidence.history, token).hide
    subject = None if name is None else subjects.resolve(name, evidence)[0]
    answer = survey.survey(evidence) if subject is None else subjects.explain(subject.entity_id, evidence)
    job = _job_of(subject) if subject else None
    profile, warnings = _profile(subject, job, evidence), [] if token else [_NO_TOKEN]
    functions = [
        [row.function, f"{row.file}:{row.line}" if row.file else "", *map(formatting.seconds, times)]
        for row in profile.functions()
        for times in [(row.self_seconds, row.total_seconds, row.cpu_seconds)]
    ]
    about = wording.named(subject) if subject else f"cluster {wording.short(evidence.history.cluster_id)}"
    text = html_answers.templates(hide).get_template("report.html").render(
        title=f"Report on {about}", cluster_id=evidence.history.cluster_id, now=evidence.now, zone=time.strftime("%z"),
        notes=[*evidence.history.notes, *warnings], answer=answer, details=_details(answer, evidence),
        findings=_findings(subject, evidence), timeline=_timeline(job, evidence), events=_events(job, evidence),
        output=_output(answer, job, evidence), profile=profile, functions=functions,
        flame=escape(json.dumps(_hidden(flame.tree(profile), hide))), flame_assets=Markup(flame.inline_assets()),
    )  # fmt: skip
    return text.lstrip(), warnings


def _job_of(record: Record) -> str | None:
    """As the filter `job` takes it. A submission id stands for the job's drivers too."""
    if record.attributes.get("type") == "submission":
        return str(record.attributes["submission_id"])
    return record.entity_id if record.entity == "job" else record.job_id


def _findings(subject: Record | None, evidence: Evidence) -> list[Finding]:
    return review.about(subject, evidence) if subject else evidence.once(review.review).findings


def _details(answer: Explanation | Report, evidence: Evidence) -> dict[int, Explanation]:
    """The tracebacks and tables of the worst problems, since the reader cannot ask for them."""
    problems = answer.problems[:_MOST_DETAILS] if isinstance(answer, Report) else []
    roots = (evidence.record(problem.root.entity_id) for problem in problems)
    return {number: chain.explain(root, evidence) for number, root in enumerate(roots) if root}


def _profile(subject: Record | None, job: str | None, evidence: Evidence) -> Profile:
    if subject is None:
        return samples.read(scope.Scope("the cluster"), evidence)
    if subject.entity == "job" or subject.entity in scope.WITHOUT_CODE:
        jobs = filters.ids_meant(evidence.history.snapshot, job) if job else []
        return samples.read(scope.Scope("the job", [scope.Part("job_id", jobs)]), evidence)
    return samples.read(scope.of(subject, evidence), evidence)


def _timeline(job: str | None, evidence: Evidence) -> _Timeline:
    jobs = filters.ids_meant(evidence.history.snapshot, job) if job else None
    ended, more = attempts.latest(evidence, _MOST_ATTEMPTS, jobs)
    every = [*ended, *(each for each in attempts.running(evidence) if jobs is None or each.job_id in jobs)]
    by_urgency = sorted(every, key=lambda each: (each.state == "FINISHED", -each.ended))
    kept = set(list(dict.fromkeys(each.worker_id for each in by_urgency))[:_MOST_WORKERS])
    shown = sorted((each for each in every if each.worker_id in kept), key=lambda each: each.started)
    rows = {worker: row for row, worker in enumerate(dict.fromkeys(each.worker_id for each in shown))}
    start = shown[0].started if shown else 0
    length = max((each.ended - start for each in shown), default=0) or 1

    def bar(each: Attempt) -> _Bar:
        left, width = ((moment - since) / length * _WIDTH for moment, since in (
            (each.started, start), (each.ended, each.started),
        ))  # fmt: skip
        took = wording.duration(each.ended - each.started)
        title = f"{each.label} ({wording.short(each.task_id)}) {wording.state(each.state)}: {took}"
        return _Bar(rows[each.worker_id], round(left, 1), max(round(width, 1), 1.0), each.state, title)

    cut = f"Only {len(shown):,} of the latest attempts are shown." if more or len(shown) < len(every) else ""
    # A failure is drawn last, so that no short neighbour covers it.
    return _Timeline(
        list(rows), sorted(map(bar, shown), key=lambda b: b.state == "FAILED"), start, length, cut
    )


def _events(job: str | None, evidence: Evidence) -> list[list[Any]]:
    history = evidence.history
    found = [
        *history.events(severity="warning", job=job, limit=_MOST_EVENTS),
        *history.events(entity="job", job=job, limit=_MOST_EVENTS),
        *history.events(entity="node", severity="warning", limit=_MOST_EVENTS),
    ]
    ordered = sorted({event.id: event for event in found}.values(), key=lambda event: event.time)
    return [
        [wording.clock(event.time), event.name, event.label, event.reason, wording.first_line(event.message)]
        for event in ordered[-_MOST_EVENTS:]
    ]


def _output(answer: Explanation | Report, job: str | None, evidence: Evidence) -> list[tuple[str, str]]:
    """That of the subject and of its root cause, which a busy job would bury, and then the job's."""
    links = (answer.chain[0], answer.root) if isinstance(answer, Explanation) else ()
    sources = {
        wording.titled(link): {"for_id": link.entity_id} for link in links if link.entity in _WITH_OUTPUT
    }
    sources["The whole job" if job else "The whole cluster"] = {"job": job} if job else {}
    found = []
    for heading, wanted in sources.items():
        every = list(evidence.history.logs(**wanted, limit=_MOST_LINES + 1))
        if lines := _last(every):
            cut = f": the last {wording.count(len(lines), 'line')}" if len(lines) < len(every) else ""
            found.append((heading + cut, "\n".join(lines)))
    return found


def _last(logs: list[Log]) -> list[str]:
    lines, room = [], _MOST_CHARACTERS
    for log in reversed(logs[-_MOST_LINES:]):
        if room <= 0:
            break
        author = wording.short(log.task_id or log.actor_id or log.worker_id or "") or log.source
        stack = log.attributes.get("exception.stacktrace")
        lines.append(
            f"{wording.clock(log.time)[11:]}  {author:8}  {log.body}" + (f"\n{stack}" if stack else "")
        )
        room -= len(lines[-1])
    return lines[::-1]


def _hidden(tree: dict[str, Any], hide: Callable[[str], str]) -> dict[str, Any]:
    nodes = [tree]
    for node in nodes:
        node["name"], node["place"] = hide(node["name"]), hide(node["place"])
        nodes += node["children"]
    return tree

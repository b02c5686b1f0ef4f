"""ERROR_RATE: a deployment whose requests fail, or are refused."""

import collections
from collections.abc import Iterator

from obsray.explain import wording
from obsray.explain.findings.window import Window
from obsray.explain.model import Finding
from obsray.serve.observability import traffic
from obsray.serve.observability.traffic import Name, Traffic

LEAST_ERRORS, LEAST_SHARE = 5, 0.05
SPAN = 15
_SPARSE_SPAN, _EXAMPLE_SPAN = 60, 120


def _is_failing(requests: Traffic) -> bool:
    return requests.having(outcome="error").requests >= max(LEAST_ERRORS, LEAST_SHARE * requests.requests)


def _failing(window: Window) -> dict[Name, Traffic]:
    """A deployment with few requests is judged over a longer time, as long as it still fails."""
    found = {}
    for name, longer in traffic.by_deployment(window.points(traffic.DURATION, _SPARSE_SPAN)).items():
        recent = Traffic([point for point in longer.points if point.time > window.ago(SPAN)])
        if _is_failing(recent):
            found[name] = recent
        elif recent.having(outcome="error").requests >= max(1, LEAST_SHARE * recent.requests) and _is_failing(
            longer
        ):
            found[name] = longer
    return found


def _error(name: Name, errors: Traffic, window: Window) -> tuple[str | None, str]:
    """The commonest type of error, and an example of it."""
    kinds = collections.Counter[str | None]()
    for point in errors.points:
        kinds[point.labels.get("error_type")] += point.observations or 0
    kind = kinds.most_common(1)[0][0]
    for event in reversed(window.events("replica.request_failed", _EXAMPLE_SPAN, limit=200)):
        details = event.attributes
        if (details["application_name"], details["deployment_name"], details["error_type"]) == (*name, kind):
            return kind, wording.first_line(event.message)
    return kind, kind or ""


def _errors(window: Window) -> Iterator[Finding]:
    failing = _failing(window)
    records = traffic.deployments(window) if failing else {}
    groups = collections.defaultdict(list)
    for name in failing.keys() & records.keys():
        kind, example = _error(name, failing[name].having(outcome="error"), window)
        groups[name.application, kind].append((name, example))
    for (_, kind), members in groups.items():
        # A request that fails downstream lasts longer in each deployment that passes the error on.
        members.sort(key=lambda member: failing[member[0]].having(outcome="error").mean)
        (name, example), callers = members[0], [records[other] for other, _ in members[1:]]
        requests, record = failing[name], records[name]
        errors = requests.having(outcome="error")
        yield Finding(
            **traffic.culprit(record),
            severity="error",
            since=errors.points[0].time,
            summary=wording.paragraph(
                f"{traffic.titled(record)} failed {errors.requests:,} of its last {requests.requests:,} requests "
                f"({errors.requests / requests.requests:.0%}).",
                example and f"The commonest error is this: {wording.sentence(example)}",
                f"Requests to {wording.listing(str(each.label) for each in callers)} fail in the same way."
                if callers
                else "",
            ),
            advice="`obsray events --name replica.request_failed` has examples with tracebacks. "
            "Fix the error, or deploy the version before.",
            affected=[record.attributes["application"], *(each.entity_id for each in callers)],
            evidence={"errors": errors.requests, "requests": requests.requests, "error_type": kind},
        )


def _refusals(window: Window) -> Iterator[Finding]:
    for name, refused in traffic.by_deployment(
        window.points("obsray_serve_refused_requests_total", SPAN)
    ).items():
        number = round(refused.amount)
        total = number + traffic.by_deployment(window.points(traffic.DURATION, SPAN))[name].requests
        if number >= max(LEAST_ERRORS, LEAST_SHARE * total) and (
            record := traffic.deployments(window).get(name)
        ):
            fields = traffic.culprit(record)
            yield Finding(
                **{**fields, "key": f"{fields['key']} refused"},
                severity="error",
                since=refused.points[0].time,
                summary=f"{traffic.titled(record)} refused {number:,} of its last {total:,} requests with "
                "BackPressureError, because its queue was full.",
                advice="Add replicas, or raise max_ongoing_requests or max_queued_requests.",
                affected=[record.attributes["application"]],
                evidence={"errors": number, "requests": total},
            )


def find(window: Window) -> Iterator[Finding]:
    yield from _errors(window)
    yield from _refusals(window)

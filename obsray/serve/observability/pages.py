"""Serve's applications, their deployments, and each change of a target with its reason."""

import collections

from obsray.explain.evidence import Event, Record
from obsray.explain.pages.blocks import Bar, Block, Chart, Heading, Ref, Series, State, Stats, Table, Time
from obsray.explain.pages.page import Page, View
from obsray.serve.observability import request_charts
from obsray.serve.observability.versions import versions_of

MAX_LINES = 8

_SERVING = ("RUNNING", "UPDATING", "RECOVERING", "PENDING_MIGRATION")


def _ref(record: Record) -> Ref:
    return Ref(record.entity, record.entity_id, record.label)


def _first_line(message: str | None) -> str:
    return (message or "").partition("\n")[0]


def _targets(scalings: list[Event], ends: dict[str, int]) -> Chart:
    """A line for each of the deployments that scaled last."""
    lines: dict[str, list[Event]] = collections.defaultdict(list)
    for event in reversed(scalings):
        if event.entity_id in ends and (event.entity_id in lines or len(lines) < MAX_LINES):
            lines[event.entity_id].insert(0, event)
    series = []
    for entity_id, events in lines.items():
        points = [(event.time, float(event.attributes["to"])) for event in events]
        name = f"{events[0].attributes['application_name']}/{events[0].label}"
        series.append(Series(name, [*points, (ends[entity_id], points[-1][1])]))
    return Chart("Target replicas", series, x="time", step=True)


def _decisions(scalings: list[Event]) -> Table:
    rows = [
        [
            Time(e.time),
            Ref("deployment", e.entity_id or "", e.label),
            e.attributes["from"],
            e.attributes["to"],
            e.message,
        ]
        for e in reversed(scalings)
    ]
    return Table(
        "Scaling decisions", ["When", "Deployment", "From", "To", "Because"], rows, empty="None yet."
    )


def _current(records: list[Record], live: bool) -> list[Record]:
    """Once a cluster has ended everything has stopped, and is still worth seeing."""
    return [record for record in records if record.state != "STOPPED" or not live]


def serve(view: View) -> list[Block]:
    evidence = view.evidence
    applications = _current(evidence.records("application"), evidence.live)
    deployments = _current(evidence.records("deployment"), evidence.live)
    proxies = _current(evidence.records("proxy"), evidence.live)
    serving = evidence.records("replica", states=list(_SERVING), limit=10_000)
    up = collections.Counter(replica.attributes.get("deployment") for replica in serving)
    scalings = evidence.events(name="deployment.scaled")
    targets = {d.entity_id: d.attributes.get("target", 0) for d in deployments}
    targets |= {event.entity_id or "": event.attributes["to"] for event in scalings}
    failing = sum(d.state in ("UNHEALTHY", "DEPLOY_FAILED") for d in deployments)
    application_rows = [
        [
            _ref(a),
            State(a.state or ""),
            a.attributes.get("current_version"),
            a.attributes.get("route_prefix"),
            a.attributes.get("ingress"),
            Time(a.started),
        ]
        for a in applications
    ]
    deployment_rows = [
        [
            _ref(d),
            d.attributes.get("application_name"),
            State(d.state or ""),
            Bar(
                up[d.entity_id], max(1, targets[d.entity_id]), f"{up[d.entity_id]} of {targets[d.entity_id]}"
            ),
            "{} to {}".format(*d.attributes["bounds"]) if d.attributes.get("bounds") else None,
            d.attributes.get("code_version"),
            _first_line(d.message),
        ]
        for d in deployments
    ]
    proxy_rows = [
        [_ref(p), State(p.state or ""), p.attributes.get("url"), _first_line(p.message)] for p in proxies
    ]
    counts = [
        ("Applications", len(applications)),
        ("Deployments", len(deployments)),
        ("Replicas up", len(serving)),
    ]
    columns = ["Deployment", "Application", "State", "Replicas", "Autoscales", "Code", "Message"]
    return [
        Heading("Serve", beside=view.windows()),
        Stats([*counts, ("Failing deployments", failing)]),
        *request_charts.blocks(view),
        Table(
            "Applications",
            ["Application", "State", "Version", "Route", "Ingress", "Since"],
            application_rows,
            empty="None.",
        ),
        Table("Deployments", columns, deployment_rows, empty="None."),
        _targets(scalings, {d.entity_id: d.ended or evidence.now for d in deployments}),
        _decisions(scalings),
        Table("Proxies", ["Proxy", "State", "Address", "Message"], proxy_rows, empty="None."),
    ]


def _deployment(record: Record, view: View) -> list[Block]:
    evidence = view.evidence
    replicas = evidence.records("replica", attributes={"deployment": record.entity_id}, limit=None)
    rows = [[_ref(r), State(r.state or ""), Time(r.started), r.reason] for r in reversed(replicas)]
    scalings = evidence.events(record.entity_id, name="deployment.scaled")
    return [
        *request_charts.blocks(
            view, application=record.attributes.get("application_name", ""), deployment=record.label or ""
        ),
        _targets(scalings, {record.entity_id: record.ended or evidence.now}),
        Table("Each replica", ["Replica", "State", "Since", "Reason"], rows, empty="None."),
    ]


def _application(record: Record, view: View) -> list[Block]:
    rows = [
        [version.number, Time(version.time), State(version.state), version.changes, version.verdict]
        for version in reversed(versions_of(record.entity_id, view.evidence))
    ]
    return [
        Table("Each version", ["Version", "Deployed", "State", "Changes", "Verdict"], rows, empty="None.")
    ]


PAGES = [Page("/serve", "Serve", serve, entities=("application", "deployment"))]
PANELS = {"application": _application, "deployment": _deployment}

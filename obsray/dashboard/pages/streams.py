"""Events and log lines, newest first. While the cluster runs, the first page follows them."""

from collections.abc import Sequence
from typing import Any

from obsray.events import Event, Log
from obsray.explain import wording
from obsray.explain.pages.blocks import Block, Field, Filters, Href, Ref, State, Table, Time
from obsray.explain.pages.page import Page, View
from obsray.history.times import parse_time
from obsray.telemetry.catalogue import SEVERITIES

PAGE_SIZE = 100


def event_table(title: str, events: Sequence[Event], *, with_entity: bool = True) -> Table:
    def subject(event: Event) -> Ref | str | None:
        if event.entity_id is None or event.entity == "telemetry":
            return event.label
        return Ref("task" if event.entity == "user" else event.entity, event.entity_id, event.label)

    rows = [
        [
            Time(event.time),
            State(event.severity),
            event.name + (" (inferred)" if event.inferred else ""),
            *([subject(event)] if with_entity else []),
            event.reason and State(event.reason, "plain"),
            Ref("node", event.node_id),
            wording.first_line(event.message, 200) or (event.attributes if event.entity == "user" else None),
        ]
        for event in events
    ]
    columns = ["Time", "Severity", "Event", *(["Of"] if with_entity else []), "Reason", "Node", "Message"]
    return Table(title, columns, rows, "No event matches.")


def log_table(title: str, logs: Sequence[Log]) -> Table:
    def source(log: Log) -> Ref:
        known = [
            ("task", log.task_id),
            ("actor", log.actor_id),
            ("worker", log.worker_id),
            ("node", log.node_id),
        ]
        return Ref(*next((pair for pair in known if pair[1]), known[-1]))

    rows = [[Time(log.time), source(log), State(log.stream, "plain"), log.body[:2000]] for log in logs]
    return Table(title, ["Time", "From", "Stream", "Line"], rows, "No output is recorded.")


def _filters(view: View, names: dict[str, str]) -> dict[str, Any]:
    chosen: dict[str, Any] = {key: view.query[name] for name, key in names.items() if name in view.query}
    return {key: parse_time(value) if key in ("since", "until") else value for key, value in chosen.items()}


def events(view: View) -> list[Block]:
    names = {
        "name": "name",
        "for": "for_id",
        "label": "label",
        "job": "job",
        "node": "node",
        "since": "since",
    }
    severity = view.query.get("severity", "debug" if "for" in view.query or "name" in view.query else "info")
    before = view.number("before")
    found = list(
        view.history.events(**_filters(view, names), severity=severity, before=before, limit=PAGE_SIZE)
    )
    table = event_table("", found[::-1])
    table.links = [
        *([Href("Newest", view.but(before=None))] if before else []),
        *([Href("Older", view.but(before=found[0].cursor))] if len(found) == PAGE_SIZE else []),
    ]
    hints = {"name": "name, as task.*", "for": "for an id", "since": "since, as 10m"}
    shortcuts = [
        Href(level, view.but(severity=level, before=None), level == severity) for level in SEVERITIES
    ]
    kept = {"severity": severity} if "severity" in view.query else {}
    return [Filters([Field(name, hints.get(name, name)) for name in names], shortcuts, kept), table]


def logs(view: View) -> list[Block]:
    names = {"for": "for_id", "stream": "stream", "since": "since"}
    until = view.number("until")
    found = list(view.history.logs(**_filters(view, names), until=until, limit=5 * PAGE_SIZE))
    table = log_table("", found[::-1])
    table.links = [
        *([Href("Newest", view.but(until=None))] if until else []),
        *([Href("Older", view.but(until=found[0].time))] if len(found) == 5 * PAGE_SIZE else []),
    ]
    streams = Field("stream", "any stream", ("stdout", "stderr", "logging", "structlog"))
    return [Filters([Field("for", "for an id"), streams, Field("since", "since, as 10m")]), table]


PAGES = [Page("/events", "Events", events, place=21), Page("/logs", "Logs", logs, place=22)]

"""The requests of each deployment, from the stored metrics, for detectors."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

from obsray.explain.evidence import Record
from obsray.explain.findings.window import Window
from obsray.explain.profiles.usage import Point

DURATION = "obsray_serve_request_duration_seconds"


class Name(NamedTuple):
    application: str
    deployment: str


class Traffic(NamedTuple):
    """Some rows of a metric of requests."""

    points: list[Point]

    @property
    def requests(self) -> int:
        return sum(point.observations or 0 for point in self.points)

    @property
    def amount(self) -> float:
        return sum(point.amount or 0.0 for point in self.points)

    @property
    def mean(self) -> float:
        return self.amount / max(self.requests, 1)

    def having(self, **labels: str) -> "Traffic":
        return Traffic([point for point in self.points if labels.items() <= point.labels.items()])


def by_deployment(points: Iterable[Point]) -> dict[Name, Traffic]:
    found = collections.defaultdict[Name, Traffic](lambda: Traffic([]))
    for point in points:
        found[Name(point.labels["application"], point.labels["deployment"])].points.append(point)
    return found


def deployments(window: Window) -> dict[Name, Record]:
    """Those that have not been deleted."""
    records = (each for each in window.records("deployment") if each.open)
    return {Name(each.attributes.get("application_name", ""), each.label or ""): each for each in records}


def replica_actors(deployment: Record, window: Window) -> list[str]:
    replicas = window.evidence.records("replica", attributes={"deployment": deployment.entity_id}, limit=100)
    return [each.attributes["actor"] for each in replicas if each.open and each.attributes.get("actor")]


def culprit(deployment: Record) -> dict[str, Any]:
    """A finding's fields. It has no job, since a deployment outlives the one that made it."""
    key = f"{deployment.attributes.get('application_name')} {deployment.label}"
    return {"key": key, "entity": "deployment", "entity_id": deployment.entity_id, "label": deployment.label}


def titled(deployment: Record) -> str:
    return f"Deployment {deployment.label} of application {deployment.attributes.get('application_name')}"

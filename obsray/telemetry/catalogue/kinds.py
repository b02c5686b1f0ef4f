"""The kinds of thing that the catalogue declares."""

from collections.abc import Mapping
from typing import Literal

import msgspec

Severity = Literal["debug", "info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("debug", "info", "warning", "error")


class EventSpec(msgspec.Struct, frozen=True):
    """Within an entity, declare events in the order of its life: merging ranks states by that order.

    An entity that can return to an earlier state gives its events a rising `version` attribute.
    """

    name: str
    state: str | None
    """The entity's state from this event on; `None` if the event does not change it."""
    severity: Severity
    doc: str
    attributes: Mapping[str, str] = {}
    final: bool = False

    @property
    def entity(self) -> str:
        return self.name.partition(".")[0]


class Subject(msgspec.Struct, frozen=True):
    """The entity that a series is about. Some time after the last such entity has ended, the series goes."""

    entities: tuple[str, ...]
    fields: Mapping[str, str]
    """For each label, the field or the attribute of the entity's events that holds its value."""
    where: Mapping[str, str] = {}
    """If given, only series with these labels are about one."""


class MetricSpec(msgspec.Struct, frozen=True):
    name: str
    """As Prometheus shows it."""
    kind: Literal["counter", "gauge", "histogram"]
    unit: str
    doc: str
    labels: tuple[str, ...] = ()
    merge: Literal["sum", "max", "min", "last"] = "sum"
    """How a gauge's values from several live processes become one."""
    buckets: tuple[float, ...] = ()
    stored: bool = False
    """Whether it is also kept in the history, as rows of the table `metrics`."""
    about: tuple[Subject, ...] = ()
    """For a counter or a histogram. One with the label `node_id` is about that node without saying so."""


class ReasonSpec(msgspec.Struct, frozen=True):
    name: str
    kind: Literal["waiting", "ending", "finding"]
    doc: str

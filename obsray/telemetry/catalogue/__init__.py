"""Every event, reason, metric and setting, declared once.

Each module of this package covers one area of the core, and each library has an `observability/catalogue.py`.
Such a module may define `EVENTS`, `METRICS`, `REASONS` and `Setting` objects.
It may also list names, which `listed` gathers:

- `HEAD_SOURCES`: kinds of process that run on the head and write about other nodes.
- `LASTING_ENTITIES`: entities that go on when their writer and its job have ended.
- `NODE_STARTERS`: daemons that may add nodes to their cluster.
- `WATCHED_EVENTS`: events that start the watcher, the process that looks for trouble.
- `WORK_EVENTS`: events that start it a few seconds later, so that a short script never pays for it.

It imports nothing but `kinds` and `obsray.base`.
"""

import functools
from types import ModuleType
from typing import Any, Literal

from obsray.base import libraries, settings as core_settings
from obsray.base.settings import Setting
from obsray.telemetry.catalogue import core
from obsray.telemetry.catalogue.kinds import SEVERITIES, EventSpec, MetricSpec, ReasonSpec, Severity

__all__ = [
    "SEVERITIES", "EventSpec", "MetricSpec", "ReasonSpec", "Severity",
    "events", "listed", "metrics", "reasons", "require", "settings",
]  # fmt: skip

_CORE_NAMES = frozenset(spec.name for spec in core.EVENTS)


@functools.cache
def _areas() -> list[ModuleType]:
    return [core, *(area for area in libraries.load("catalogue", __name__) if area is not core)]


def _declared(table: str) -> dict[str, Any]:
    return {spec.name: spec for area in _areas() for spec in getattr(area, table, ())}


@functools.cache
def events() -> dict[str, EventSpec]:
    return _declared("EVENTS")


@functools.cache
def metrics() -> dict[str, MetricSpec]:
    return _declared("METRICS")


@functools.cache
def reasons() -> dict[str, ReasonSpec]:
    return _declared("REASONS")


@functools.cache
def listed(
    table: Literal["HEAD_SOURCES", "LASTING_ENTITIES", "NODE_STARTERS", "WATCHED_EVENTS", "WORK_EVENTS"],
) -> frozenset[str]:
    return frozenset(name for area in _areas() for name in getattr(area, table, ()))


def settings() -> dict[str, Setting[Any]]:
    values = (value for area in (core_settings, *_areas()) for value in vars(area).values())
    return {value.variable: value for value in values if isinstance(value, Setting)}


def require(event_name: str) -> None:
    """Refuse a name that is neither declared nor a user's. The core's own need no other area loaded."""
    if event_name not in _CORE_NAMES and not event_name.startswith("user.") and event_name not in events():
        raise ValueError(f"{event_name!r} is not in the event catalogue")

"""How a detector is declared, and how the results of several become one list.

A module of `detectors/`, or a library's `observability/detectors.py`, lists its own in `DETECTORS`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from obsray.explain.findings.window import Window
from obsray.explain.model import Finding, Remark
from obsray.telemetry import parts

MOST_AFFECTED = 50


class Detector(NamedTuple):
    """One way to see one kind of trouble."""

    reason: str
    what: str
    """What it looks for, as `why` lists it."""
    find: Callable[[Window], Iterable[Finding | Remark]]
    """It reads only the window and changes nothing. Of equal problems, it gives the worst first."""
    entity: str | None = None
    """It is not run until the history holds an event of this entity."""
    needs: str | None = None
    """The table `samples` or `usage`, if it can see nothing without it."""
    every: float = 0.0
    """The watcher leaves at least so many seconds between its runs."""

    def run(self, window: Window) -> tuple[list[Finding], list[str]]:
        """Its findings, and its remarks."""
        if self.entity and not window.evidence.has(f"{self.entity}."):
            return [], []
        results = list(self.find(window))
        # Someone has stopped these on purpose, and `why` says so.
        stops = window.evidence.breakpoints()
        paused = {
            key
            for each in stops
            for key in (each.worker_id, *map(each.attributes.get, ("task", "actor")))
            if key
        }
        findings = [
            replace(each, reason=self.reason, key=f"{self.reason} {each.job_id or '-'} {each.key}")
            for each in results
            if isinstance(each, Finding) and each.entity_id not in paused
        ]
        return findings, [each.text for each in results if isinstance(each, Remark)]


@functools.cache
def detectors() -> list[Detector]:
    """The core's first."""
    modules = parts.load("detectors", "obsray.explain.findings.detectors")
    return [detector for module in modules for detector in module.DETECTORS]


def combined(findings: list[Finding]) -> list[Finding]:
    """Equal problems as one. A library knows more than the core, so its finding replaces one about its parts."""
    groups: dict[str, list[Finding]] = {}
    claimed: dict[tuple[str, str], str] = {}
    for each in reversed(findings):
        if claimed.get((each.reason, each.entity_id), each.entity) == each.entity:
            groups.setdefault(each.key, []).insert(0, each)
            for part in each.affected:
                claimed.setdefault((each.reason, part), each.entity)
    return [_as_one(group) for group in reversed(groups.values())]


def _as_one(group: list[Finding]) -> Finding:
    first, *others = [each for each in group if each.open] or group
    if not others:
        return replace(first, affected=first.affected[:MOST_AFFECTED])
    ids = [*first.affected, *(key for each in others for key in (each.entity_id, *each.affected))]
    more = f"{len(others):,} more like it {'has' if len(others) == 1 else 'have'} the same problem."
    return replace(
        first, summary=f"{first.summary} {more}", number=1 + len(others),
        affected=list(dict.fromkeys(ids))[:MOST_AFFECTED], since=min(each.since for each in (first, *others)),
        until=first.until and max(each.until or 0 for each in group),
    )  # fmt: skip

"""The parts of an answer as text. Whatever came from a user is made harmless to a terminal."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from obsray.base import terminal
from obsray.explain import wording
from obsray.explain.model import Affected, Check, Finding, Link, Problem, Section

MOST_ROWS = 20
_HELD_BY: dict[str | None, str] = {"DEADLOCK": "STUCK", "BREAKPOINT": "AT_A_BREAKPOINT"}
_ID_COLUMNS = ("id", "task", "node", "actor")


def harmless(words: str) -> str:
    return terminal.safe(words.expandtabs(4))


def tone(link: Link) -> str:
    if not link.trouble:
        return "ok"
    return "error" if link.state in ("FAILED", "DEAD", "LOST") or link.reason == "DEADLOCK" else "warning"


def codes(**values: str | None) -> str:
    """` (state FAILED, reason EXCEPTION)`: the names to use in a filter, shown beside the words."""
    listed = ", ".join(f"{name} {value}" for name, value in values.items() if value)
    return f" ({listed})" if listed else ""


def affected(group: Affected) -> str:
    """`12 load tasks failed`, or `deployment Api failed to start` when there is only one."""
    link = group.example
    kind = "task" if link.entity == "queue" else wording.noun(link.entity)
    label = wording.first_line(wording.own_label(link), 80)
    what = wording.state(_HELD_BY.get(link.reason, link.state), group.number)
    if group.number != 1:
        return f"{wording.count(group.number, wording.paragraph(label, kind) if group.same_label else kind)} {what}"
    return wording.paragraph(kind, label or wording.brief_id(link.entity, link.entity_id), what)


def heading(problem: Problem) -> str:
    if problem.finding is not None:
        return finding_heading(problem.finding)
    words = wording.listing(map(affected, problem.affected)) or "The telemetry has a problem"
    return words[0].upper() + words[1:]


def finding_heading(finding: Finding) -> str:
    """`Memory growth: actor Cache`"""
    kind = finding.reason.replace("_", " ").capitalize().replace("Cpu", "CPU")
    if not finding.label or finding.entity == "node":
        return f"{kind}: {wording.noun(finding.entity)} {wording.brief_id(finding.entity, finding.entity_id)}"
    noun = "task" if finding.entity in ("queue", "worker") else wording.noun(finding.entity)
    return f"{kind}: {noun} {wording.first_line(finding.label, 80)}"


def how_it_ended(finding: Finding) -> str:
    """Empty while it is open."""
    if finding.until is None:
        return ""
    lasted, at = wording.duration(finding.until - finding.since), wording.clock(finding.until)
    if finding.ending == "CLEARED":
        return f"The problem cleared at {at}, after {lasted}."
    return f"The problem lasted until {'its job' if finding.ending == 'JOB_ENDED' else 'the cluster'} ended, at {at}."


def checks(checked: Sequence[Check], width: int) -> Iterator[str]:
    if complete := [check.what for check in checked if check.complete]:
        yield from wrapped(f"Checked: {wording.listing(complete, len(complete))}.", width)
    for check in checked:
        if not check.complete:
            yield from wrapped(f"Not fully checked: {check.what}. {check.note}", width)
    for check in checked:
        if check.complete and check.note:
            yield from wrapped(check.note, width, "Note: ")


def wrapped(words: str, width: int, opening: str = "") -> list[str]:
    return textwrap.wrap(
        harmless(words), width, initial_indent=opening, subsequent_indent=" " * len(opening),
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def section_lines(section: Section) -> Iterator[str]:
    yield from map(harmless, section.text.split("\n") if section.text else ())
    if section.rows:
        cells = [
            [_cell(column, value) for column, value in zip(section.columns, row, strict=False)]
            for row in [section.columns, *section.rows[:MOST_ROWS]]
        ]
        widths = [max(len(row[index]) for row in cells if index < len(row)) for index in range(len(cells[0]))]
        yield from ("  ".join(map(str.ljust, row, widths)) for row in cells)
    if len(section.rows) > MOST_ROWS:
        yield f"This is {MOST_ROWS} of {len(section.rows):,} rows. Use --format json to see them all."


def _cell(column: str, value: Any) -> str:
    if column in _ID_COLUMNS and is_id(value):
        return wording.short(value)
    return "-" if value is None else harmless(f"{value:g}" if isinstance(value, float) else str(value))


def is_id(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{16,64}", value) is not None

"""An answer as lines of text. Whatever came from a user is made harmless to a terminal."""

import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from obsray.base import terminal
from obsray.explain import wording
from obsray.explain.model import Affected, Explanation, Link, Problem, Report, Section

Paint = Callable[[str, str], str]
"""Text and its role (a severity, `ok` or `bold`) to coloured text."""

MOST_ROWS = 20
_ID_COLUMNS = ("id", "task", "node", "actor")


def plain(answer: Explanation | Report) -> str:
    return text(answer, lambda words, _: words)


def text(answer: Explanation | Report, paint: Paint, width: int = 100) -> str:
    lines = (
        _explanation(answer, paint, width)
        if isinstance(answer, Explanation)
        else _report(answer, paint, width)
    )
    return "\n".join(lines)


def harmless(words: str) -> str:
    return terminal.safe(words.expandtabs(4))


def tone(link: Link) -> str:
    if not link.trouble:
        return "ok"
    return "error" if link.state in ("FAILED", "DEAD", "LOST") or link.reason == "DEADLOCK" else "warning"


def affected(group: Affected) -> str:
    """`12 load tasks failed`, of which `group.example` is one."""
    link = group.example
    kind = "task" if link.entity == "queue" else wording.noun(link.entity)
    things = wording.count(
        group.number, wording.paragraph(wording.first_line(wording.own_label(link), 80), kind)
    )
    return wording.paragraph(things, "stuck" if link.reason == "DEADLOCK" else (link.state or "").lower())


def _wrapped(words: str, width: int, first: str = "", rest: str | None = None) -> list[str]:
    return textwrap.wrap(
        harmless(words), width, initial_indent=first, subsequent_indent=first if rest is None else rest,
        break_long_words=False, break_on_hyphens=False,
    )  # fmt: skip


def _explanation(answer: Explanation, paint: Paint, width: int) -> Iterator[str]:
    first, *causes = answer.chain
    verdict = harmless(" · ".join(filter(None, [first.state, first.reason])))
    heading = harmless(
        wording.paragraph(wording.noun(first.entity), wording.own_label(first), first.entity_id)
    )
    yield f"{paint(heading, 'bold')}  {paint(verdict, tone(first))}"
    yield ""
    yield from _wrapped(first.summary, width)
    for link in causes:
        yield from _wrapped(
            link.summary + (f" [{link.reason}]" if link.reason else ""), width, "  ← ", "    "
        )
    for section in answer.sections:
        yield ""
        yield paint(harmless(section.title), "bold")
        yield from (f"  {line}".rstrip() for line in _section(section))
    yield ""
    yield paint("Advice", "bold")
    yield from _wrapped(answer.advice, width, "  ")


def _section(section: Section) -> Iterator[str]:
    yield from map(harmless, section.text.split("\n") if section.text else ())
    if section.rows:
        cells = [
            [_cell(column, value) for column, value in zip(section.columns, row, strict=False)]
            for row in [section.columns, *section.rows[:MOST_ROWS]]
        ]
        widths = [max(len(row[index]) for row in cells if index < len(row)) for index in range(len(cells[0]))]
        yield from ("  ".join(map(str.ljust, row, widths)) for row in cells)
    if len(section.rows) > MOST_ROWS:
        yield f"({len(section.rows) - MOST_ROWS:,} more rows; --format json has them all)"


def _cell(column: str, value: Any) -> str:
    if column in _ID_COLUMNS and is_id(value):
        return wording.short(value)
    return "-" if value is None else harmless(f"{value:g}" if isinstance(value, float) else str(value))


def is_id(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{16,64}", value) is not None


def _report(report: Report, paint: Paint, width: int) -> Iterator[str]:
    yield paint(f"Cluster {report.cluster_id} ({'running' if report.live else 'ended'})", "bold")
    yield from _wrapped(report.summary, width)
    for problem in report.problems:
        yield ""
        yield from _problem(problem, paint, width)


def _problem(problem: Problem, paint: Paint, width: int) -> Iterator[str]:
    heading = paint(harmless(problem.reason or problem.root.state or problem.severity), problem.severity)
    yield f"{heading}  {harmless(wording.listing(map(affected, problem.affected)))}".rstrip()
    yield from _wrapped(problem.summary, width, "  ")
    yield from _wrapped(problem.advice, width, "  → ", "    ")
    if problem.affected:
        example = problem.affected[0].example
        yield f"  More: obsray why {harmless(wording.brief_id(example.entity, example.entity_id))}"

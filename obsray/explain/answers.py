"""The two answers that `why` gives, and how each is laid out as text."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from obsray.explain import render, wording
from obsray.explain.model import Check, Finding, Link, Problem, Section
from obsray.explain.render import harmless, wrapped

_MOST_EARLIER = 5

Paint = Callable[[str, str], str]
"""Colours text by its role: a severity, `ok` or `bold`."""


class Answer(msgspec.Struct):
    """What both answers can do: print themselves, and turn into plain dicts and lists."""

    def lines(self, paint: Paint, width: int) -> Iterator[str]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        result: dict[str, Any] = msgspec.to_builtins(self)
        return result

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __str__(self) -> str:
        return "\n".join(self.lines(lambda words, _: words, 100))

    def _repr_html_(self) -> str:
        from obsray.explain import html_answers

        return html_answers.of(self)


class Explanation(Answer):
    """The answer for one entity. `chain` begins with that entity and ends at the root cause."""

    entity: str
    entity_id: str
    label: str | None
    state: str | None
    reason: str | None
    summary: str
    advice: str
    chain: list[Link]
    sections: list[Section]
    findings: list[Finding] = []
    checked: list[Check] = []

    @property
    def root(self) -> Link:
        """The last link at which something is wrong."""
        return next((link for link in reversed(self.chain) if link.trouble), self.chain[0])

    def lines(self, paint: Paint, width: int) -> Iterator[str]:
        first, *causes = self.chain
        heading = wording.paragraph(wording.noun(first.entity), wording.own_label(first), first.entity_id)
        codes = render.codes(state=first.state, reason=first.reason)
        yield f"{paint(harmless(heading), 'bold')}{paint(harmless(codes), render.tone(first))}"
        yield ""
        yield from wrapped(first.summary, width)
        if causes:
            yield from ("", paint("What is behind it", "bold"))
        for number, link in enumerate(causes, 1):
            yield from wrapped(link.summary + render.codes(reason=link.reason), width, f"  {number}. ")
        for finding in self.findings:
            title = render.finding_heading(finding) + render.codes(reason=finding.reason)
            yield from ("", paint(harmless(title), finding.severity))
            yield from wrapped(wording.paragraph(finding.summary, render.how_it_ended(finding)), width, "  ")
            if finding.advice != self.advice:
                yield from wrapped(finding.advice, width, "  Advice: ")
        for section in self.sections:
            yield from ("", paint(harmless(section.title), "bold"))
            yield from (f"  {line}".rstrip() for line in render.section_lines(section))
        yield from ("", paint("Advice", "bold"))
        yield from wrapped(self.advice, width, "  ")
        if self.checked and not (self.findings or any(link.trouble for link in self.chain)):
            yield from ("", *render.checks(self.checked, width))


class Report(Answer):
    """The answer for a whole cluster: its problems, the worst first."""

    cluster_id: str
    live: bool
    summary: str
    problems: list[Problem]
    earlier: list[Finding] = []
    """While the cluster runs, the findings that have closed in the last hour."""
    checked: list[Check] = []
    record_ends: int | None = None
    """For a copy that was made while the cluster ran, the time of its last event."""

    def heading(self) -> str:
        if self.record_ends is not None:
            return f"This is a copy of cluster {self.cluster_id}. The record ends at {wording.clock(self.record_ends)}."
        return f"Cluster {self.cluster_id} {'is running' if self.live else 'has ended'}."

    def lines(self, paint: Paint, width: int) -> Iterator[str]:
        yield paint(self.heading(), "bold")
        yield from wrapped(self.summary, width)
        for problem in self.problems:
            heading = render.heading(problem) + render.codes(reason=problem.reason)
            yield from ("", paint(harmless(heading), problem.severity))
            yield from wrapped(problem.summary, width, "  ")
            yield from wrapped(problem.advice, width, "  Advice: ")
            examples = (
                [problem.root] if problem.finding else [group.example for group in problem.affected[:1]]
            )
            for example in examples:
                brief = harmless(wording.brief_id(example.entity, example.entity_id))
                yield f"  For the details, run: obsray why {brief}"
        if self.earlier:
            yield from ("", paint("Earlier in the last hour", "bold"))
        for finding in self.earlier[-_MOST_EARLIER:]:
            yield from wrapped(
                wording.paragraph(finding.summary, render.how_it_ended(finding)), width, "  - "
            )
        yield from ("", *render.checks(self.checked, width))

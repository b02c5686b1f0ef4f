"""Which messages one target gets, and when. No I/O and no clock: the caller gives the time, in seconds."""

from typing import Literal, NamedTuple

import msgspec

from obsray.base import formatting
from obsray.base.backoff import Backoff

GATHER = 3.0
"""News waits this long, so that what has the same cause arrives in one message."""
REMIND = 3600.0
"""More cases of a problem that was told are counted, and told after this long."""
BURST, INTERVAL = 5, 60.0
"""This many messages may go at once, and then one in each interval."""
RETRY = Backoff(1.0, 60.0)
MOST_SHOWN, MOST_REMEMBERED, _MOST_CASES = 8, 1000, 50


class Trouble(msgspec.Struct):
    """One case of a problem: a finding, or a failed job. Equal problems have the same key."""

    key: str
    case: str
    severity: Literal["warning", "error"]
    title: str
    text: str
    lasts: bool = False
    """Whether it is a state that will end, as a finding is."""
    script: str | None = None
    """A failure clears when a job of this script succeeds."""


class Problem(msgspec.Struct):
    """Equal troubles, and how much the target has been told about them."""

    latest: Trouble
    news_at: float
    cases: list[str] = []
    """The latest, and all that have not ended."""
    untold: int = 0
    told_at: float | None = None
    ending: str | None = None
    """How it ended, if it has."""


class Message(NamedTuple):
    """What to send. `covers` has, for each problem in it, the count and the ending that it tells."""

    title: str
    body: str
    severity: str
    covers: dict[str, tuple[int, str | None]]


class Outbox(msgspec.Struct):
    """All that is remembered about one target. A message counts as told only once it is `delivered`."""

    problems: dict[str, Problem] = {}
    spent_until: float = 0.0
    """Each message moves this on by `INTERVAL`."""
    failures: int = 0
    retry_at: float = 0.0

    def add(self, trouble: Trouble, now: float) -> None:
        problem = self.problems.setdefault(trouble.key, Problem(trouble, now))
        if trouble.case in problem.cases:
            return
        if trouble.severity == "error" and problem.latest.severity != "error":
            problem.told_at = None
        if not problem.untold:
            problem.news_at = now
        problem.cases = [*(problem.cases if trouble.lasts else problem.cases[-_MOST_CASES:]), trouble.case]
        problem.latest, problem.untold, problem.ending = trouble, problem.untold + 1, None
        if len(self.problems) > MOST_REMEMBERED:
            told = (key for key, each in self.problems.items() if not (_has_news(each) or each.latest.lasts))
            self.problems.pop(next(told, ""), None)

    def end(self, case: str, how: str, now: float) -> None:
        """A problem ends with the last of its cases."""
        for problem in self.problems.values():
            if problem.latest.lasts and case in problem.cases:
                problem.cases.remove(case)
                if not problem.cases:
                    _end(problem, how, now)

    def succeeded(self, script: str, how: str, now: float) -> None:
        for problem in self.problems.values():
            if problem.latest.script == script and problem.ending is None:
                _end(problem, how, now)

    def cluster_ends(self, now: float) -> None:
        for problem in self.problems.values():
            if problem.latest.lasts and problem.ending is None:
                _end(problem, "It had not cleared when the cluster was shut down.", now)

    def next_message(self, now: float, last: bool = False) -> Message | None:
        """With `last`, the cluster is ending, and nothing waits for its time."""
        news = {key: each for key, each in self.problems.items() if _has_news(each) or _reminds(each, now)}
        if not news:
            return None
        gathered = min(each.news_at for each in news.values()) + GATHER
        if not last and now < max(gathered, self.retry_at, self.spent_until - (BURST - 1) * INTERVAL):
            return None
        return _compose(news)

    def delivered(self, message: Message, now: float) -> None:
        """The problems may have changed while the message was on its way."""
        self.failures, self.retry_at, self.spent_until = 0, 0.0, max(self.spent_until, now) + INTERVAL
        for key, (count, ending) in message.covers.items():
            if problem := self.problems.get(key):
                problem.untold -= count
                problem.told_at = None if ending else now
                if ending and not problem.untold:
                    del self.problems[key]

    def failed(self, now: float) -> None:
        self.failures += 1
        self.retry_at = now + RETRY.delay(self.failures)


def _end(problem: Problem, how: str, now: float) -> None:
    if not _has_news(problem):
        problem.news_at = now
    problem.ending = how


def _has_news(problem: Problem) -> bool:
    return problem.told_at is None or problem.ending is not None


def _reminds(problem: Problem, now: float) -> bool:
    return problem.untold > 0 and problem.told_at is not None and now >= problem.told_at + REMIND


def _is_over(problem: Problem) -> bool:
    """Whether all that is left to tell is its ending."""
    return problem.ending is not None and problem.told_at is not None


def _compose(news: dict[str, Problem]) -> Message:
    ordered = sorted(news.values(), key=lambda each: (_is_over(each), each.latest.severity != "error"))
    first, others = ordered[0], len(ordered) - 1
    parts = [f"{_heading(each)}\n{_text(each)}" if others else _text(each) for each in ordered[:MOST_SHOWN]]
    if len(ordered) > MOST_SHOWN:
        parts.append(
            f"{len(ordered) - MOST_SHOWN:,} more are not shown. Run `obsray why` to see what is wrong now."
        )
    return Message(
        _heading(first) + (f", and {formatting.count(others, 'other problem')}" if others else ""),
        "\n\n".join(parts),
        "info" if _is_over(first) else first.latest.severity,
        {key: (each.untold, each.ending) for key, each in news.items()},
    )


def _heading(problem: Problem) -> str:
    cleared = (problem.ending or "").startswith("Cleared")
    return f"{'Cleared' if cleared else 'Ended'}: " * _is_over(problem) + problem.latest.title


def _text(problem: Problem) -> str:
    count = ""
    if problem.told_at is not None and problem.untold:
        count = f"It happened {formatting.count(problem.untold, 'more time')} since the last message."
    elif problem.untold > 1:
        count = f"It happened {problem.untold:,} times."
    lines = (problem.ending, count) if _is_over(problem) else (problem.latest.text, count, problem.ending)
    return "\n".join(filter(None, lines))

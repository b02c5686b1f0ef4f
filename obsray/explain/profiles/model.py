"""A profile: sampled time by stack, and by function."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import msgspec

from obsray.explain.profiles import stacks
from obsray.history.readers.stacks import Stack
from obsray.telemetry.records import Frame


class Spent(NamedTuple):
    """Time in one stack. What is neither CPU time nor waiting was spent ready to run, without a CPU."""

    stack: Stack
    seconds: float
    cpu_seconds: float
    waiting_seconds: float

    @property
    def manner(self) -> str:
        """How most of it was spent, in words."""
        lacking = self.seconds - self.cpu_seconds - self.waiting_seconds
        if self.waiting_seconds > self.seconds / 2:
            return "waiting"
        return "on CPU or waiting for one" if lacking > self.cpu_seconds else "on CPU"


class Function(msgspec.Struct):
    """One row of `obsray profile`."""

    function: str
    file: str
    line: int
    """The line with the most time of its own; for a function with none, the line with the most in all."""
    self_seconds: float = 0.0
    total_seconds: float = 0.0
    """With the functions that it calls."""
    cpu_seconds: float = 0.0
    waiting_seconds: float = 0.0
    """Like `cpu_seconds`, a part of `self_seconds`."""


class Profile:
    """Where some work's time went, as far as samples show. It does not change, so any thread may read it."""

    def __init__(self, title: str, spent: Sequence[Spent]) -> None:
        self.title = title
        self.spent = spent
        self.seconds = sum(each.seconds for each in spent)

    def functions(self) -> list[Function]:
        """Those with the most time of their own come first."""
        starts = _starts(self.spent)
        rows: dict[tuple[str, str, int], Function] = {}
        lines = collections.defaultdict[tuple[str, str, int], dict[int, list[float]]](dict)
        known: dict[Frame, tuple[Function, list[float]]] = {}
        for stack, seconds, cpu, waiting in self.spent:
            counted = set()
            for frame in stack:
                if (entry := known.get(frame)) is None:
                    key = (frame.function, frame.file, frame.first_line or starts(frame))
                    row = rows.setdefault(key, Function(frame.function, frame.file, frame.line))
                    entry = known[frame] = (row, lines[key].setdefault(frame.line, [0.0, 0.0]))
                row, on_line = entry
                on_line[1] += seconds
                if id(row) not in counted:
                    counted.add(id(row))
                    row.total_seconds += seconds
            on_line[0] += seconds
            row.self_seconds += seconds
            row.cpu_seconds += cpu
            row.waiting_seconds += waiting
        for key, row in rows.items():
            row.line = max(lines[key], key=lines[key].__getitem__)
            for name in ("self_seconds", "total_seconds", "cpu_seconds", "waiting_seconds"):
                setattr(row, name, round(getattr(row, name), 4))
        return sorted(rows.values(), key=lambda row: (-row.self_seconds, -row.total_seconds))

    def by_users_function(self) -> list[Spent]:
        """Time by the innermost function that the user wrote, most first. A `stack` is its busiest line."""
        groups = collections.defaultdict[tuple[str, str], list[Spent]](list)
        for each in added_up(each._replace(stack=(stacks.users_frame(each.stack),)) for each in self.spent):
            groups[each.stack[0].function, each.stack[0].file].append(each)
        busiest = {key: max(group, key=lambda each: each.seconds).stack for key, group in groups.items()}
        merged = added_up(
            each._replace(stack=busiest[key]) for key, group in groups.items() for each in group
        )
        return sorted(merged, key=lambda each: -each.seconds)

    def summary(self) -> str:
        """Such as "82% in `normalise` (etl.py:41), on CPU". Empty without samples."""
        parts = [
            f"{each.seconds / self.seconds:.0%} in {stacks.describe(each.stack[0])}, {each.manner}"
            for index, each in enumerate(self.by_users_function()[:2])
            if not index or each.seconds > self.seconds / 5
        ]
        return "; ".join(parts)

    def __repr__(self) -> str:
        return f"<Profile of {self.title}: {self.summary() or 'no samples'}>"


def added_up(spent: Iterable[Spent]) -> list[Spent]:
    sums: dict[Stack, Spent] = {}
    for each in spent:
        if (before := sums.setdefault(each.stack, each)) is not each:
            sums[each.stack] = Spent(
                each.stack, before[1] + each[1], before[2] + each[2], before[3] + each[3]
            )
    return list(sums.values())


def _starts(spent: Sequence[Spent]) -> Callable[[Frame], int]:
    """For a frame that a raylet sampled, which lacks it: the first line that its function has in other frames."""

    @functools.cache
    def known() -> set[Frame]:
        return {frame for each in spent for frame in each.stack}

    def start(frame: Frame) -> int:
        same = (each for each in known() if (each.function, each.file) == (frame.function, frame.file))
        return (
            max((each.first_line for each in same if each.first_line <= frame.line), default=0)
            if frame.file
            else 0
        )

    return start

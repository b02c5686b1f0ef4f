"""The line of attempts that decided when a job ended."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from obsray.explain.attempts import Attempt

AFTER = {
    "start": "its submission",
    "argument": "its argument",
    "retry": "its failed attempt",
    "worker": "a task on its worker",
    "parent": "its parent",
    "child": "its child",
    "driver": "the last result before its submission",
}


class Stretch(NamedTuple):
    """One attempt's part of the critical path."""

    attempt: Attempt
    after: str
    """What it came after: a key of `AFTER`."""
    waited: int
    """From the end of the one before; for the first, from its submission."""
    ran: int
    """Its own share: a parent's time is split around the child that it waited for."""


def critical_path(attempts: Iterable[Attempt]) -> list[Stretch]:
    """Walks back from the attempt that ended last, each time to whatever let it start or finish last."""
    ordered = sorted(attempts, key=lambda attempt: attempt.ended)
    graph = _Graph(ordered)
    path: list[Stretch] = []
    index, until = len(ordered) - 1, ordered[-1].ended if ordered else 0
    # Clocks that disagree could lead round in a circle.
    while index >= 0 and len(path) < 2 * len(ordered):
        attempt = ordered[index]
        child = graph.last_child(attempt, until)
        if child is not None:
            path.append(Stretch(attempt, "child", 0, until - ordered[child].ended))
            index, until = child, ordered[child].ended
            continue
        index, after, moment = graph.predecessor(attempt, index)
        path.append(
            Stretch(attempt, after, max(attempt.started - moment, 0), max(until - attempt.started, 0))
        )
        until = min(moment, until)
    return path[::-1]


def longest(path: list[Stretch], most: int) -> list[Stretch]:
    """Still in their order."""
    places = heapq.nlargest(most, range(len(path)), key=lambda place: path[place].waited + path[place].ran)
    return [path[place] for place in sorted(places)]


class _Graph:
    """Finds what each attempt came after. An attempt is known by its index in the order of ending."""

    def __init__(self, ordered: list[Attempt]) -> None:
        self._ordered = ordered
        self._last_attempt: dict[str, int] = {}
        self._earlier_attempt: dict[int, int] = {}
        self._children: dict[str | None, list[int]] = {}
        self._on_worker: dict[str, list[int]] = {}
        for index, attempt in enumerate(ordered):
            if attempt.task_id in self._last_attempt:
                self._earlier_attempt[index] = self._last_attempt[attempt.task_id]
            self._last_attempt[attempt.task_id] = index
            self._children.setdefault(attempt.parent, []).append(index)
            self._on_worker.setdefault(attempt.worker_id, []).append(index)

    def _last_by(self, indices: list[int], moment: int, below: int | None = None) -> int | None:
        place = bisect_right(indices, moment, key=lambda index: self._ordered[index].ended)
        if below is not None:
            place = min(place, bisect_left(indices, below))
        return indices[place - 1] if place else None

    def last_child(self, parent: Attempt, until: int) -> int | None:
        child = self._last_by(self._children.get(parent.task_id, []), until - 1)
        return child if child is not None and self._ordered[child].submitted > parent.started else None

    def predecessor(self, attempt: Attempt, index: int) -> tuple[int, str, int]:
        """Its index (-1 for none), the relation, and the moment from which `attempt` could have started."""
        candidates = [(self._last_attempt.get(maker), "argument") for maker in attempt.arguments]
        candidates.append((self._earlier_attempt.get(index), "retry"))
        ahead = self._last_by(self._on_worker[attempt.worker_id], attempt.started, index)
        if ahead is not None and self._ordered[ahead].ended > attempt.submitted:
            candidates.append((ahead, "worker"))
        options = [
            (self._ordered[i].ended, i, after) for i, after in candidates if i is not None and i < index
        ]
        moment, before, after = max(options, key=lambda option: option[0], default=(0, -1, ""))
        if before >= 0 and (moment > attempt.submitted or after == "retry"):
            return before, after, min(moment, attempt.started)
        parent = self._last_attempt.get(attempt.parent or "")
        if parent is not None and self._ordered[parent].started < attempt.submitted:
            return parent, "parent", min(attempt.submitted, attempt.started)
        # The driver most likely submitted it on getting the last result before that.
        sibling = self._last_by(self._children[attempt.parent], attempt.submitted, index)
        if sibling is not None:
            return sibling, "driver", min(self._ordered[sibling].ended, attempt.started)
        return -1, "start", attempt.submitted

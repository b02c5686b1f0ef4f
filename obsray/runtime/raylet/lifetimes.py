"""How long work has lately held its resources on this node."""

import collections

TASK_SECONDS = 3.0
"""A task is expected to end until it has run this long, even if none has been seen to."""
_KEPT = 64


class Lifetimes:
    """For tasks, actors and bundles: the endings that no later one has outlasted."""

    def __init__(self) -> None:
        self._endings: dict[str, collections.deque[tuple[float, float]]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_KEPT)
        )

    def ended(self, kind: str, seconds: float, now: float) -> None:
        endings = self._endings[kind]
        while endings and endings[-1][1] <= seconds:
            endings.pop()
        endings.append((now, seconds))

    def expected(self, kind: str, since: float, now: float) -> float:
        """The age up to which something that has waited from `since` may count on such work to end.

        It is twice the longest life that has ended during the wait, and never longer than the wait.
        """
        longest = max((min(seconds, at - since) for at, seconds in self._endings[kind]), default=0.0)
        return max(TASK_SECONDS if kind == "task" else 0.0, min(2 * longest, now - since))

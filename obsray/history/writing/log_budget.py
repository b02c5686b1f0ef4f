"""Keeps one noisy process from pushing everyone else's output out of the store. No I/O and no clock."""

from collections import Counter

from obsray.telemetry.records import LogRecord

_HOUR = 3600.0
_LINE_OVERHEAD = 32
_REPORT_EVERY = 10.0


class LogBudget:
    """Each process may store `budget` bytes at once, and earns as many again in an hour."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._spent: dict[str, float] = {}
        self._cut: Counter[str] = Counter()
        self._reported: dict[str, float] = {}
        self._refilled_at: float | None = None

    def admits(self, process: str, line: LogRecord) -> bool:
        spent = self._spent.get(process, 0) + len(line.body) + _LINE_OVERHEAD
        if spent > self._budget:
            self._cut[process] += 1
            return False
        self._spent[process] = spent
        return True

    def refill(self, now: float) -> None:
        earned = 0 if self._refilled_at is None else (now - self._refilled_at) * self._budget / _HOUR
        self._refilled_at = now
        self._spent = {process: spent - earned for process, spent in self._spent.items() if spent > earned}
        self._reported = {key: at for key, at in self._reported.items() if now - at < _REPORT_EVERY}

    def take_cuts(self, now: float, everything: bool = False) -> dict[str, int]:
        """Lines cut from each process since it was last reported, if that is long enough ago."""
        due = [process for process in self._cut if everything or process not in self._reported]
        self._reported.update(dict.fromkeys(due, now))
        return {process: self._cut.pop(process) for process in due}

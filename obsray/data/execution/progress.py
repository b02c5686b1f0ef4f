"""Progress on standard error: bars on a terminal, plain lines elsewhere. Quick datasets print nothing."""

import sys
import threading
from typing import Any

from obsray.base import formatting, terminal
from obsray.data.execution import bottleneck
from obsray.data.work.stats import ExecutionStats, OperatorStats

_BARS_AFTER, _BARS_EVERY = 1.0, 0.2
_LINES_AFTER, _LINES_EVERY = 5.0, 10.0

_terminal = threading.Lock()
"""One execution at a time draws bars."""


def _status(operator: OperatorStats) -> str:
    if operator.wait:
        return operator.wait.message
    tasks = f", {formatting.count(operator.running, 'task')} running" if operator.running else ""
    return f"{formatting.count(operator.rows, 'row')}, {formatting.size(operator.nbytes)}{tasks}"


class Progress:
    """Shows one execution's progress, once it has lasted long enough."""

    def __init__(self, stats: ExecutionStats) -> None:
        self._stats = stats
        # Bars would fight with whatever the user's own loop prints.
        self._draws = sys.stderr is not None and sys.stderr.isatty() and not stats.iterated
        self._due = _BARS_AFTER if self._draws else _LINES_AFTER
        self._bars: Any = None
        self._bar_of: dict[str, Any] = {}
        self._shown = False

    def update(self) -> None:
        stats = self._stats
        # A loop that gets its blocks in time needs no report.
        clock = stats.seconds - (stats.consumer_seconds if stats.iterated else 0)
        if clock < self._due:
            return
        self._shown = True
        if self._draws and (self._bars is not None or self._start_bars()):
            self._due = clock + _BARS_EVERY
            self._draw()
        else:
            self._due = clock + _LINES_EVERY
            named = [op for op in stats.operators if op.state == "RUNNING"] or stats.operators[-1:]
            self._say(
                f"{formatting.seconds(stats.seconds)}: "
                + "; ".join(f"{op.name}: {_status(op)}" for op in named)
            )

    def _start_bars(self) -> bool:
        from rich import progress
        from rich.console import Console

        if not _terminal.acquire(blocking=False):
            return False
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True), auto_refresh=False, transient=True,
            redirect_stdout=False, redirect_stderr=False,
        )  # fmt: skip
        self._bars.start()
        return True

    def _draw(self) -> None:
        for op in self._stats.operators:
            if op.id not in self._bar_of:
                self._bar_of[op.id] = self._bars.add_task(terminal.safe(op.name), total=None, status="")
            bar = self._bar_of[op.id]
            done, total = (1, 1) if op.state == "FINISHED" else (op.finished_tasks, op.planned_tasks)
            self._bars.update(bar, completed=done, total=total, status=terminal.safe(_status(op)))
        self._bars.refresh()

    def _say(self, text: str) -> None:
        print(terminal.safe(f"Dataset {self._stats.id[:8]} {text}"), file=sys.stderr, flush=True)

    def close(self, state: str) -> None:
        if self._bars is not None:
            self._bars.stop()
            _terminal.release()
        if self._shown and state == "FINISHED":
            found = bottleneck.find(self._stats)
            self._say(
                f"finished in {formatting.seconds(self._stats.seconds)}."
                + (f" {found.summary}" if found else "")
            )

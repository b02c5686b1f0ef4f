"""The table of trials on the terminal."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from obsray.base import formatting
from obsray.base.terminal import safe
from obsray.train.files import Located
from obsray.train.storage import flatten, lookup, number
from obsray.tune.experiment import Experiment
from obsray.tune.recording import reported_numbers
from obsray.tune.trial import Trial

_STYLES = {Trial.RUNNING: "green", Trial.PAUSED: "yellow", Trial.ERROR: "red", Trial.PENDING: "dim"}
_FIRST = (Trial.RUNNING, Trial.ERROR, Trial.PAUSED, Trial.PENDING, Trial.TERMINATED)
_REDRAW_SECONDS = 0.5
_MAX_COLUMNS = 4

Columns = Sequence[str] | Mapping[str, str] | None


def _text(value: Any, style: str = "") -> Text:
    """Users' values stay text: no markup, and no control characters."""
    shown = "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)
    return Text(safe(shown[:300]), style)


def _titled(columns: Columns) -> dict[str, str]:
    return dict(columns) if isinstance(columns, Mapping) else {name: name for name in columns or ()}


class ProgressReporter:
    """Subclass this to show progress in a way of your own."""

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        return True

    def report(self, trials: list[Trial], done: bool, *sys_info: Any) -> None:
        raise NotImplementedError


class CLIReporter(ProgressReporter):
    """Redraws one table on a terminal. Elsewhere it prints it every `max_report_frequency` seconds."""

    # Defaults, for a reporter in a stored search that has none of these.
    _total: int | None = None
    _error_rows: int | None = None
    _width: int | None = None
    _metric: str | None = None
    _mode: str | None = None
    _inferred, _intermediate, _by_metric, _overwrite = _MAX_COLUMNS, True, False, True

    def __init__(
        self,
        *,
        metric_columns: Columns = None,
        parameter_columns: Columns = None,
        total_samples: int | None = None,
        max_progress_rows: int = 20,
        max_error_rows: int | None = None,
        max_column_length: int | None = None,
        max_report_frequency: float = 30,
        infer_limit: int = _MAX_COLUMNS,
        print_intermediate_tables: bool | None = None,
        metric: str | None = None,
        mode: str | None = None,
        sort_by_metric: bool = False,
        overwrite: bool = True,
    ) -> None:
        self._metrics, self._parameters = _titled(metric_columns), _titled(parameter_columns)
        self._rows, self._period = max_progress_rows, max_report_frequency
        self._total, self._error_rows, self._width = total_samples, max_error_rows, max_column_length
        self._metric, self._mode, self._by_metric = metric, mode, sort_by_metric
        self._inferred, self._intermediate = infer_limit, print_intermediate_tables is not False
        self._overwrite = overwrite

    def add_metric_column(self, metric: str, representation: str | None = None) -> None:
        self._metrics[metric] = representation or metric

    def add_parameter_column(self, parameter: str, representation: str | None = None) -> None:
        self._parameters[parameter] = representation or parameter

    def _shown(self, experiment: Experiment, rows: int) -> list[Trial]:
        """What runs, a few failures, and then the best."""
        sign = -1 if (self._mode or experiment.mode) == "max" else 1
        failures = [trial for trial in experiment.trials if trial.status == Trial.ERROR]
        spare = set(failures[max(rows // 4, 1) if self._error_rows is None else self._error_rows :])

        def urgency(trial: Trial) -> tuple[bool, int, bool, float]:
            score = number(trial.last_result, self._metric or experiment.metric or "")
            return trial in spare, min(_FIRST.index(trial.status), 2), score is None, sign * (score or 0)

        eligible = [t for t in experiment.trials if self._error_rows is None or t not in spare]
        chosen = sorted(eligible, key=urgency)[:rows]
        return sorted(
            chosen, key=lambda trial: urgency(trial)[2:] if self._by_metric else (False, trial.index)
        )

    def _table(self, experiment: Experiment, trials: list[Trial]) -> Table:
        varied = list(dict.fromkeys(name for trial in trials for name in experiment.varied(trial)))
        reported = [name for trial in trials for name in reported_numbers(trial.last_result)]
        named = list(dict.fromkeys(filter(None, [self._metric or experiment.metric, *reported])))
        parameters = self._parameters or _titled(varied[: self._inferred])
        metrics = self._metrics or _titled(named[: self._inferred if len(named) < 10 else 1])
        notes = any(trial.note for trial in trials)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for title in ("trial", "status"):
            table.add_column(title, no_wrap=True)
        for title in (*parameters.values(), "iter", "time (s)", *metrics.values()):
            table.add_column(_text(title), justify="right", overflow="fold", max_width=self._width)
        if notes:
            table.add_column("last decision", overflow="fold")
        for trial in trials:
            config, result = flatten(trial.config), trial.last_result
            seconds = result.get("time_total_s")
            cells = [
                *(config.get(name) for name in parameters),
                result.get("training_iteration"),
                seconds and f"{seconds:.1f}",
                *(
                    number(result, name) if number(result, name) is not None else lookup(result, name)
                    for name in metrics
                ),
                *([trial.note] if notes else []),
            ]
            table.add_row(
                _text(trial.name), _text(trial.status, _STYLES.get(trial.status, "")), *map(_text, cells)
            )
        return table

    def render(self, experiment: Experiment, seconds: float, rows: int | None = None) -> Group:
        counts = Counter(trial.status for trial in experiment.trials)
        statuses = ", ".join(f"{counts[status]} {status.lower()}" for status in _FIRST if counts[status])
        of = "" if (total := self._total or experiment.total) is None else f" of {total}"
        trials = self._shown(experiment, min(self._rows, rows or self._rows))
        lines: list[Any] = [
            _text(
                f"{experiment.name}: {len(experiment.trials)}{of} trials in {formatting.seconds(seconds)} ({statuses})",
                "bold",
            ),
            self._table(experiment, trials),
        ]
        if len(trials) < len(experiment.trials):
            lines.append(_text(f"{len(experiment.trials) - len(trials)} more are not shown.", "dim"))
        metric = self._metric or experiment.metric
        if best := experiment.best(metric, self._mode):
            values = ", ".join(f"{name}={_text(value)}" for name, value in experiment.varied(best).items())
            score = _text(number(best.last_result, metric or ""))
            lines.append(_text(f"Best: {best}, {metric} {score}" + (f", with {values}" if values else "")))
        return Group(*lines)

    @contextlib.contextmanager
    def showing(self, experiment: Experiment) -> Iterator[Callable[[], None]]:
        console, began = Console(highlight=False), time.monotonic()
        if not console.is_terminal:
            console.width = 240
        redraws = console.is_terminal and self._overwrite
        live = Live(console=console, auto_refresh=False, transient=True) if redraws else None
        due = began + (0 if live else self._period)

        def update() -> None:
            nonlocal due
            if (now := time.monotonic()) < due or not self._intermediate:
                return
            if live:
                live.update(self.render(experiment, now - began, max(console.height - 6, 1)), refresh=True)
            else:
                console.print(self.render(experiment, now - began), "")
            # A table of many trials is slow to draw, and trials wait meanwhile.
            due = now + max(_REDRAW_SECONDS if live else self._period, (time.monotonic() - now) * 20)

        with live or contextlib.nullcontext():
            yield update
        console.print(self.render(experiment, time.monotonic() - began))
        example = next((t for t in experiment.trials if t.status == Trial.ERROR), None) or experiment.best()
        hint = f" For more: obsray why {example.entity_id}" if example else ""
        console.print(
            _text(f"Results are in {Located(experiment.path, experiment.filesystem).uri}.{hint}"),
            soft_wrap=True,
        )


JupyterNotebookReporter = CLIReporter


@contextlib.contextmanager
def showing(experiment: Experiment) -> Iterator[Callable[[], None]]:
    """Yields a function for the driver's loop to call on each turn."""
    reporter = experiment.reporter or CLIReporter()
    if isinstance(reporter, CLIReporter) and type(reporter).report is ProgressReporter.report:
        with reporter.showing(experiment) as update:
            yield update
        return

    def report(done: bool = False) -> None:
        if reporter.should_report(experiment.trials, done=done):
            reporter.report(experiment.trials, done)

    yield report
    report(done=True)

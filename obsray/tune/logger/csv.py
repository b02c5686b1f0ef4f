"""`progress.csv`: a row for each result of a trial."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from obsray.base.terminal import is_formula
from obsray.train import files
from obsray.train.storage import flatten
from obsray.tune.logger.logger import LoggerCallback
from obsray.tune.trial import Trial

_FILE = "progress.csv"


def _row(result: dict[str, Any]) -> dict[str, Any]:
    return flatten({key: value for key, value in result.items() if key != "config"})


def _lines(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    cells = (map(files.plain, row) for row in rows)
    csv.writer(text).writerows(
        [f"'{c}" if isinstance(c, str) and is_formula(c) else c for c in row] for row in cells
    )
    return text.getvalue().encode(errors="backslashreplace")


class CSVLoggerCallback(LoggerCallback):
    """Appends to the file as results come, and writes it whole again at the end if a metric came late.

    An object store cannot append, so there the file is written only at the end.
    """

    def __init__(self) -> None:
        self._columns: dict[str, dict[str, None]] = {}
        self._incomplete: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_columns": {}, "_incomplete": set()}

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        if trial.storage.remote is not None:
            self._incomplete.add(trial.trial_id)
        elif (columns := self._columns.get(trial.trial_id)) is None:
            self._columns[trial.trial_id] = _write_whole(trial)
        else:
            row = _row(result)
            if row.keys() - columns.keys():
                self._incomplete.add(trial.trial_id)
            files.append(trial.storage.filesystem, trial.storage.file(_FILE), _lines([map(row.get, columns)]))

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        self._columns.pop(trial.trial_id, None)
        if trial.trial_id in self._incomplete:
            self._incomplete.remove(trial.trial_id)
            _write_whole(trial)

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        for trial in trials:
            CSVLoggerCallback.log_trial_end(self, trial)


def _write_whole(trial: Trial) -> dict[str, None]:
    """From the results in the trial's folder. Returns the columns."""
    rows = [_row(result) for result in trial.storage.read_results()]
    columns = {name: None for row in rows for name in row}
    text = _lines([columns, *(map(row.get, columns) for row in rows)])
    files.write(trial.storage.filesystem, trial.storage.file(_FILE), text)
    return columns

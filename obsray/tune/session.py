"""Function trainables. The function runs on a thread, and each `report` waits there for the scheduler."""

import dataclasses
import os
import queue
import threading
import time
import warnings
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

from obsray.telemetry.context import awaited_threads
from obsray.train import tuning
from obsray.train.checkpoint import Checkpoint
from obsray.train.config import RunConfig
from obsray.tune import context
from obsray.tune.context import TuneContext
from obsray.tune.progress import Progress

DEFAULT_METRIC = "_metric"
"""What a trainable's bare number is reported as."""

SCRATCH = ".staging-scratch-"
"""Named like a staged checkpoint, so that the driver sweeps it away too."""

_UNWIND_SECONDS = 30


def new_token(iteration: int) -> str:
    """To stage a checkpoint with. In an object store it names the folder, so it sorts by iteration."""
    return f"{iteration:06d}-{os.urandom(4).hex()}"


class Report(NamedTuple):
    """One result of a trial, with its checkpoint if it has one."""

    result: dict[str, Any] | None
    """`None` once the function has returned."""
    staged: str | None = None
    """The token of a checkpoint that the driver is to commit."""
    state: dict[str, Any] | None = None


class FunctionSession:
    """Runs a function trainable one `report` at a time."""

    def __init__(
        self, function: Callable[[dict[str, Any]], Any], config: dict[str, Any], trial: TuneContext
    ) -> None:
        self.trial_id, self.trial_name, self.experiment_name = (
            trial.trial_id,
            trial.trial_name,
            trial.experiment_name,
        )
        self._trial = trial
        self._progress = Progress(trial.trial_id, trial.resume_from.state if trial.resume_from else None)
        self._reports: queue.SimpleQueue[Report | BaseException] = queue.SimpleQueue()
        self._go = threading.Semaphore(0)
        self._reporting = threading.Lock()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, args=(function, config), name="trial", daemon=True)

    def step(self) -> Report:
        self._resumed = time.perf_counter()
        if self._thread.ident is None:
            tuning.trial = self
            self._thread.start()
        else:
            self._go.release()
        report = self._reports.get()
        if isinstance(report, Exception):
            raise report
        if isinstance(report, BaseException):
            raise RuntimeError(f"The trainable raised {report!r}") from report
        return report

    def close(self) -> bool:
        """Make the waiting `report` raise, so that `finally` blocks run.

        Returns whether the function has ended.
        """
        self._stopped = True
        self._go.release()
        if self._thread.ident is not None:
            self._thread.join(_UNWIND_SECONDS)
        tuning.trial = None
        return not self._thread.is_alive()

    def _run(self, function: Callable[[dict[str, Any]], Any], config: dict[str, Any]) -> None:
        awaited_threads.add(threading.get_ident())
        try:
            returned = function(config)
            for output in returned if isinstance(returned, Generator) else [returned]:
                if output is not None:
                    self.report(_as_metrics(output))
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                self._reports.put(error)
                return
        finally:
            awaited_threads.discard(threading.get_ident())
        self._reports.put(Report(None))

    def report(self, metrics: Mapping[str, Any], checkpoint: Checkpoint | None = None) -> None:
        if not isinstance(metrics, Mapping):
            raise TypeError(f'`report` takes a dictionary, such as {{"loss": 0.1}}; got {metrics!r}')
        if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
            raise TypeError(
                f"`checkpoint` must be a Checkpoint: use Checkpoint.from_directory; got {checkpoint!r}"
            )
        with self._reporting:
            if not self._stopped:
                seconds, token = time.perf_counter() - self._resumed, None
                if checkpoint is not None:
                    self._trial.storage.stage(checkpoint, token := new_token(self._progress.iteration + 1))
                self._reports.put(
                    Report(self._progress.advance(metrics, seconds), token, self._progress.state())
                )
                self._go.acquire()
        if self._stopped:
            raise SystemExit(0)

    def get_checkpoint(self) -> Checkpoint | None:
        return self._trial.resume_from.checkpoint if self._trial.resume_from else None

    def scratch_run_config(self, base: RunConfig | None = None) -> RunConfig:
        storage = self._trial.storage
        return dataclasses.replace(
            base or RunConfig(),
            name=SCRATCH + os.urandom(4).hex(),
            storage_path=storage.path,
            storage_filesystem=storage.filesystem,
        )


def _as_metrics(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "__float__"):
        return {DEFAULT_METRIC: float(output)}
    raise TypeError(
        f"A trainable may return or yield a dictionary of metrics, a number or None; got {output!r}"
    )


def _warn_outside(name: str) -> None:

    warnings.warn(f"tune.{name} does nothing outside a function that a Tuner runs", stacklevel=3)


def report(metrics: Mapping[str, Any], *, checkpoint: Checkpoint | None = None) -> None:
    """End an iteration. The checkpoint's files have been copied when this returns."""
    if tuning.trial is None:
        _warn_outside("report")
    else:
        tuning.trial.report(metrics, checkpoint)


def get_checkpoint() -> Checkpoint | None:
    """What to resume from: after a failure, a pause, a restore, or when PBT has copied another trial."""
    return tuning.trial.get_checkpoint() if tuning.trial else None


def get_context() -> TuneContext:
    """Tells a trainable about the trial that it runs in."""
    if context.current is None:
        raise RuntimeError("tune.get_context works only inside a trainable that a Tuner runs")
    return context.current

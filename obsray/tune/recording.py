"""The events, metrics and spans of one search."""

import math
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

from opentelemetry import trace

import obsray.events
from obsray.base import ids
from obsray.train.files import Located
from obsray.train.storage import flatten, number
from obsray.train.summaries import bounded, headline, traceback_of
from obsray.tune.experiment import Experiment
from obsray.tune.progress import AUTOMATIC
from obsray.tune.schedulers.base import Decision
from obsray.tune.trial import Trial
from obsray.util.metrics import flush, instrument
from obsray.util.tracing import get_tracer

_LIVE = (Trial.PENDING, Trial.RUNNING, Trial.PAUSED)

_BEST_BEFORE = 5

_tracer = get_tracer("obsray.tune")


def reported_numbers(result: dict[str, Any]) -> dict[str, float]:
    own = flatten({key: value for key, value in result.items() if key not in AUTOMATIC})
    return {name: value for name in own if (value := number(own, name)) is not None}


class Recorder:
    """Writes the telemetry of one search and of its trials."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        # A restored search is a new entity, since the last one has had its ending.
        self.id = ids.random_id(8)
        self._labels = {"trainable": experiment.trainable_name}
        self._results = instrument("obsray_tune_results_total", buffered=True).labels(self._labels)
        self._ended = instrument("obsray_tune_trials_ended_total", buffered=True)
        self._trials = instrument("obsray_tune_trials", buffered=True)
        self._best = instrument("obsray_tune_best_score", buffered=True).labels(
            self._labels | {"metric": experiment.metric or ""}
        )
        self._best_merit = -math.inf
        self._span = _tracer.start_span(
            f"tune {experiment.trainable_name}", attributes={"obsray.experiment": self.id}
        )
        self._spans: dict[Trial, trace.Span] = {}

    def experiment_began(self) -> None:
        experiment = self._experiment
        searcher = getattr(experiment.searcher, "searcher", experiment.searcher)
        earlier = [
            {
                "id": trial.entity_id,
                "label": trial.name,
                "score": score,
                "config": bounded(experiment.varied(trial)),
            }
            for trial in experiment.trials
            if trial.is_finished() and (score := self._score(trial.last_result)) is not None
        ]
        earlier.sort(key=lambda each: each["score"], reverse=experiment.mode == "max")
        for trial in experiment.trials:
            self._note_score(self._score(trial.last_result))
        self._record(
            "experiment.running",
            self.id,
            experiment.name,
            self._span,
            None,
            None,
            {
                "path": Located(experiment.path, experiment.filesystem).uri,
                "metric": experiment.metric,
                "mode": experiment.mode,
                "planned": experiment.total,
                "searcher": type(searcher).__name__,
                "scheduler": type(experiment.scheduler).__name__,
                "finished_before": sum(trial.is_finished() for trial in experiment.trials),
                "best_before": earlier[:_BEST_BEFORE],
            },
        )
        for state in ("FINISHED", "STOPPED", "FAILED"):
            self._ended.add(0, self._labels | {"state": state})

    def experiment_ended(self, reason: str | None, message: str | None, error: BaseException | None) -> None:
        experiment = self._experiment
        attributes: dict[str, Any] = {"counts": dict(Counter(trial.status for trial in experiment.trials))}
        if best := experiment.best():
            value = bounded(number(best.last_result, experiment.metric or ""))
            attributes |= {"best": best.entity_id, "best_label": best.name, "best_value": value}
        name = "experiment.stopped" if reason else "experiment.finished"
        if error is not None:
            name, reason, message = "experiment.failed", "EXCEPTION", headline(error)
            attributes["traceback"] = traceback_of(error)
            self._span.set_status(trace.StatusCode.ERROR, message)
        self._record(name, self.id, experiment.name, self._span, reason, message, attributes)
        for span in (*self._spans.values(), self._span):
            span.end()
        self.count([])
        flush()

    def count(self, live: list[Trial]) -> None:
        counts = Counter(trial.status for trial in live)
        for state in _LIVE:
            self._trials.set(counts[state], self._labels | {"state": state})

    def within(self, trial: Trial) -> AbstractContextManager[trace.Span]:
        """Calls made inside become children of the trial's span."""
        return trace.use_span(self._spans[trial], record_exception=False, set_status_on_exception=False)

    def created(self, trial: Trial) -> None:
        self._spans[trial] = _tracer.start_span(
            f"trial {trial.trainable_name}",
            trace.set_span_in_context(self._span),
            attributes={"obsray.trial": trial.entity_id, "obsray.label": trial.name},
        )
        config = bounded(self._experiment.varied(trial))
        resumed = (
            {"score": self._score(trial.last_result), "iteration": _iteration(trial)}
            if trial.last_result
            else {}
        )
        self.event("trial.pending", trial, config=config, path=trial.path, trial_id=trial.trial_id, **resumed)

    def reported(self, trial: Trial, result: dict[str, Any]) -> None:
        score = number(result, self._experiment.metric or "")
        metrics = bounded(reported_numbers(result))
        self.event(
            "trial.reported", trial, iteration=_iteration(trial), metrics=metrics, score=bounded(score)
        )
        self._results.add(1)
        self._note_score(score)

    def _score(self, result: dict[str, Any]) -> Any:
        return bounded(number(result, self._experiment.metric or ""))

    def _note_score(self, score: float | None) -> None:
        sign = 1 if self._experiment.mode == "max" else -1
        if score is not None and math.isfinite(score) and sign * score > self._best_merit:
            self._best_merit = sign * score
            self._best.set(score)

    def decided(
        self, name: str, trial: Trial, reason: str | None, decision: Decision, **attributes: Any
    ) -> None:
        if decision.figures or reason in ("OUTPERFORMED", "SCHEDULER_PAUSE"):
            attributes |= {
                "decided_by": type(self._experiment.scheduler).__name__,
                "figures": bounded(decision.figures),
            }
        if name == "trial.exploited":
            attributes["config"] = bounded(self._experiment.varied(trial))
        self.event(name, trial, reason, decision.message or None, iteration=_iteration(trial), **attributes)

    def failed(self, name: str, trial: Trial, reason: str, error: BaseException, actor: str | None) -> None:
        if name == "trial.failed":
            self._spans[trial].set_status(trace.StatusCode.ERROR, headline(error))
        self.event(
            name, trial, reason, headline(error), actor=actor, failures=trial.num_failures,
            error_type=type(getattr(error, "cause", None) or error).__name__, traceback=traceback_of(error),
        )  # fmt: skip

    def event(
        self,
        name: str,
        trial: Trial,
        reason: str | None = None,
        message: str | None = None,
        **attributes: Any,
    ) -> None:
        trial.version += 1
        attributes |= {"version": trial.version, "experiment": self.id}
        self._record(name, trial.entity_id, trial.name, self._spans[trial], reason, message, attributes)
        if trial.is_finished():
            self._ended.add(1, self._labels | {"state": name.removeprefix("trial.").upper()})
            self._spans.pop(trial).end()

    def _record(
        self,
        name: str,
        entity_id: str,
        label: str,
        span: trace.Span,
        reason: str | None,
        message: str | None,
        attributes: dict[str, Any],
    ) -> None:
        context = span.get_span_context()
        obsray.events.record(
            name,
            entity_id,
            label=label,
            reason=reason,
            message=message,
            attributes=attributes,
            trace_id=f"{context.trace_id:032x}",
            span_id=f"{context.span_id:016x}",
        )


def _iteration(trial: Trial) -> int:
    return int(number(trial.last_result, "training_iteration") or 0)

"""An execution's events, metrics, span and progress display."""

import contextlib
import itertools
import logging
from typing import Any

from opentelemetry import trace

import obsray
import obsray.events
from obsray.base import formatting, terminal
from obsray.base.exceptions import RayActorError, RayTaskError, WorkerCrashedError
from obsray.data.execution import bottleneck
from obsray.data.execution.progress import Progress
from obsray.data.work.stats import (
    SETBACKS,
    ExecutionStats,
    OperatorStats,
    Wait,
)
from obsray.util.metrics import instrument
from obsray.util.tracing import get_tracer

_MAX_OPERATOR_LABELS = 100
_FIRST_PROGRESS, _LONGEST_SILENCE = 1.0, 10.0

_GATED = "It starts when the other side of a join has finished, whose keys say which of its rows are needed."

_log = logging.getLogger("obsray.data")
_tracer = get_tracer("obsray.data")
_executions = instrument("obsray_data_executions_total")
_duration = instrument("obsray_data_execution_duration_seconds")
_consumer = instrument("obsray_data_consumer_seconds_total")
_COUNTERS = {
    "rows": instrument("obsray_data_output_rows_total"),
    "nbytes": instrument("obsray_data_output_bytes_total"),
    "reported_seconds": instrument("obsray_data_task_seconds_total"),
    "held_back_seconds": instrument("obsray_data_held_back_seconds_total"),
    **{name: instrument(f"obsray_data_{name}_total") for name in SETBACKS},
}
_GAUGES = {
    "running": instrument("obsray_data_running_tasks"),
    "queued_bytes": instrument("obsray_data_queued_bytes"),
}
_labelled: set[str] = set()


def _operator_label(name: str) -> str:
    """A program that makes up names of functions must not make up series."""
    if len(_labelled) < _MAX_OPERATOR_LABELS:
        _labelled.add(name)
    return name if name in _labelled else "other"


def error_text(error: BaseException) -> str:
    cause = error.cause if isinstance(error, RayTaskError) and error.cause is not None else error
    return " ".join([f"{type(cause).__name__}: {cause}", *getattr(cause, "__notes__", ())])


def _reason(error: BaseException) -> str:
    if isinstance(error, RayActorError):
        return "ACTOR_DIED"
    return "WORKER_DIED" if isinstance(error, WorkerCrashedError) else "EXCEPTION"


class Reporter:
    """Writes the events, metrics and span of one execution as its figures change."""

    def __init__(self, stats: ExecutionStats, show_progress: bool) -> None:
        self._stats = stats
        self._span = _tracer.start_span(f"dataset {stats.label}", attributes={"obsray.entity_id": stats.id})
        self._progress = Progress(stats) if show_progress else None
        self._versions = itertools.count()
        self._told: dict[str, tuple[str, Wait | None]] = {op.id: ("PENDING", None) for op in stats.operators}
        self._measured: dict[tuple[str, str], float] = {}
        self._next_progress = _FIRST_PROGRESS
        self._next_metrics = 0.5
        self._borrowing = False
        self._dataset("running", operators=[op.id for op in stats.operators])
        for position, operator in enumerate(stats.operators):
            self._operator(
                "pending", operator, position=position, message=_GATED if operator.follows_keys else None
            )

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Within this, submitted tasks are children of the dataset's span."""
        return trace.use_span(self._span, record_exception=False, set_status_on_exception=False)

    def _record(self, name: str, entity_id: str, label: str, **details: Any) -> str | None:
        fields = {key: details.pop(key, None) for key in ("message", "reason", "caused_by")}
        span = self._span.get_span_context()
        if span.is_valid:
            fields |= {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
        attributes = {"version": next(self._versions), **details}
        event: str | None = obsray.events.record(
            name, entity_id, label=label, attributes=attributes, **fields
        )
        return event

    def _dataset(self, what: str, **details: Any) -> None:
        self._record(f"dataset.{what}", self._stats.id, self._stats.label, **details)

    def _operator(self, what: str, operator: OperatorStats, **details: Any) -> str | None:
        return self._record(f"operator.{what}", operator.id, operator.name, dataset=self._stats.id, **details)

    def _totals(self) -> dict[str, Any]:
        stats, found = self._stats, bottleneck.find(self._stats)
        last = stats.operators[-1]
        return {
            "rows": last.rows, "bytes": last.nbytes, "seconds": round(stats.seconds, 4),
            "consumer_seconds": round(stats.consumer_seconds, 4), "bottleneck": found and found.name,
            "bottleneck_operator": found and found.operator_id, "finding": found and found.summary,
            "advice": found and found.advice,
            **{name: sum(getattr(op, name) for op in stats.operators) for name in SETBACKS},
        }  # fmt: skip

    def borrowing(self) -> None:
        if not self._borrowing:
            self._borrowing = True
            message = "Every CPU is held and no task could start, so a few tasks run without reserving one."
            self._dataset("borrowing", message=message)

    def committed(self, path: str, files: int, replaced: int) -> None:
        message = f"It wrote {formatting.count(files, 'file')} to {path}, and removed {replaced:,}."
        self._dataset("committed", message=message, path=path, files=files, replaced_files=replaced)

    def added(self, operator: OperatorStats) -> None:
        """An operator that was not planned, and only rebuilds blocks."""
        self._stats.operators.insert(0, operator)
        self._told[operator.id] = "PENDING", None
        self._dataset("rebuilding", operators=[op.id for op in self._stats.operators])
        self._operator("pending", operator, position=0)

    def _tell_incidents(self) -> None:
        for operator in self._stats.operators:
            incidents, operator.untold = operator.untold, []
            for one in incidents:
                figures = one.figures or {"task": one.task, **operator.setbacks()}
                self._operator(one.event, operator, message=one.message, **figures)

    def update(self) -> None:
        stats = self._stats
        self._tell_incidents()
        for operator in stats.operators:
            if operator.state != "FAILED" and self._told[operator.id] != (operator.state, operator.wait):
                self._changed(operator)
        if stats.seconds >= self._next_progress:
            self._next_progress = stats.seconds + min(
                _LONGEST_SILENCE, max(_FIRST_PROGRESS, stats.seconds / 4)
            )
            for operator in stats.operators:
                if operator.state == "RUNNING" and operator.wait is None:
                    self._operator("progress", operator, **operator.summary())
            self._dataset("progress", **self._totals())
        if stats.seconds >= self._next_metrics:
            self._next_metrics = stats.seconds + 0.5
            self._measure()
        if self._progress:
            self._progress.update()

    def _changed(self, operator: OperatorStats) -> None:
        (state, wait), now = self._told[operator.id], operator.wait
        self._told[operator.id] = operator.state, now
        if operator.state not in ("PENDING", "RUNNING"):
            self._operator(operator.state.lower(), operator, message=_made(operator), **operator.summary())
            return
        if state == "PENDING" or (wait and not now):
            self._operator("running", operator)
        if now:
            self._operator("waiting", operator, reason=now.reason, message=now.message, waits_for=now.cause)

    def _measure(self) -> None:
        for operator in self._stats.operators:
            labels = {"operator": _operator_label(operator.name)}
            for key, metric in (_COUNTERS | _GAUGES).items():
                value = getattr(operator, key)
                before = self._measured.get((operator.id, key))
                # Several executions may share a series, so gauges move by differences too.
                if value != before and (key in _COUNTERS or value or before):
                    metric.add(
                        max(0, value - (before or 0)) if key in _COUNTERS else value - (before or 0), labels
                    )
                    self._measured[operator.id, key] = value
        if self._stats.iterated:
            _consumer.add(self._stats.consumer_seconds - self._measured.get(("", "consumer"), 0))
            self._measured["", "consumer"] = self._stats.consumer_seconds

    def close(self, state: str, error: BaseException | None) -> None:
        stats = self._stats
        self._tell_incidents()
        details: dict[str, Any] = {"message": f"{_made(stats.operators[-1], stats.seconds)}"}
        if state == "FAILED" and error is not None:
            details = {"reason": _reason(error), "message": error_text(error)}
            for op in (op for op in stats.operators if op.state == "FAILED"):
                event = self._operator("failed", op, task=op.failed_task, **details, **op.summary())
                details = {**details, "caused_by": event, "failed_operator": op.id}
            self._span.set_status(trace.StatusCode.ERROR, details["message"][:500])
        elif state == "STOPPED":
            details = {"reason": "CANCELLED", "message": "Its consumer stopped before the end."}
        for operator in stats.operators:
            if operator.state != "FAILED" and self._told[operator.id][0] != operator.state:
                self._changed(operator)
        self._dataset(state.lower(), **details, **self._totals())
        self._measure()
        for each in ("FINISHED", "FAILED", "STOPPED"):
            _executions.add(int(each == state), {"state": each})
        _duration.observe(stats.seconds)
        self._span.end()
        for operator in stats.operators:
            for name in ("bad_rows", "errored_blocks"):
                if count := getattr(operator, name):
                    noun, fate = SETBACKS[name]
                    _log.warning(
                        "%s", terminal.safe(f"{operator.name}: {formatting.count(count, noun)} {fate}.")
                    )
        if self._progress:
            self._progress.close(state)


def _made(operator: OperatorStats, seconds: float | None = None) -> str:
    took = formatting.seconds(operator.seconds if seconds is None else seconds)
    return f"{formatting.count(operator.rows, 'row')}, {formatting.size(operator.nbytes)} in {took}"

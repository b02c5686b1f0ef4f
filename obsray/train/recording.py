"""The events, metrics and spans of one run."""

import math
import posixpath
import time
from contextlib import AbstractContextManager
from typing import Any

from opentelemetry import trace

import obsray.events
from obsray.train import tuning
from obsray.train.callbacks import TrainRunContext
from obsray.train.failures import Failure, ranks, straggler
from obsray.train.group import WorkerGroup
from obsray.train.messages import Arrival, Step
from obsray.train.storage import Committed, flatten, number
from obsray.train.summaries import bounded, headline, traceback_of
from obsray.util.metrics import flush, instrument
from obsray.util.tracing import get_tracer

_MAX_REPORTED_VALUES = 50
_MAX_STACKS = 8
_MAX_EARLIER_VALUES = 200
_DETAILED_EVENTS = 300
"""After so many events, a run's curves have enough points with one from each."""

_tracer = get_tracer("obsray.train")


def describe(failures: list[Failure]) -> str:
    first, *rest = failures
    if not rest:
        return f"Rank {first.rank} {'died' if first.died else 'failed'}: {headline(first.error)}"
    others = ranks(failure.rank for failure in rest)
    return f"Rank {first.rank} {'died' if first.died else 'failed'} first, then {others}: {headline(first.error)}"


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    flat = flatten(metrics)
    return {name: value for name in flat if (value := number(flat, name)) is not None}


def _spread(reports: list[dict[str, Any]], latest: int) -> list[dict[str, Any]] | None:
    """The numbers in the reports that came just before number `latest`: of all, or of some at even steps."""
    if not reports:
        return None
    width = min(max(len(_numbers(reports[0])), 1), _MAX_REPORTED_VALUES)
    step = math.ceil(len(reports) / (_MAX_EARLIER_VALUES // width))
    numbered = list(enumerate(reports, latest - len(reports)))[::step]
    return [{"reports": count, "metrics": bounded(_numbers(each))} for count, each in numbered]


class Recorder:
    """Writes one run's telemetry as its state changes."""

    def __init__(self, run: TrainRunContext, name: str, path: str) -> None:
        if tuning.trial and name.startswith("."):  # A trial's scratch folder.
            name = tuning.trial.trial_name
        self._run, self._name, self._path = run, name, path
        # The trials of a search share their series, so that a long search adds no more of them.
        self._labels = {"run": tuning.trial.experiment_name if tuning.trial else name}
        self._span = _tracer.start_span(f"train {name}", attributes={"obsray.train_run": run.run_id})
        self._values = instrument("obsray_train_reported_value", buffered=True)
        self._step_seconds = instrument("obsray_train_step_seconds_total", buffered=True)
        self._report_count = instrument("obsray_train_reports_total", buffered=True).labels(self._labels)
        self._saves = instrument("obsray_train_checkpoint_seconds", buffered=True).labels(self._labels)
        self._workers = instrument("obsray_train_workers", buffered=True).labels(self._labels)
        self._restarts = instrument("obsray_train_restarts_total", buffered=True)
        self._version = 0
        self._attempt = -1
        self._reports = 0
        self._actors: list[str] = []
        self._summaries = 0
        self._metrics: list[dict[str, Any]] = []
        self._steps: list[list[Step]] = []
        self._said_late: tuple[str, dict[str, str]] | None = None
        self._noticed = 0
        self._ending: dict[str, Any] | None = None

    def within(self) -> AbstractContextManager[trace.Span]:
        """Calls made inside become children of the run's span."""
        return trace.use_span(self._span, record_exception=False, set_status_on_exception=False)

    def pending(self, group: WorkerGroup, resumed: Committed | None) -> None:
        self._attempt += 1
        self._ending = self._said_late = None
        for cause in ("failure", "drain"):
            self._restarts.add(0, self._labels | {"cause": cause})
        self._event(
            "pending",
            path=self._path,
            workers=group.scaling.num_workers,
            resources=group.scaling.bundle,
            placement_group=group.placement.id.hex(),
            restarts=self._attempt,
            resumed_from=resumed and posixpath.basename(resumed.checkpoint.path),
        )

    def running(self, group: WorkerGroup) -> None:
        self._actors = [group.actor_id(rank) for rank in range(len(group))]
        self._workers.set(len(group))
        self._event("running", actors=self._actors, nodes=[place.node_id for place in group.locations])

    def reported(self, arrivals: list[Arrival]) -> None:
        self._reports += 1
        self._metrics.append(arrivals[0].value)
        self._steps.append([arrival.step for arrival in arrivals])
        if self._said_late is not None:
            self._said_late = None
            self.summarise()

    def summarise(self) -> None:
        """One event for the reports since the last."""
        steps, self._steps = self._steps, []
        if not steps:
            return
        *earlier, latest = self._metrics
        self._metrics, numbers = [], _numbers(latest)
        self._summaries += 1
        for name, value in list(numbers.items())[:_MAX_REPORTED_VALUES]:
            if math.isfinite(value):
                self._values.set(value, self._labels | {"metric": name})
        self._report_count.add(len(steps))
        whole, own = [], []
        for rank, of_rank in enumerate(zip(*steps, strict=True)):
            seconds, waited = sum(step.seconds for step in of_rank), sum(step.waited for step in of_rank)
            for part, amount in (("working", max(seconds - waited, 0)), ("waiting", waited)):
                self._step_seconds.add(amount, self._labels | {"rank": str(rank), "part": part})
            whole.append(round(seconds / len(steps), 6))
            own.append(round((seconds - waited) / len(steps), 6))
        self._event(
            "reported",
            reports=self._reports,
            metrics=bounded(numbers),
            earlier=_spread(earlier, self._reports) if self._summaries <= _DETAILED_EVENTS else None,
            step_seconds=whole,
            own_seconds=own,
            straggler=straggler(own),
        )

    def checkpointed(self, entry: Committed, seconds: float) -> None:
        self._saves.observe(seconds)
        began = time.time_ns() - int(seconds * 1e9)
        _tracer.start_span("checkpoint", start_time=began, attributes={"obsray.index": entry.index}).end()
        self._event("checkpointed", checkpoint=entry.checkpoint.path, index=entry.index, seconds=seconds)

    def late(self, waiting: dict[int, str], missing: dict[int, str], since: int | None) -> None:
        """Said again whenever a late rank has moved on, since where it was first seen may not be where it sticks."""
        where = " and ".join(sorted({"`report`" if call == "report" else call for call in waiting.values()}))
        message = (
            f"{ranks(missing)} never reached report {self._reports + 1}, "
            f"which keeps {ranks(waiting)} waiting in {where}"
        )
        stacks = {str(rank): missing[rank] for rank in sorted(missing)[:_MAX_STACKS]}
        if self._said_late == (message, stacks):
            return
        if self._said_late is None:
            self._noticed = time.time_ns()
        self._said_late = (message, stacks)
        self._event(
            "waiting",
            None,
            message,
            missing=sorted(missing),
            actor=self._actors[min(missing)],
            stacks=stacks,
            since=since,
            noticed=self._noticed,
        )

    def moved(self, nodes: list[str], *, in_time: bool) -> None:
        self._workers.set(0)
        self._restarts.add(1, self._labels | {"cause": "drain"})
        when = "at a checkpoint" if in_time else "before its next checkpoint, as the drain's deadline passed"
        self._event("moved", "DRAINED", f"it left a draining node {when}", drained=nodes)

    def workers_failed(self, group: WorkerGroup, failures: list[Failure], count: int, again: bool) -> None:
        first = failures[0]
        self._workers.set(0)
        self._ending = {
            "reason": "ACTOR_DIED" if first.died else "EXCEPTION",
            "message": describe(failures),
            "rank": first.rank,
            "actor": group.actor_id(first.rank),
            "failures": count,
            "traceback": None if first.died else traceback_of(first.error),
        }
        if again:
            self._restarts.add(1, self._labels | {"cause": "failure"})
            self._event("restarting", **self._ending)

    def failed(self, error: BaseException) -> None:
        from_workers = self._ending if hasattr(error, "worker_failures") else None
        ending = from_workers or {
            "reason": "EXCEPTION",
            "message": f"the process that called `fit` failed: {headline(error)}",
            "rank": None,
            "actor": None,
            "traceback": traceback_of(error),
        }
        self._span.set_status(trace.StatusCode.ERROR, ending["message"])
        self._end("failed", **ending)

    def stopped(self) -> None:
        self._end("stopped", reason="CANCELLED", message="`fit` was interrupted")

    def finished(self) -> None:
        self._end("finished", reports=self._reports)

    def _end(self, name: str, **fields: Any) -> None:
        self._workers.set(0)
        self._event(name, **fields)
        self._span.end()
        flush()

    def _event(
        self, name: str, reason: str | None = None, message: str | None = None, **attributes: Any
    ) -> None:
        self._version += 1
        context = self._span.get_span_context()
        obsray.events.record(
            f"train_run.{name}",
            self._run.run_id,
            label=self._name,
            reason=reason,
            message=message,
            attributes=attributes | {"version": self._version},
            trace_id=f"{context.trace_id:032x}",
            span_id=f"{context.span_id:016x}",
        )

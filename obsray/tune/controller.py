"""The driver's loop: it starts trials while there is room, and acts on each reply of their actors."""

import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import obsray
from obsray.api.cluster_info import beyond_limit
from obsray.api.scheduling_strategies import NodeAffinitySchedulingStrategy
from obsray.base.exceptions import RayActorError, RayError, RayTaskError
from obsray.base.terminal import safe
from obsray.train.storage import RunStorage, flatten
from obsray.tune import artifacts
from obsray.tune.context import TuneContext
from obsray.tune.experiment import Experiment
from obsray.tune.schedulers.base import Decision, TrialScheduler
from obsray.tune.session import Report
from obsray.tune.slots import Slot, Slots
from obsray.tune.trial import Trial
from obsray.tune.updates import Outcome, TrialUpdates
from obsray.tune.wrappers import Workload

_TICK = 0.2
_STEP_GRACE = 3.0
"""How long a trial that is to end may take to finish the step that it is in."""
_RESCUE_SECONDS = 300.0
_QUEUE_AFTER = 1.0
"""How long the cluster must have been full before one more trial asks for resources, for an autoscaler to
see.
"""

CONTINUE, PAUSE, STOP = TrialScheduler.CONTINUE, TrialScheduler.PAUSE, TrialScheduler.STOP


@dataclass(eq=False)
class Attempt:
    """A trial's stay in one actor. It has exactly one call outstanding, except while its reply is handled."""

    trial: Trial
    slot: Slot
    demand: dict[str, float]
    queued: bool
    """It was started although the cluster was full."""
    ref: Any = None
    then: Callable[["Attempt", Any], None] | None = None
    started: bool = False
    unsaved: bool = False
    """It has reported since its last checkpoint."""
    outcome: Outcome | None = None
    deadline: float | None = None
    unstored: tuple[str, str] | None = None
    """The node and the folder that have files which the trial's storage may lack."""


class Controller:
    """Runs the trials of one search, on the thread that called `fit`."""

    def __init__(self, experiment: Experiment, workload: Workload, updates: TrialUpdates) -> None:
        self._experiment, self._workload, self._updates = experiment, workload, updates
        self._code = obsray.put(workload.code)
        self._slots = Slots(workload.name, experiment.runtime_env)
        self._attempts: dict[Trial, Attempt] = {}
        self._declined = False
        self._launched = time.monotonic()
        self._usual_demand: dict[str, float] = {}
        self._warned = False
        self.ending: Outcome | None = None
        """Why the search ends early."""
        self.interrupted = False
        """Set by a signal handler."""

    # What schedulers may ask for.

    @property
    def expects_more_trials(self) -> bool:
        return not self._experiment.exhausted and not (self._declined and not self._attempts)

    @property
    def has_waiting_trials(self) -> bool:
        idle = any(
            t not in self._attempts or not self._attempts[t].started for t in self._updates.live.values()
        )
        return idle or not self._experiment.exhausted

    def get_trials(self) -> list[Trial]:
        return list(self._experiment.trials)

    def get_live_trials(self) -> list[Trial]:
        return list(self._updates.live.values())

    def get_trial(self, trial_id: str) -> Trial:
        return self._updates.by_id[trial_id]

    def can_resume(self, trial: Trial) -> bool:
        return self._workload.saves_on_request or not (
            trial in self._attempts and self._attempts[trial].unsaved
        )

    def stop_trial(self, trial: Trial, decision: Decision | None = None) -> None:
        decision = decision or Decision(STOP, f"{type(self._experiment.scheduler).__name__} stopped it")
        self._close(
            trial,
            Outcome(Trial.TERMINATED, "STOP_CONDITION" if decision.complete else "OUTPERFORMED", decision),
        )

    def pause_trial(self, trial: Trial, decision: Decision | None = None) -> None:
        decision = decision or Decision(PAUSE, f"{type(self._experiment.scheduler).__name__} paused it")
        self._close(trial, Outcome(Trial.PAUSED, "SCHEDULER_PAUSE", decision))

    def clone_trial(self, trial: Trial, donor: Trial, config: dict[str, Any], decision: Decision) -> None:
        if attempt := self._attempts.get(trial):
            attempt.unsaved = False
        self._updates.clone(trial, donor, config, decision)
        self.pause_trial(trial, Decision(PAUSE, f"paused, to resume from the checkpoint of {donor}"))

    def explain(self, trial: Trial, decision: Decision) -> None:
        self._updates.continued(trial, decision)

    # The loop.

    def run(self, each_turn: Callable[[], None]) -> None:
        try:
            while self._turn():
                each_turn()
        finally:
            for attempt in list(self._attempts.values()):
                self._leave(attempt, reusable=False)
                if self._updates.claim.holds():
                    self._updates.settle(self, attempt.trial, attempt.outcome or _INTERRUPTED)
                else:
                    self._updates.give_up(attempt.trial)
            self._slots.release_idle()

    def _turn(self) -> bool:
        self._updates.begin_turn()
        if self.ending is None and (ending := self._reason_to_end()):
            self.ending = ending
            for trial in self.get_live_trials():
                if trial in self._attempts or ending.status == Trial.TERMINATED:
                    self._close(trial, ending)
        if self.ending is None:
            self._fill()
        self._slots.release_idle()
        if self._attempts:
            self._receive()
        elif self.ending or (self._experiment.exhausted and not self._updates.live):
            return False
        else:
            self._stall()
        self._updates.end_turn()
        return True

    def _reason_to_end(self) -> Outcome | None:
        experiment = self._experiment
        if self.interrupted:
            return _INTERRUPTED
        if experiment.failures.fail_fast and (failed := self._updates.first_failure):
            # The other trials are not over: a restore carries on with them.
            text = f"{failed} failed, and fail_fast is set"
            return Outcome(Trial.PENDING, "FAIL_FAST", Decision(PAUSE, text))
        if experiment.budget and experiment.budget.stop_all():
            return Outcome(
                Trial.TERMINATED, "TIME_BUDGET", Decision(STOP, "the search's time budget ran out")
            )
        if experiment.stopper.stop_all():
            text = f"{type(experiment.stopper).__name__} ended the search"
            return Outcome(Trial.TERMINATED, "STOP_CONDITION", Decision(STOP, text))
        return None

    def _stall(self) -> None:
        """Nothing runs.

        A searcher may be waiting on something of its own; a scheduler has nothing to wait for.
        """
        if self._experiment.exhausted:
            raise RuntimeError(
                f"{type(self._experiment.scheduler).__name__} chooses none of "
                f"{self.get_live_trials()[:5]} to run, "
                "and nothing else runs that could change its mind"
            )
        if time.monotonic() - self._launched > 60:
            warnings.warn(
                f"Nothing runs, and {type(self._experiment.searcher).__name__} suggests nothing", stacklevel=1
            )
        time.sleep(_TICK)

    def _fill(self) -> None:
        scheduler, limit = self._experiment.scheduler, self._experiment.max_concurrent
        self._declined = False
        for attempt in self._attempts.values():
            if attempt.queued and not attempt.started and self._slots.has_idle(attempt.slot.request):
                self._slots.release(attempt.slot)
                attempt.slot, attempt.queued = self._slots.acquire(attempt.slot.request), False
                self._begin(attempt)
        while (limit is None or len(self._attempts) < limit) and self._has_room():
            if trial := scheduler.choose_trial_to_run(self):
                self._launch(trial)
            elif self._declined:
                return
            elif self._updates.create(self) is None:
                self._declined = True
            if time.monotonic() - self._updates.turn_began > 1 and self._attempts:
                return  # A slow searcher must not keep running trials waiting.

    def _demands(self) -> list[dict[str, float]]:
        return [attempt.demand for attempt in self._attempts.values()]

    def _has_room(self) -> bool:
        if not self._attempts or self._slots.fit([*self._demands(), self._usual_demand]):
            return True
        all_started = all(attempt.started for attempt in self._attempts.values())
        return (
            all_started
            and time.monotonic() - self._launched > _QUEUE_AFTER
            and self._slots.fit([{}] * len(self._attempts))
        )

    def _launch(self, trial: Trial) -> None:
        request = self._workload.request(trial.config)
        demand = self._usual_demand = self._workload.demand(trial.config)
        if why := beyond_limit(demand):
            raise ValueError(
                f"{safe(str(trial))} could never start: {why}. Ask for less with tune.with_resources"
            )
        if not self._slots.fit([demand]) and not self._warned:
            self._warned = True
            has = {name: self._slots.total.get(name, 0) for name in demand}
            warnings.warn(
                f"{safe(str(trial))} needs {demand}, and the whole cluster has {has}. It waits until a node is added; "
                f"ask for less with tune.with_resources, or see `obsray why {trial.entity_id}`",
                stacklevel=1,
            )
        queued = not self._slots.fit([*self._demands(), demand])
        self._updates.launched(trial)
        with self._updates.recorder.within(trial):
            attempt = self._attempts[trial] = Attempt(trial, self._slots.acquire(request), demand, queued)
        self._launched = time.monotonic()
        self._begin(attempt)

    def _begin(self, attempt: Attempt) -> None:
        trial, storage = attempt.trial, attempt.trial.storage
        self._updates.recorder.event(
            "trial.starting", trial, actor=attempt.slot.actor_id, resources=attempt.demand
        )
        folder = RunStorage(storage.filesystem, storage.path, storage.config)
        context = TuneContext(
            trial.trial_id, trial.name, self._experiment.name, attempt.slot.request, folder, storage.latest
        )
        change_directory = os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0"
        mark = self._updates.claim.mark
        self._call(attempt, "begin", self._began, self._code, trial.config, context, change_directory, mark)

    def _call(self, attempt: Attempt, method: str, then: Callable[[Attempt, Any], None], *args: Any) -> None:
        with self._updates.recorder.within(attempt.trial):
            attempt.ref, attempt.then = getattr(attempt.slot.actor, method).remote(*args), then

    def _receive(self) -> None:
        waiting = {attempt.ref: attempt for attempt in self._attempts.values()}
        if obsray.wait(list(waiting), timeout=_TICK)[0]:
            # All that are ready, so that a quick trial cannot starve the others.
            for ref in obsray.wait(list(waiting), num_returns=len(waiting), timeout=0)[0]:
                attempt = waiting[ref]
                self._updates.claim.require()
                if attempt.ref is not None and attempt.ref == ref and attempt.trial in self._attempts:
                    self._handle(attempt)
        for attempt in list(self._attempts.values()):
            if attempt.outcome and attempt.deadline is not None and time.monotonic() > attempt.deadline:
                self._updates.claim.require()
                self._leave(attempt, reusable=False)
                self._updates.settle(self, attempt.trial, attempt.outcome)

    def _handle(self, attempt: Attempt) -> None:
        ref, then, attempt.ref = attempt.ref, attempt.then, None
        assert then is not None
        try:
            reply = obsray.get(ref)
        except RayError as error:
            self._leave(attempt, reusable=False)
            died = isinstance(error, RayActorError) and not isinstance(error, RayTaskError)
            self._updates.fail(
                self, attempt.trial, error, "ACTOR_DIED" if died else "EXCEPTION", attempt.slot.actor_id
            )
        else:
            then(attempt, reply)

    def _began(self, attempt: Attempt, unstored: tuple[str, str] | None) -> None:
        attempt.started, attempt.unstored = True, unstored
        self._updates.running(attempt.trial)
        self._next(attempt)

    def _next(self, attempt: Attempt) -> None:
        if attempt.outcome is None:
            self._call(attempt, "step", self._stepped)
            return
        paused = attempt.outcome.status != Trial.TERMINATED
        save = attempt.unsaved and (paused or self._experiment.checkpoints.checkpoint_at_end is not False)
        attempt.deadline = None
        self._call(attempt, "end", self._ended, save, self._experiment.tune.reuse_actors)

    def _stepped(self, attempt: Attempt, report: Report) -> None:
        trial, experiment = attempt.trial, self._experiment
        if report.result is None:
            attempt.outcome = Outcome(Trial.TERMINATED, None, Decision(STOP, complete=True))
            return self._next(attempt)
        result = report.result | {"config": trial.config}
        experiment.check_metric(trial, result)
        if result["done"]:
            attempt.outcome = Outcome(Trial.TERMINATED, None, Decision(STOP, complete=True))
        elif experiment.stopper(trial.trial_id, result):
            decision = Decision(STOP, experiment.stopper.explain(trial.trial_id, result), complete=True)
            attempt.outcome, result["done"] = Outcome(Trial.TERMINATED, "STOP_CONDITION", decision), True
        attempt.unsaved = report.staged is None
        self._updates.reported(trial, result, report)
        answer = CONTINUE if attempt.outcome else experiment.scheduler.on_trial_result(self, trial, result)
        experiment.searcher.on_trial_result(trial.trial_id, flatten(result))
        self._obey(attempt, answer)

    def _obey(self, attempt: Attempt, answer: str) -> None:
        decision = answer if isinstance(answer, Decision) else None
        if answer == STOP:
            self.stop_trial(attempt.trial, decision)
        elif answer == PAUSE:
            self.pause_trial(attempt.trial, decision)
        elif answer not in (CONTINUE, TrialScheduler.NOOP):
            raise ValueError(f"A scheduler must answer CONTINUE, PAUSE, STOP or NOOP; got {answer!r}")
        elif decision is not None and decision.message:
            self.explain(attempt.trial, decision)
        if decision is not None and decision.save and attempt.unsaved and self._workload.saves_on_request:
            self._call(attempt, "save", self._saved)
        else:
            self._next(attempt)

    def _saved(self, attempt: Attempt, report: Report) -> None:
        attempt.unsaved = False
        self._updates.commit(attempt.trial, report)
        self._next(attempt)

    def _close(self, trial: Trial, outcome: Outcome) -> None:
        attempt = self._attempts.get(trial)
        if attempt is not None and attempt.started:
            if attempt.outcome is None or (attempt.outcome.status != Trial.TERMINATED == outcome.status):
                attempt.outcome = outcome
            if attempt.ref is not None and attempt.then == self._stepped:
                attempt.deadline = time.monotonic() + _STEP_GRACE
            return
        if attempt is not None:
            self._leave(attempt, reusable=False)
        if not trial.is_finished() and trial.status != outcome.status:
            self._updates.settle(self, trial, outcome)

    def _ended(self, attempt: Attempt, reply: tuple[Report | None, bool]) -> None:
        (saved, clean), attempt.unstored = reply, None
        assert attempt.outcome is not None
        if saved is not None:
            self._updates.commit(attempt.trial, saved)
        self._leave(attempt, reusable=clean and self._experiment.tune.reuse_actors)
        self._updates.settle(self, attempt.trial, attempt.outcome)

    def _leave(self, attempt: Attempt, *, reusable: bool) -> None:
        del self._attempts[attempt.trial]
        (self._slots.keep if reusable else self._slots.release)(attempt.slot)
        if attempt.unstored is not None and self._updates.claim.holds():
            self._rescue(attempt.trial, *attempt.unstored)

    def _rescue(self, trial: Trial, node_id: str, folder: str) -> None:
        """It waits, since the trial's next attempt starts from these files."""
        storage = RunStorage(trial.storage.filesystem, trial.storage.path, trial.storage.config)
        task = obsray.remote(artifacts.rescue).options(
            name="store a trial's files", num_cpus=0, runtime_env=self._experiment.runtime_env or None,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        )  # fmt: skip
        try:
            with self._updates.recorder.within(trial):
                obsray.get(task.remote(folder, storage), timeout=_RESCUE_SECONDS)
        except RayError as error:
            warnings.warn(
                f"The files that {safe(str(trial))} wrote to {folder} since its last checkpoint "
                f"are not stored: {safe(str(error))}",
                stacklevel=1,
            )


_INTERRUPTED = Outcome(Trial.PENDING, "INTERRUPTED", Decision(PAUSE, "the search was interrupted"))

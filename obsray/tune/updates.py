"""Every change of a trial: it is written to the trial's folder, then to the history, then told to the
callbacks.
"""

import posixpath
import time
from typing import Any, NamedTuple

from obsray.train.claims import Claim
from obsray.train.storage import number
from obsray.train.summaries import headline
from obsray.tune.experiment import Experiment
from obsray.tune.logger import default_loggers
from obsray.tune.persistence import Saver
from obsray.tune.progress import Progress
from obsray.tune.recording import Recorder
from obsray.tune.schedulers.base import Controller, Decision, TrialScheduler
from obsray.tune.session import Report, new_token
from obsray.tune.trial import Trial


class Outcome(NamedTuple):
    """How a trial leaves its actor."""

    status: str
    reason: str | None
    decision: Decision


class TrialUpdates:
    """Makes each change to a search's trials, and knows which have not ended."""

    def __init__(self, experiment: Experiment, claim: Claim) -> None:
        self._experiment, self.claim = experiment, claim
        self.saver = Saver(experiment)
        self.recorder = Recorder(experiment)
        self.by_id = {trial.trial_id: trial for trial in experiment.trials}
        self.live = {trial.trial_id: trial for trial in experiment.trials if not trial.is_finished()}
        self.first_failure: Trial | None = None
        self.turn_began = self._counted = 0.0
        self._turn = 0
        self._callbacks = [*default_loggers(experiment.callbacks), *experiment.callbacks]

    def open(self) -> None:
        experiment = self._experiment
        self.saver.experiment(force=True)
        self.recorder.experiment_began()
        for trial in self.live.values():
            self.saver.trial(trial)
            self.recorder.created(trial)
        for callback in self._callbacks:
            callback.setup(
                stop=experiment.stopper,
                num_samples=experiment.tune.num_samples,
                total_num_samples=experiment.total,
            )

    def close(self, ending: Outcome | None, error: BaseException | None) -> None:
        if self.claim.holds():
            self.saver.experiment(force=True)
        self.recorder.experiment_ended(ending and ending.reason, ending and ending.decision.message, error)
        for callback in self._callbacks:
            callback.on_experiment_end(trials=self._experiment.trials)

    def _notify(self, hook: str, **arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(iteration=self._turn, trials=self._experiment.trials, **arguments)

    def begin_turn(self) -> None:
        self.claim.require()
        self._turn += 1
        self.turn_began = time.monotonic()
        self._notify("on_step_begin")

    def end_turn(self) -> None:
        self.claim.require()
        self.saver.experiment()
        if self.turn_began - self._counted > 0.5:
            self._counted = self.turn_began
            self.recorder.count(list(self.live.values()))
        self._notify("on_step_end")

    def create(self, controller: Controller) -> Trial | None:
        if (trial := self._experiment.new_trial()) is not None:
            self.by_id[trial.trial_id] = self.live[trial.trial_id] = trial
            self._experiment.scheduler.on_trial_add(controller, trial)
            self.saver.trial(trial, new_config=True)
            if (first := self._experiment.first_checkpoint) is not None:
                trial.storage.stage(first, token := new_token(0))
                trial.storage.commit(token, {}, state=Progress().state())
            self.recorder.created(trial)
        return trial

    def launched(self, trial: Trial) -> None:
        was, trial.status = trial.status, Trial.RUNNING
        if was == Trial.PAUSED:
            self._experiment.searcher.on_unpause(trial.trial_id)
            self.saver.trial(trial)

    def running(self, trial: Trial) -> None:
        latest, message = trial.storage.latest, None
        if latest:
            message = f"resumed from its checkpoint of iteration {latest.state['training_iteration']}"
        elif trial.num_results:
            message = "started again from the beginning, because it has no checkpoint"
        self.recorder.event(
            "trial.running", trial, message=message, checkpoint=latest and latest.checkpoint.path
        )
        self._notify("on_trial_start", trial=trial)
        if latest:
            self._notify("on_trial_restore", trial=trial)

    def reported(self, trial: Trial, result: dict[str, Any], report: Report) -> None:
        trial.last_result = result
        trial.num_results += 1
        self.recorder.reported(trial, result)
        name = result["checkpoint_dir_name"] = trial.storage.name_of(report.staged) if report.staged else None
        self.saver.result(trial, result)
        if report.staged:
            self.commit(trial, report, name)
        self._notify("on_trial_result", trial=trial, result=result)

    def commit(self, trial: Trial, report: Report, name: str | None = None) -> None:
        """Results are written first: a restore goes on from the checkpoint, and does not make them again."""
        assert report.staged and report.state
        self.saver.flush(trial)
        entry = trial.storage.commit(report.staged, trial.last_result, state=report.state, name=name)
        trial.last_result["checkpoint_dir_name"] = posixpath.basename(entry.checkpoint.path)
        iteration = report.state["training_iteration"]
        self.recorder.event(
            "trial.checkpointed", trial, iteration=iteration, checkpoint=entry.checkpoint.path
        )
        self._notify("on_checkpoint", trial=trial, checkpoint=entry.checkpoint)
        self._notify("on_trial_save", trial=trial)

    def continued(self, trial: Trial, decision: Decision) -> None:
        trial.note = decision.message
        self.recorder.decided("trial.continued", trial, None, decision)

    def clone(self, trial: Trial, donor: Trial, config: dict[str, Any], decision: Decision) -> None:
        """The checkpoint is copied, since the donor may drop it before this trial runs again."""
        source = donor.storage.latest
        assert source is not None
        iteration = int(number(source.state, "training_iteration") or 0)
        trial.storage.stage(source.checkpoint, token := new_token(iteration))
        trial.storage.commit(token, source.metrics, state=source.state)
        if getattr(self._experiment.scheduler, "log_config", False):
            self.saver.policy(trial, donor, iteration, config)
        trial.config, trial.note = config, decision.message
        self.saver.trial(trial, new_config=True)
        self.recorder.decided(
            "trial.exploited", trial, None, decision, donor=donor.entity_id, donor_iteration=iteration
        )

    def give_up(self, trial: Trial) -> None:
        """Another driver has the folder, so nothing is written there."""
        trial.status = Trial.PENDING
        decision = Decision(TrialScheduler.PAUSE, "another driver has taken over the search")
        self.recorder.decided("trial.paused", trial, "INTERRUPTED", decision)

    def settle(self, controller: Controller, trial: Trial, outcome: Outcome) -> None:
        """The trial has left its actor, or had none."""
        was, trial.status = trial.status, outcome.status
        trial.storage.open()
        if outcome.status != Trial.TERMINATED:
            self.saver.trial(trial)
            self.recorder.decided("trial.paused", trial, outcome.reason, outcome.decision)
            self._experiment.searcher.on_pause(trial.trial_id)
            return
        trial.note = outcome.decision.message or trial.note
        if trial.last_result:
            trial.last_result["done"] = True
        del self.live[trial.trial_id]
        self.saver.trial(trial)
        name = "trial.finished" if outcome.decision.complete else "trial.stopped"
        self.recorder.decided(name, trial, outcome.reason, outcome.decision)
        if was == Trial.RUNNING:
            self._experiment.scheduler.on_trial_complete(controller, trial, trial.last_result)
        else:
            self._experiment.scheduler.on_trial_remove(controller, trial)
        self._experiment.conclude(trial)
        self._notify("on_trial_complete", trial=trial)

    def fail(
        self, controller: Controller, trial: Trial, error: BaseException, reason: str, actor: str
    ) -> None:
        failures = self._experiment.failures
        trial.storage.open()
        trial.note = headline(error)
        if getattr(error, "preempted", False) is True and reason == "ACTOR_DIED":
            reason = "PREEMPTED"
        else:
            trial.num_failures += 1
        if reason == "PREEMPTED" or failures.allows_retry(trial.num_failures):
            trial.status = Trial.PENDING
            self.saver.trial(trial)
            self.recorder.failed("trial.restarting", trial, reason, error, actor)
            self._notify("on_trial_recover", trial=trial)
            return
        trial.status, trial.error = Trial.ERROR, error
        del self.live[trial.trial_id]
        self.first_failure = self.first_failure or trial
        trial.storage.set_error(error)
        self.saver.trial(trial)
        self.recorder.failed("trial.failed", trial, reason, error, actor)
        self._experiment.scheduler.on_trial_error(controller, trial)
        self._experiment.conclude(trial)
        self._notify("on_trial_error", trial=trial)
        if str(failures.fail_fast).lower() == "raise":
            raise error

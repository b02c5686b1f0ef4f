"""Runs a scheduler against trials that are formulas, with a seed choosing which reports next."""

import random
from types import SimpleNamespace

from obsray.tune.schedulers import Decision
from obsray.tune.trial import Trial


class Simulation:
    """`step(trial, state)` changes the state, which a checkpoint holds, and returns the score."""

    def __init__(self, scheduler, configs, step, *, slots=3, seed=0, mode="max", length=1000, failing=()):
        scheduler.set_search_properties("score", mode)
        self.scheduler, self._configs, self._step = scheduler, list(configs), step
        self._slots, self._rng, self._length, self._failing = slots, random.Random(seed), length, failing
        self.trials, self.decisions, self.steps = [], [], 0

    @property
    def expects_more_trials(self):
        return len(self.trials) < len(self._configs)

    @property
    def has_waiting_trials(self):
        return self.expects_more_trials or any(t.status != Trial.RUNNING for t in self.get_live_trials())

    def get_live_trials(self):
        return [trial for trial in self.trials if not trial.is_finished()]

    def get_trial(self, trial_id):
        return self.trials[int(trial_id)]

    def can_resume(self, trial):
        return True

    def explain(self, trial, decision):
        if isinstance(decision, Decision) and decision.message:
            self.decisions.append((trial, decision))

    def stop_trial(self, trial, decision=None):
        trial.status = Trial.TERMINATED
        self.explain(trial, decision)

    def pause_trial(self, trial, decision=None):
        trial.status = Trial.PAUSED
        self.explain(trial, decision)

    def clone_trial(self, trial, donor, config, decision):
        trial.state, trial.config = dict(donor.state), config
        self.pause_trial(trial, decision)

    def _running(self):
        return [trial for trial in self.trials if trial.status == Trial.RUNNING]

    def _fill(self):
        while len(self._running()) < self._slots:
            if trial := self.scheduler.choose_trial_to_run(self):
                assert trial.status in (Trial.PENDING, Trial.PAUSED)
                trial.status = Trial.RUNNING
            elif self.expects_more_trials:
                index = len(self.trials)
                trial = Trial(str(index), index, "t", self._configs[index])
                trial.state, trial.storage = {"iteration": 0}, SimpleNamespace(latest=None)
                self.trials.append(trial)
                self.scheduler.on_trial_add(self, trial)
            else:
                return

    def run(self):
        while True:
            self._fill()
            if not self._running():
                assert not self.get_live_trials(), "trials are left that nothing will ever run"
                return self
            self._advance(self._rng.choice(self._running()))

    def _advance(self, trial):
        self.steps += 1
        trial.state["iteration"] += 1
        if (trial.index, trial.state["iteration"]) in self._failing:
            trial.status = Trial.ERROR
            return self.scheduler.on_trial_error(self, trial)
        trial.last_result = {
            "score": self._step(trial, trial.state),
            "training_iteration": trial.state["iteration"],
        }
        trial.storage.latest = SimpleNamespace(checkpoint=object())
        if trial.state["iteration"] >= self._length:
            return self.stop_trial(trial)
        answer = self.scheduler.on_trial_result(self, trial, trial.last_result)
        {"STOP": self.stop_trial, "PAUSE": self.pause_trial}.get(answer, self.explain)(trial, answer)

    def lengths(self):
        return [trial.state["iteration"] for trial in self.trials]

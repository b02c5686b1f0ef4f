"""What `why` and the dashboard make of Tune's and RLlib's events."""

import pytest

from tests.dashboard.rendering import plots, render, rows
from tests.explain.story import Story

EXPERIMENT, GOOD, POOR, ALGORITHM = "e0" * 8, "aa" * 6, "bb" * 6, "cc" * 8


class Search(Story):
    def __init__(self):
        super().__init__()
        self._version = 0
        attributes = {
            "metric": "accuracy",
            "mode": "max",
            "path": "/runs/digits",
            "scheduler": "HyperBandScheduler",
        }
        self.add("experiment.running", EXPERIMENT, label="digits", attributes=attributes)
        for trial, score in ((GOOD, 0.74), (POOR, 0.61)):
            self.trial("pending", trial, config={"<b>lr</b>": score / 10})
            self.trial("running", trial)
            for step in (1, 2):
                self.trial(
                    "reported", trial, iteration=step, score=score, metrics={"accuracy": score, "loss": None}
                )

    def trial(self, name, trial, message=None, reason=None, **attributes):
        self._version += 1
        attributes |= {"version": self._version, "experiment": EXPERIMENT}
        self.add(
            f"trial.{name}",
            trial,
            label=f"fit_{trial[0]}",
            message=message,
            reason=reason,
            attributes=attributes,
        )


@pytest.fixture
def story():
    return Search()


def test_a_paused_trial_says_what_it_waits_for_until_it_runs_again(story):
    story.trial(
        "paused",
        GOOD,
        "paused at rung 2 until the rest of bracket 0 gets there",
        "SCHEDULER_PAUSE",
        iteration=2,
    )
    answer = story.why(GOOD)
    assert (answer.state, answer.reason) == ("PAUSED", "SCHEDULER_PAUSE")
    assert "is paused at rung 2 until the rest of bracket 0 gets there." in answer.summary
    story.trial("running", GOOD)
    story.wait(30)
    assert "is running. It reported iteration 2 30 s ago." in story.why(GOOD).summary


def test_an_experiment_names_its_best_trial_and_leads_to_a_failed_one(story):
    story.trial("failed", POOR, "KeyError: 'lr'", "EXCEPTION", traceback="Traceback...", failures=3)
    answer = story.why("digits")
    assert "The best is fit_a (aaaaaaaa), with accuracy 0.74." in answer.summary
    assert "failed after 2 iterations, 3 times in all: KeyError: 'lr'" in answer.root.summary
    assert [problem.root.entity_id for problem in story.why().problems] == [POOR]


def test_the_page_draws_each_trials_curve_and_keeps_users_text_as_text(story):
    story.trial(
        "stopped", POOR, "stopped at rung 2: 0.61 was under the cut-off 0.74", "OUTPERFORMED", iteration=2
    )
    for url in ("/tune", f"/experiment/{EXPERIMENT}", f"/trial/{POOR}"):
        html = render(story, url)
        assert "accuracy by iteration" in html
        assert "0.61 was under the cut-off 0.74" in html
        assert "&lt;b&gt;lr" in html
        assert "<b>lr" not in html
    compared = render(story, f"/tune?compare={POOR}")
    assert len(plots(compared)["accuracy by iteration"]["lines"]) == 1
    assert [row["Name"] for row in rows(compared, "Trials compared")] == ["<b>lr</b>", "accuracy", "loss"]
    assert "Nothing to draw" in render(story, "/tune?metric=unknown")
    assert "No Tuner has run" in render(Story(), "/tune")


def test_an_algorithm_says_where_its_time_goes_and_which_runner_it_waits_for():
    story = Story()
    story.add("algorithm.pending", ALGORITHM, label="PPO", attributes={"env": "CartPole-v1"})
    story.add("algorithm.running", ALGORITHM, label="PPO")
    for step, mean in ((1, None), (2, 55.5)):
        figures = {
            "iteration": step,
            "env_steps": 4000 * step,
            "return_mean": mean,
            "seconds": {"sampling": 3, "learning": 1},
        }
        story.add("algorithm.iterated", ALGORITHM, label="PPO", attributes=figures)
    answer = story.why("PPO")
    assert (
        "8,000 steps, the mean return is 55.5. The last iteration took 4.0 s: 75% sampling and 25% learning."
        in answer.summary
    )
    assert "num_envs_per_env_runner" in answer.advice
    assert "55.5" in render(story, "/rllib")
    assert "Seconds in each iteration" in render(story, f"/algorithm/{ALGORITHM}")
    runner = story.actor("EnvRunner")
    story.add(
        "algorithm.waiting", ALGORITHM, message="EnvRunner 1 has not answered", attributes={"actor": runner}
    )
    assert [link.entity_id for link in story.why(ALGORITHM).chain] == [ALGORITHM, runner]

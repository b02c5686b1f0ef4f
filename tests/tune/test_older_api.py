"""`tune.run` and its analysis, the loggers that need no other library, and what other libraries' searchers use."""

import csv
import json
import pickle
import tempfile
from pathlib import Path

import pytest

from obsray import tune
from obsray.tune.logger import JsonLoggerCallback, LoggerCallback
from obsray.tune.schedulers import PopulationBasedTraining, PopulationBasedTrainingReplay
from obsray.tune.search import BasicVariantGenerator, Repeater, Searcher, sample
from obsray.tune.search.variant_generator import generate_variants
from obsray.tune.utils import flatten_dict, unflatten_dict, validate_save_restore
from obsray.tune.utils.util import validate_warmstart

QUIET = {"verbose": 0, "reuse_actors": True, "max_concurrent_trials": 1}


class Climber(tune.Trainable):
    def setup(self, config):
        self.height = 0

    def step(self):
        self.height += self.config["stride"]
        return {"height": self.height}

    def save_checkpoint(self, folder):
        return {"height": self.height}

    def load_checkpoint(self, state):
        self.height = state["height"]


def test_run_takes_rays_older_arguments_and_its_analysis_can_be_read_again(runtime, tmp_path):
    def objective(config):
        for loss in (3, config["x"], 5 - config["x"]):
            with tempfile.TemporaryDirectory() as folder:
                tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(folder))

    options = {"name": "old", "local_dir": str(tmp_path), "metric": "loss", "mode": "min", **QUIET}
    space = {"x": tune.grid_search([1, 2])}
    ran = tune.run(
        objective, config=space, keep_checkpoints_num=1, checkpoint_score_attr="min-loss", search_alg="random",
        scheduler="fifo", resume="AUTO", **options,
    )  # fmt: skip
    for found in (
        ran,
        tune.ExperimentAnalysis(tmp_path / "old"),
        tune.run(objective, resume=True, **options),
    ):
        assert [trial.trial_id for trial in found.trials] == list(ran.results)
        assert (found.best_config, found.get_best_config(scope="all")) == ({"x": 2}, {"x": 1})
        assert list(found.best_dataframe["loss"]) == [3, 2, 3] and list(found.results_df["loss"]) == [4, 3]
        assert (
            list(found.dataframe("loss", "min")["loss"]) == [1, 2] and found.get_best_trial("absent") is None
        )
        assert [kept.metrics["loss"] for kept in found.trials[0].storage.checkpoints] == [1, 4]


def test_experiments_start_from_a_checkpoint(runtime, tmp_path):
    options = {"config": {"stride": 2}, "stop": {"height": 4}, "storage_path": tmp_path}
    (first,) = tune.run_experiments({"first": {"run": Climber, **options}}, verbose=0)
    further = tune.Experiment("second", Climber, **options | {"restore": first.checkpoint.path})
    assert tune.run(further, verbose=0).trials[0].last_result["height"] == 6
    assert validate_save_restore(Climber, {"stride": 1})


def test_loggers(runtime, tmp_path):
    class Listener(LoggerCallback):
        heard = ()

        def log_trial_result(self, iteration, trial, result):
            self.heard += (result["training_iteration"],)

        def log_trial_end(self, trial, failed=False):
            self.heard += (failed,)

    def objective(config):
        tune.report({"loss": -1.5, "note": "=SUM(A1)"})
        tune.report({"loss": 0.5, "late": {"accuracy": 0.9}, "huge": 10**400})
        raise ValueError("at the end")

    callbacks = [listener := Listener(), JsonLoggerCallback()]
    options = {"callbacks": callbacks, "raise_on_failed_trial": False, "verbose": 0}
    (trial,) = tune.run(objective, config={"shape": {1, 2}}, storage_path=tmp_path, **options).trials
    rows = csv.DictReader(Path(trial.path, "progress.csv").read_text().splitlines())
    assert [(row["loss"], row["note"], row["late/accuracy"]) for row in rows] == [
        ("-1.5", "'=SUM(A1)", ""),
        ("0.5", "", "0.9"),
    ]
    assert pickle.loads(Path(trial.path, "params.pkl").read_bytes()) == {"shape": {1, 2}}
    assert listener.heard == (1, 2, True)


def test_a_replay_reaches_what_the_population_did(runtime, tmp_path):
    options = {
        "stop": {"training_iteration": 5},
        "storage_path": tmp_path,
        "verbose": 0,
        "reuse_actors": True,
    }
    pbt = PopulationBasedTraining(
        "training_iteration", "height", "max", 2, quantile_fraction=0.5, synch=True,
        custom_explore_fn=lambda config: {"stride": config["stride"] + 1},
    )  # fmt: skip
    found = tune.run(Climber, config={"stride": tune.grid_search([1, 10])}, scheduler=pbt, **options)
    best = found.get_best_trial("height", "max")
    policy = Path(found.experiment_path, f"pbt_policy_{best.trial_id}.txt")
    assert [json.loads(line)[5] for line in policy.read_text().splitlines()] == [
        {"stride": 11},
        {"stride": 12},
    ]
    policy.write_text(policy.read_text() + " \n\n", "utf-8-sig", newline="\r\n")  # As an editor may save it.
    (again,) = tune.run(Climber, scheduler=PopulationBasedTrainingReplay(policy), **options).trials
    assert again.last_result["height"] == best.last_result["height"] == 54


def test_a_repeater_tells_its_searcher_the_mean():
    class Told(Searcher):
        told = ()

        def suggest(self, trial_id):
            return {"x": trial_id}

        def on_trial_complete(self, trial_id, result=None, error=False):
            self.told += ((trial_id, result),)

    repeater = Repeater(inner := Told("loss", "min"), repeat=3)
    assert [tuple(repeater.suggest(name).values()) for name in "abcd"] == [
        ("a", 0),
        ("a", 1),
        ("a", 2),
        ("d", 0),
    ]
    for name, loss in zip("cab", (1, 99, 2), strict=True):
        repeater.on_trial_complete(name, {"loss": loss}, error=loss == 99)
    assert inner.told == (("a", {"loss": 1.5}),)


def test_a_saved_searcher_goes_on_where_it_was(tmp_path):
    first, second = BasicVariantGenerator(), BasicVariantGenerator()
    first.set_search_properties(None, None, {"x": tune.uniform(0, 1)})
    first.suggest("a")
    first.save(tmp_path / "searcher")
    second.restore(tmp_path / "searcher")
    assert second.suggest("b") == first.suggest("b")


def test_domains_describe_themselves_as_rays_do():
    plain, stepped = tune.lograndint(1, 10), tune.qrandint(0, 10, 5)
    assert isinstance(plain, sample.Integer) and (plain.upper, str(plain.get_sampler())) == (10, "LogUniform")
    assert [plain.is_valid(9), plain.is_valid(10), stepped.is_valid(10)] == [True, False, True]
    assert (stepped.sampler.q, str(stepped.sampler.get_sampler())) == (5, "Uniform")
    assert (str(normal := tune.randn(1, 2).get_sampler()), normal.sd) == ("Normal", 2)
    assert set(sample.Float(0, 1).uniform().quantized(0.5).sample(size=100, random_state=0)) == {0, 0.5, 1}
    variants = generate_variants({"a": {"b": tune.grid_search([1, 2])}, "c": tune.choice([3]), "d": 4})
    assert list(variants)[1] == ({("a", "b"): 2, ("c",): 3}, {"a": {"b": 2}, "c": 3, "d": 4})


def test_flat_configurations_and_warm_starts():
    nested = {"a": {"b": [1], "c": {"d": 2}}, "e": 3}
    assert flatten_dict(nested, flatten_list=True) == {"e": 3, "a/b/0": 1, "a/c/d": 2}
    assert unflatten_dict(flatten_dict(nested)) == nested
    validate_warmstart(["a"], [{"a": 1}], [0.5])
    with pytest.raises(ValueError, match="one value for each of `points_to_evaluate`"):
        validate_warmstart(["a"], [{"a": 1}], [0.5, 0.6])


def test_the_reporters_options(runtime, tmp_path, capsys):
    reporter = tune.CLIReporter(metric="score", mode="max", sort_by_metric=True, total_samples=9)
    space = {"x": tune.grid_search([1, 3, 2])}
    tune.run(
        lambda config: {"score": config["x"]},
        config=space,
        storage_path=tmp_path,
        progress_reporter=reporter,
        reuse_actors=True,
    )
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[2] for line in lines if "TERMINATED" in line][-3:] == ["3", "2", "1"]
    assert any("3 of 9 trials" in line for line in lines) and any(
        "score 3, with x=3" in line for line in lines
    )

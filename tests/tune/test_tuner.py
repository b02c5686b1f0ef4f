"""Searches on a real cluster."""

import itertools
import os
import signal
import threading
from pathlib import Path

import pytest
from pyarrow import fs

import obsray
from obsray import tune
from obsray.tune.schedulers import (
    ASHAScheduler,
    HyperBandForBOHB,
    HyperBandScheduler,
    PopulationBasedTraining,
)
from obsray.tune.search import ConcurrencyLimiter
from obsray.tune.stopper import TrialPlateauStopper
from tests.support.programs import require_module, run_cli
from tests.support.waiting import wait_until
from tests.tune.trainables import Adder, adder, lines, note, read, report_with_checkpoint

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def search(tmp_path):
    def run(trainable, space=None, run_config=None, **options):
        settings = tune.RunConfig(**{"storage_path": tmp_path, "verbose": 0, **(run_config or {})})
        return tune.Tuner(
            trainable, param_space=space, tune_config=tune.TuneConfig(**options), run_config=settings
        ).fit()

    return run


def rates(*values, **more):
    return {"rate": tune.grid_search(values), **more}


def column(grid, name):
    return [result.metrics.get(name) for result in grid]


def events(result, name):
    return [
        e for e in obsray.events.query(entity="trial", name=name) if e.entity_id == result.metrics["trial_id"]
    ]


def test_a_grid_gives_results_a_table_and_a_history(search, capsys):
    def objective(config):
        for step in range(3):
            tune.report(
                {"val": {"loss": abs(config["net"]["x"] - 2) + (step == 2 and config["net"]["x"] == 2) * 1.5}}
            )

    space = {"net": {"x": tune.grid_search([1, 2, 5])}, "text": "same"}
    names = {"trial_name_creator": lambda trial: f"[red]x{trial.config['net']['x']}\x1b[2J"}
    grid = search(objective, space, {"verbose": 1}, metric="val/loss", mode="min", **names)
    assert (len(grid), grid.num_terminated, grid.errors) == (3, 3, [])
    best = grid.get_best_result()
    assert (best.config, best.metrics["done"], best.metrics["training_iteration"]) == (
        {"net": {"x": 1}, "text": "same"},
        True,
        3,
    )
    assert [grid.get_best_result(scope=scope).config["net"]["x"] for scope in ("all", "avg")] == [2, 2]
    assert grid.get_best_result(mode="max").config["net"]["x"] == 5
    assert list(grid.get_dataframe()["config/net/x"]) == [1, 2, 5]
    assert list(grid.get_dataframe("val/loss", "min")["val/loss"]) == [1, 0, 3]
    assert list(grid[1].metrics_dataframe["val/loss"]) == [0, 0, 1.5]
    with pytest.raises(RuntimeError, match=r"They reported \['val/loss'\]"):
        grid.get_best_result("accuracy")
    printed = capsys.readouterr().out
    assert r"Best: [red]x1\x1b[2J, val/loss 1, with net/x=1" in printed
    assert "3 of 3 trials" in printed
    assert [event.name.removeprefix("trial.") for event in events(best, "trial.*")] == [
        "pending", "starting", "running", "reported", "reported", "reported", "finished",
    ]  # fmt: skip


def test_failing_trials_do_not_end_the_search_and_each_says_why(search):
    def fragile(config):
        tune.report({"score": config["rate"]})
        if config["rate"] == 2:
            raise KeyError("no such layer")
        if config["rate"] == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if config["rate"] == 4:
            tune.report({"score": threading.Lock()})

    grid = search(fragile, rates(1, 2, 3, 4, 5), metric="score", mode="max", max_concurrent_trials=2)
    assert [result.error is not None for result in grid] == [False, True, True, True, False]
    assert isinstance(grid[1].error, KeyError)
    assert isinstance(tune.Result.from_path(grid[1].path).error, KeyError)
    raised, killed = (obsray.why(result.metrics["trial_id"]) for result in grid[1:3])
    assert "failed after 1 iteration: KeyError: 'no such layer'" in raised.summary
    assert 'raise KeyError("no such layer")' in str(raised)
    assert "SIGKILL" in str(killed)


def test_a_failed_trial_resumes_from_its_checkpoint_and_the_best_are_kept(search):
    def flaky(config):
        first = int(read(tune.get_checkpoint(), -1)) + 1
        for step in range(first, 5):
            report_with_checkpoint({"loss": abs(step - 1), "first": first}, step)
            if step == 2:
                os._exit(1)

    keep = tune.CheckpointConfig(
        num_to_keep=1, checkpoint_score_attribute="loss", checkpoint_score_order="min"
    )
    [result] = search(
        flaky, run_config={"failure_config": tune.FailureConfig(max_failures=1), "checkpoint_config": keep}
    )
    assert (result.error, result.metrics["first"], result.metrics["training_iteration"]) == (None, 3, 5)
    assert [read(checkpoint) for checkpoint, _ in result.best_checkpoints] == ["1", "4"]
    assert len(events(result, "trial.restarting")) == 1


@pytest.mark.parametrize(
    ("stop", "iterations"),
    [
        ({"score": 6, "training_iteration": 4}, [4, 2]),
        (lambda trial_id, result: result["score"] >= 3, [3, 1]),
        (TrialPlateauStopper("score", std=1, num_results=2, grace_period=3), [3, 9]),
    ],
)
def test_stop_conditions_end_a_function_and_let_it_clean_up(search, tmp_path, stop, iterations):
    def counting(config):
        try:
            for step in range(1, 10):
                tune.report({"score": step * config["rate"]})
        finally:
            note(tmp_path / "cleaned", config["rate"])

    grid = search(counting, rates(1, 3), {"stop": stop}, reuse_actors=True)
    assert column(grid, "training_iteration") == iterations
    assert sorted(lines(tmp_path / "cleaned")) == ["1", "3"]


def test_a_function_may_return_or_yield_its_results(search):
    def yielding(config):
        yield from (config["rate"], {"_metric": -config["rate"]})

    assert (
        search(lambda config: config["rate"] * 2, rates(1, 2), mode="max")
        .get_best_result()
        .metrics["_metric"]
        == 4
    )
    assert column(search(yielding, rates(1)), "_metric") == [-1]


def test_a_class_is_checkpointed_on_schedule_and_at_its_end_on_any_file_system(search, tmp_path):
    settings = {
        "stop": {"training_iteration": 5},
        "checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=2),
        "storage_filesystem": fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()),
        "storage_path": "bucket",
    }
    grid = search(Adder, rates(10), settings)
    assert [metrics["score"] for _, metrics in grid[0].best_checkpoints] == [20, 40, 50]
    assert list(grid[0].metrics_dataframe["score"]) == [10, 20, 30, 40, 50]
    again = Adder({"rate": 1})
    again.restore(grid[0].checkpoint)
    assert (again.train()["score"], again.iteration) == (51, 6)
    restored = tune.Tuner.restore(grid.experiment_path, Adder, storage_filesystem=grid.filesystem)
    assert restored.get_results()[0].metrics["score"] == 50


def test_a_trials_own_files_reach_another_file_system_however_its_attempts_end(search, tmp_path):
    def diarist(config, stored):
        Path("notes").mkdir(exist_ok=True)
        os.symlink(stored.parent, "everything")
        with open("notes/diary", "a") as file:
            print(os.getcwd(), file=file)
        attempt = len(Path("notes/diary").read_text().splitlines())
        if attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        assert attempt > 2
        tune.report({"score": 1}, checkpoint=tune.Checkpoint.from_directory("notes"))
        Path("last").write_text(next(stored.glob("**/artifacts/notes/diary")).read_text())

    settings = {
        "storage_filesystem": fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()),
        "storage_path": "bucket",
        "failure_config": tune.FailureConfig(max_failures=2),
    }
    (result,) = search(tune.with_parameters(diarist, stored=tmp_path / "bucket"), rates(1), settings)
    kept = tmp_path / result.path / "artifacts"
    assert result.error is None and sorted(os.listdir(kept)) == ["last", "notes"]
    folders = (kept / "last").read_text().splitlines()
    assert len(folders) == 3 and not any(map(os.path.exists, folders))


@pytest.mark.parametrize(("resources", "limit", "most"), [({"cpu": 2}, None, 2), ({"cpu": 0.5}, 3, 3)])
def test_resources_and_the_limit_bound_how_many_run_at_once(search, tmp_path, resources, limit, most):
    def overlapping(config, log):
        note(log, 1)
        wait_until(lambda: lines(log).count("1") >= most)
        note(log, -1)

    trainable = tune.with_resources(tune.with_parameters(overlapping, log=tmp_path / "log"), resources)
    assert not search(trainable, num_samples=5, max_concurrent_trials=limit).errors
    assert max(itertools.accumulate(map(int, lines(tmp_path / "log")))) == most
    wait_until(lambda: obsray.available_resources().get("CPU") == 4)


def test_a_trial_runs_its_own_tasks_in_its_placement_group(search):
    @obsray.remote
    def group():
        return obsray.util.get_current_placement_group().id.hex()

    def parent(config):
        return {"group": obsray.get(group.remote())}

    grid = search(
        tune.with_resources(parent, tune.PlacementGroupFactory([{"CPU": 1}, {"CPU": 2}])), num_samples=2
    )
    assert len(set(column(grid, "group")) - {None}) == 2
    wait_until(lambda: obsray.available_resources().get("CPU") == 4)


@pytest.mark.parametrize(("reuse", "processes"), [(False, 3), (True, 1)])
def test_each_trial_has_its_own_folder_and_unless_reused_its_own_process(search, reuse, processes):
    def writing(config):
        Path("mine.txt").write_text(tune.get_context().get_trial_id())
        return {"ok": 1}

    grid = search(writing, num_samples=3, reuse_actors=reuse, max_concurrent_trials=1)
    assert len(set(column(grid, "pid"))) == processes
    assert [Path(result.path, "artifacts", "mine.txt").read_text() for result in grid] == column(
        grid, "trial_id"
    )


def test_the_time_budget_ends_a_search_that_has_no_other_end(search):
    def endless(config):
        tune.report({"score": 1})
        threading.Event().wait()

    grid = search(endless, num_samples=-1, max_concurrent_trials=1, time_budget_s=1)
    assert (len(grid), grid.num_terminated) == (1, 1)
    assert obsray.why(grid[0].metrics["trial_id"]).reason == "TIME_BUDGET"


def test_a_trial_that_can_never_fit_warns_and_why_names_the_resource(search):
    class Asking(tune.Callback, tune.Stopper):
        answer = None

        def on_step_end(self, iteration, trials, **info):
            self.answer = obsray.why(trials[0].trial_id)

        def stop_all(self):
            return self.answer is not None and self.answer.reason == "INFEASIBLE"

    asking = Asking()
    with pytest.warns(UserWarning, match=r"needs \{'GPU': 1.0\}"):
        search(tune.with_resources(adder, {"gpu": 1}), run_config={"callbacks": [asking], "stop": asking})
    assert [link.entity for link in asking.answer.chain[:2]] == ["trial", "actor"]


def test_fail_fast_and_a_misspelt_metric_end_the_search(search):
    def failing(config):
        raise ZeroDivisionError

    options = {"num_samples": 9, "max_concurrent_trials": 1}
    assert (
        len(search(failing, run_config={"failure_config": tune.FailureConfig(fail_fast=True)}, **options))
        == 1
    )
    with pytest.raises(ZeroDivisionError):
        search(failing, run_config={"failure_config": tune.FailureConfig(fail_fast="raise")}, **options)
    with pytest.raises(ValueError, match=r"metric is 'scoer', but adder_00000 reported only.*'score'"):
        search(adder, {"rate": 1}, metric="scoer", mode="max", **options)
    wait_until(lambda: obsray.available_resources().get("CPU") == 4)


def test_why_gives_the_rung_and_the_cut_off_that_stopped_a_trial(search):
    def constant(config):
        while True:
            tune.report({"accuracy": config["rate"]})

    scheduler = ASHAScheduler(max_t=8, grace_period=4)
    grid = search(
        constant,
        rates(0.74, 0.61),
        metric="accuracy",
        mode="max",
        scheduler=scheduler,
        max_concurrent_trials=1,
    )
    assert column(grid, "training_iteration") == [8, 4]
    assert (
        "stopped at rung 4: 0.61 was under the cut-off 0.74"
        in run_cli("why", grid[1].metrics["trial_id"]).stdout
    )
    assert events(grid[1], "trial.stopped")[0].attributes["figures"]["cutoff"] == 0.74


@pytest.mark.parametrize("trainable", [Adder, adder])
def test_hyperband_pauses_and_resumes_without_repeating_a_step(search, tmp_path, trainable):
    scheduler = HyperBandScheduler(max_t=4, reduction_factor=2)
    space = rates(3, 1, 4, 2, log=str(tmp_path / "log"))
    grid = search(
        trainable,
        space,
        metric="score",
        mode="max",
        scheduler=scheduler,
        max_concurrent_trials=2,
        reuse_actors=True,
    )
    assert column(grid, "training_iteration") == [2, 1, 4, 1]
    assert column(grid, "score") == [6, 1, 16, 2]
    assert len(lines(tmp_path / "log")) == 8
    assert len(events(grid[2], "trial.paused")) == 2


def test_bohb_fills_its_brackets_through_a_limiter(search):
    require_module("optuna")
    from obsray.tune.search.bohb import TuneBOHB

    searcher = TuneBOHB(seed=0)
    grid = search(
        Adder, {"rate": tune.uniform(0, 1)}, metric="score", mode="max", num_samples=10, reuse_actors=True,
        search_alg=ConcurrencyLimiter(searcher, 2), scheduler=HyperBandForBOHB(max_t=4, reduction_factor=2),
    )  # fmt: skip
    assert sorted(column(grid, "training_iteration")) == [1, 1, 2, 2, 2, 4, 4, 4, 4, 4]
    assert searcher.model_budget == 4


@pytest.mark.parametrize(("trainable", "synch"), [(Adder, False), (adder, True)])
def test_pbt_copies_the_better_trial_and_why_says_whose(search, trainable, synch):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        synch=synch,
        custom_explore_fn=lambda c: {"rate": c["rate"] + 1},
    )
    options = {"metric": "score", "mode": "max", "scheduler": scheduler, "max_concurrent_trials": 1}
    grid = search(trainable, rates(100, 1), {"stop": {"training_iteration": 4}}, reuse_actors=True, **options)
    assert (column(grid, "score"), grid[1].config) == ([400, 200 + 2 * 101], {"rate": 101})
    assert events(grid[1], "trial.exploited")[0].attributes["donor"] == grid[0].metrics["trial_id"]
    summary = obsray.why(grid[1].metrics["trial_id"]).summary
    assert (
        f"copied the checkpoint of {trainable.__name__}_00000: its own score 2 was under that trial's 200"
        in summary
    )


def test_a_trials_calls_are_spans_under_its_own(search):
    [result] = search(adder, {"rate": 1}, {"stop": {"training_iteration": 2}})
    [finished] = events(result, "trial.finished")
    steps = [
        e
        for e in obsray.events.query(name="task.finished")
        if e.trace_id == finished.trace_id and e.label == "adder.step"
    ]
    assert [step.attributes["parent_span"] for step in steps] == [finished.span_id] * 2


def test_the_older_entry_point_runs_the_same_search(tmp_path):
    analysis = tune.run(
        Adder,
        config=rates(1, 2),
        metric="score",
        mode="max",
        stop={"score": 2},
        storage_path=tmp_path,
        verbose=0,
    )
    assert (analysis.best_result["score"], len(analysis.results_df)) == (2, 2)
    assert analysis.best_checkpoint == analysis.best_trial.checkpoint is not None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tune.Tuner(lambda config, data: 1), "with_parameters"),
        (lambda: tune.Tuner(dict), "subclass of tune.Trainable"),
        (lambda: tune.Tuner("A3C"), "no trainable named 'A3C'"),
        (lambda: tune.TuneConfig(mode="maximize"), "'min' or 'max'"),
        (lambda: tune.TuneConfig(scheduler=ASHAScheduler), "instance of TrialScheduler"),
        (lambda: tune.with_resources(adder, {"cpu": -1}), "at least 0"),
        (
            lambda: tune.Tuner(
                adder, tune_config=tune.TuneConfig("max", scheduler=ASHAScheduler(mode="min"))
            ),
            "has 'min'",
        ),
        (
            lambda: tune.Tuner(
                adder,
                run_config=tune.RunConfig(checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1)),
            ),
            r"pass a checkpoint to `tune\.report`",
        ),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_trial_on_local_storage_loads_no_large_library(search):
    def light(config):
        import sys

        report_with_checkpoint({}, "text")
        return {"loaded": sorted({"numpy", "pyarrow", "rich", "grpc"} & set(sys.modules))}

    assert column(search(light), "loaded") == [[]]

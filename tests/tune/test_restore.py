"""`Tuner.restore`, after the driver was killed or interrupted."""

import collections
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
from pyarrow import fs

import obsray
from obsray import tune
from obsray.train import claims
from obsray.train.storage import StorageError
from obsray.tune.schedulers import HyperBandScheduler
from obsray.tune.search import BasicVariantGenerator
from tests.support.programs import require_module, start_script
from tests.support.waiting import wait_until
from tests.tune.trainables import Adder, lines, note, read, report_with_checkpoint

FIXTURE = Path(__file__).parent / "fixtures" / "experiment-format-1"

pytestmark = pytest.mark.usefixtures("runtime")

SCRIPT = """
    import sys, threading
    from pathlib import Path
    import obsray
    from obsray import tune
    from tests.tune.trainables import note, read, report_with_checkpoint

    folder = Path(sys.argv[1])

    def objective(config):
        for step in range(int(read(tune.get_checkpoint(), 0)), 3):
            if config["n"] in (2, 3) and step == 2 and not (folder / "go").exists():
                note(folder / "stuck", config["n"])
                threading.Event().wait()
            note(folder / "steps", f"{config['n']} {step}")
            report_with_checkpoint({"score": config["n"] + step}, step + 1)

    obsray.init(address="auto")
    if tune.Tuner.can_restore(folder / "search"):
        tuner = tune.Tuner.restore(folder / "search", objective)
    else:
        tuner = tune.Tuner(
            objective,
            param_space={"n": tune.grid_search(range(6))},
            tune_config=tune.TuneConfig(max_concurrent_trials=2),
            run_config=tune.RunConfig("search", folder, verbose=0),
        )
    grid = tuner.fit()
    print(grid.num_terminated, [result.metrics.get("score") for result in grid])
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_search_carries_on_without_repeating_a_trial_or_a_saved_step(tmp_path, ending):
    def objective(config):
        """Only its name is compared."""

    with start_script(SCRIPT, tmp_path, tmp_path) as driver:
        wait_until(lambda: len(lines(tmp_path / "stuck")) == 2, 120)
        with pytest.raises(StorageError, match="Another `fit` is running"):
            tune.Tuner.restore(tmp_path / "search", objective).fit()
        driver.send_signal(ending)
        assert driver.communicate()[0].strip() == ("2 [2, 3, 3, 4]" if ending == signal.SIGINT else "")
    stuck = tune.Tuner.restore(tmp_path / "search", objective).get_results()[2].metrics["trial_id"]
    wait_until(lambda: "Tuner.restore" in obsray.why(stuck).advice)
    (tmp_path / "go").touch()
    with start_script(SCRIPT, tmp_path, tmp_path) as driver:
        assert driver.communicate()[0].strip() == "6 [2, 3, 4, 5, 6, 7]"
    assert sorted(lines(tmp_path / "steps")) == [f"{n} {step}" for n in range(6) for step in range(3)]
    assert obsray.why(stuck).state == "FINISHED"


class Crash(tune.Callback):
    """Keeps a copy of the folder as a kill at the nth result would leave it, with the first saved state."""

    def __init__(self, folder, nth):
        self.folder, self.left = folder, nth

    def setup(self, **info):
        self.state = (self.folder / "search" / "experiment.state").read_bytes() if self.left > 0 else None

    def on_trial_result(self, **info):
        self.left -= 1
        if self.left == 0 and not (self.folder / "copy").exists():
            shutil.copytree(self.folder / "search", self.folder / "copy")
            (self.folder / "copy" / "experiment.state").write_bytes(self.state)


def outcome(grid):
    return [
        (result.config["rate"], result.metrics["training_iteration"], result.metrics["score"])
        for result in grid
    ]


@pytest.mark.parametrize(("searcher", "nth"), [("random", 3), ("random", 7), ("random", 13), ("optuna", 10)])
def test_searcher_and_scheduler_catch_up_with_what_happened_after_they_were_saved(tmp_path, searcher, nth):
    search_alg = BasicVariantGenerator()
    if searcher == "optuna":
        require_module("optuna")
        from obsray.tune.search.optuna import OptunaSearch

        search_alg = OptunaSearch(seed=0)
    scheduler = HyperBandScheduler(max_t=4, reduction_factor=2)
    whole = tune.Tuner(
        Adder,
        param_space={"rate": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig("max", "score", search_alg, scheduler, 7, 1, reuse_actors=True),
        run_config=tune.RunConfig("search", tmp_path, callbacks=[Crash(tmp_path, nth)], verbose=0),
    ).fit()
    assert outcome(tune.Tuner.restore(tmp_path / "copy", Adder).fit()) == outcome(whole)


@pytest.mark.parametrize(("option", "steps"), [(None, 2), ("resume_errored", 3), ("restart_errored", 5)])
def test_a_failed_trial_runs_again_only_if_asked(tmp_path, option, steps):
    class Fragile(Adder):
        def step(self):
            if self.iteration == 2 and obsray.get(self.config["broken"]):
                raise OSError("the disk is full")
            note(tmp_path / "steps", "step")
            return super().step()

    every_step = tune.CheckpointConfig(checkpoint_frequency=1)
    settings = tune.RunConfig("search", tmp_path, stop={"score": 3}, checkpoint_config=every_step, verbose=0)
    assert (
        tune.Tuner(Fragile, param_space={"rate": 1, "broken": obsray.put(True)}, run_config=settings)
        .fit()
        .errors
    )
    options = {option: True} if option else {}
    space = {"rate": 1, "broken": obsray.put(False)}
    [result] = tune.Tuner.restore(tmp_path / "search", Fragile, param_space=space, **options).fit()
    assert (result.error is None, len(lines(tmp_path / "steps"))) == (option is not None, steps)


def test_a_new_search_under_an_old_name_neither_takes_nor_removes_the_old_trials(tmp_path):
    for rate in (1, 2):
        settings = tune.RunConfig("search", tmp_path, stop={"training_iteration": 1}, verbose=0)
        tune.Tuner(Adder, param_space={"rate": rate}, run_config=settings).fit()
    assert outcome(tune.Tuner.restore(tmp_path / "search", Adder).get_results()) == [(2, 1, 2)]
    assert len(list(tmp_path.glob("search/*/result.json"))) == 2


def test_the_first_format_is_restored_and_what_does_not_fit_is_refused(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "search")
    with pytest.raises(ValueError, match="is a search of Adder"):
        tune.Tuner.restore(folder, lambda config: 1)
    with pytest.raises(ValueError, match="same keys"):
        tune.Tuner.restore(folder, Adder, param_space={"other": 1})
    with pytest.raises(RuntimeError, match="no experiment to restore"):
        tune.Tuner.restore(tmp_path, Adder)
    assert len(tune.Tuner.restore(folder, Adder).get_results()) == 1
    assert collections.Counter(outcome(tune.Tuner.restore(folder, Adder).fit())) == {
        (2, 2, 4): 1,
        (1, 1, 1): 1,
    }
    (folder / "experiment.state").write_bytes(b'{"format": 2}\n')
    with pytest.raises(StorageError, match="format 2"):
        tune.Tuner.restore(folder, Adder)


@pytest.mark.parametrize("restart_errored", [False, True])
def test_trials_that_fail_fast_interrupted_are_finished_by_a_restore(tmp_path, restart_errored):
    def objective(config):
        if config["faulty"] and not (tmp_path / "fixed").exists():
            wait_until(lambda: lines(tmp_path / "steps"))
            raise ZeroDivisionError
        step = int(read(tune.get_checkpoint(), 0))
        while not (tmp_path / "fixed").exists():
            report_with_checkpoint({"last": False}, step := step + 1)
            note(tmp_path / "steps", step)
        tune.report({"last": True, "resumed": step > 0})

    run = tune.RunConfig("search", tmp_path, failure_config=tune.FailureConfig(fail_fast=True), verbose=0)
    first = tune.Tuner(objective, param_space={"faulty": tune.grid_search([0, 1])}, run_config=run).fit()
    assert (first.num_errors, first.num_terminated, first[0].metrics["done"]) == (1, 0, False)
    (tmp_path / "fixed").touch()
    grid = tune.Tuner.restore(tmp_path / "search", objective, restart_errored=restart_errored).fit()
    assert (grid[0].metrics["last"], grid[0].metrics["resumed"]) == (True, True)
    assert grid.num_terminated == 1 + restart_errored


def test_a_restore_refuses_values_that_it_would_ignore(tmp_path):
    space = {"rate": tune.grid_search([1]), "noise": tune.uniform(0, 1), "size": 2}
    run = tune.RunConfig("search", tmp_path, stop={"training_iteration": 1}, verbose=0)
    tune.Tuner(Adder, param_space=space, run_config=run).fit()
    assert len(tune.Tuner.restore(tmp_path / "search", Adder, param_space=space).fit()) == 1
    for name, value in (("rate", tune.grid_search([1, 2])), ("noise", tune.uniform(0, 2)), ("size", 3)):
        with pytest.raises(ValueError, match=rf"other values for \['{name}"):
            tune.Tuner.restore(tmp_path / "search", Adder, param_space=space | {name: value})


def test_one_driver_at_a_time_has_a_folder_that_cannot_be_locked(tmp_path, monkeypatch):
    def objective(config):
        note(tmp_path / "began", 1)
        wait_until((tmp_path / "go").exists)
        tune.report({"score": 1})

    def restored():
        return tune.Tuner.restore("bucket/search", objective, storage_filesystem=bucket)

    monkeypatch.setattr(claims, "RENEW_SECONDS", 1.0)
    bucket, claim = (
        fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()),
        tmp_path / "bucket/search/.driver",
    )
    config = tune.RunConfig("search", "bucket", storage_filesystem=bucket, verbose=0)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(tune.Tuner(objective, run_config=config).fit)
        wait_until(lambda: lines(tmp_path / "began"))
        with pytest.raises(StorageError, match="Another `fit` is running"):
            restored().fit()

        def is_ousted():
            claim.write_text("a driver that took this one for dead, and then died")
            return wait([first], 1).done

        wait_until(is_ousted)
    with pytest.raises(StorageError, match="Another `fit` has taken over"):
        first.result()
    (tmp_path / "go").touch()
    assert [result.metrics["score"] for result in restored().fit()] == [1]
    assert not claim.exists()


PAUSED = """
    import sys, tempfile
    from pathlib import Path

    from pyarrow import fs

    import obsray
    from obsray import tune
    from obsray.train import claims
    from tests.support.waiting import wait_until

    folder, name = Path(sys.argv[1]), sys.argv[2]
    claims.RENEW_SECONDS, bucket = 1.0, fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem())

    def objective(config):
        (folder / f"{name} began").touch()
        wait_until(lambda: name == "second" or (folder / "go").exists(), 120)
        Path("model").write_text(name)
        tune.report({"by": name}, checkpoint=tune.Checkpoint.from_directory("."))

    obsray.init(address="auto")
    if name == "first":
        tune.Tuner(objective, run_config=tune.RunConfig("search", "b", storage_filesystem=bucket, verbose=0)).fit()
    else:
        tune.Tuner.restore("b/search", objective, storage_filesystem=bucket).fit()
"""


def test_a_driver_that_wakes_after_another_took_over_changes_nothing(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "b").rglob("*") if path.is_file()}

    with start_script(PAUSED, tmp_path, tmp_path, "first", stderr=subprocess.PIPE) as first:
        wait_until((tmp_path / "first began").exists, 120)
        mark = (tmp_path / "b/search/.driver").read_text
        last = mark()
        wait_until(lambda: mark() != last)  # So that it is paused between two renewals.
        first.send_signal(signal.SIGSTOP)
        try:
            with start_script(PAUSED, tmp_path, tmp_path, "second") as second:
                assert second.wait(120) == 0
            left = contents()
            trial = next((tmp_path / "b").rglob("checkpoints.json")).parent
            changed = trial.stat().st_mtime_ns
            (tmp_path / "go").touch()
            wait_until(lambda: trial.stat().st_mtime_ns != changed and not list(trial.glob(".staging-*")))
        finally:
            first.send_signal(signal.SIGCONT)
        assert "Another `fit` has taken over" in first.communicate(timeout=120)[1]
    assert contents() == left and b"second" in left.values()

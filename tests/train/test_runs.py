"""Runs with no framework: ranks, reports, checkpoints, failures and their explanations."""

import functools
import json
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.fs
import pytest

import obsray
import obsray.data
from obsray import train, tune
from obsray.explain.evidence import Evidence
from obsray.train import Checkpoint, DataParallelTrainer, FailureConfig, RunConfig, ScalingConfig, digests
from tests.dashboard.rendering import plots, render
from tests.support.metrics import Scrape
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


@pytest.fixture
def trainer(tmp_path):
    def make(loop, workers=2, options=None, **run):
        run = RunConfig(**{"name": tmp_path.name, "storage_path": tmp_path} | run)
        return DataParallelTrainer(
            loop, scaling_config=ScalingConfig(workers), run_config=run, **options or {}
        )

    yield make
    wait_until(lambda: obsray.available_resources().get("CPU") == 4, what="the workers' CPUs to be free")


def rank():
    return train.get_context().get_world_rank()


def save(step, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"rank{rank()}").write_text(str(step))
        train.report({"step": step, "score": -abs(step - 1)}, Checkpoint.from_directory(folder), **options)


def next_step():
    checkpoint = train.get_checkpoint()
    if checkpoint is None:
        return 0
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "rank0").read_text()) + 1


def run_events(tmp_path, name="*"):
    return [event for event in events(f"train_run.{name}") if event.label == tmp_path.name]


def test_ranks_reports_and_merged_checkpoints(trainer, tmp_path):
    seen = []

    class Watch(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            seen.append((metrics, checkpoint))

    def loop(config):
        context = train.get_context()
        train.report({"rank": rank(), "of": context.get_world_size(), "local": context.get_local_rank()})
        for step in range(config["steps"]):
            save(step)
        word = train.collective.broadcast_from_rank_zero(f"from {rank()}")
        train.collective.barrier()
        assert word == "from 0"
        return [each.metrics["step"] for each in train.get_all_reported_checkpoints()]

    keep = train.CheckpointConfig(num_to_keep=1, checkpoint_score_attribute="score")
    options = {"train_loop_config": {"steps": 4}}
    result = trainer(loop, options=options, callbacks=[Watch()], checkpoint_config=keep).fit()

    assert seen[0] == ([{"rank": r, "of": 2, "local": r} for r in (0, 1)], None)
    assert result.return_value == [1, 3] == [metrics["step"] for _, metrics in result.best_checkpoints]
    assert sorted(os.listdir(result.checkpoint.path)) == ["rank0", "rank1"]
    assert len(result.metrics_dataframe) == 5
    assert train.Result.from_path(result.path).checkpoint == result.checkpoint
    assert [e.state for e in run_events(tmp_path) if e.state] == ["PENDING", "RUNNING", "FINISHED"]
    assert [e.attributes["index"] for e in run_events(tmp_path, "checkpointed")] == [0, 1, 2, 3]
    scrape = Scrape()
    assert scrape.total("obsray_train_reported_value", run=tmp_path.name, metric="step") == 3
    assert scrape.total("obsray_train_reports_total", run=tmp_path.name) == 5
    assert scrape.total("obsray_train_step_seconds_total", run=tmp_path.name, rank="1") > 0


def test_uploads_in_the_background_keep_their_order_on_any_file_system(trainer, tmp_path):
    def loop():
        for step in range(3):
            folder = tempfile.mkdtemp(dir=tmp_path / "local")
            Path(folder, f"rank{rank()}").write_text(str(step))
            mode = train.CheckpointUploadMode.ASYNC
            train.report({"step": step}, Checkpoint.from_directory(folder), f"step-{step}", mode)
            train.report({"step": step + 0.5})

    (tmp_path / "local").mkdir()
    filesystem = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    result = trainer(loop, storage_path="bucket", storage_filesystem=filesystem).fit()

    assert list(result.metrics_dataframe["step"]) == [0, 0.5, 1, 1.5, 2, 2.5]
    assert Path(result.checkpoint.to_directory(tmp_path / "copy"), "rank1").read_text() == "2"
    assert result.checkpoint.path.endswith("step-2")
    assert os.listdir(tmp_path / "local") == []


def test_an_exception_names_its_rank_and_running_again_resumes(trainer, tmp_path):
    def loop(config):
        for step in range(next_step(), 4):
            if step == 2 and rank() == 1 and config:
                raise ZeroDivisionError("bad batch")
            save(step)

    with pytest.raises(
        train.TrainingFailedError, match="Rank 1 failed: ZeroDivisionError: bad batch"
    ) as caught:
        trainer(loop, options={"train_loop_config": {"fail": True}}).fit()
    assert isinstance(caught.value.worker_failures[1], ZeroDivisionError)
    assert isinstance(train.Result.from_path(tmp_path / tmp_path.name).error, train.WorkerGroupError)
    answer = str(obsray.why(run_events(tmp_path)[0].entity_id))
    assert "Rank 1 failed" in answer
    assert 'raise ZeroDivisionError("bad batch")' in answer

    with pytest.warns(UserWarning, match="train_loop_config/fail was True"):
        result = trainer(loop).fit()
    assert list(result.metrics_dataframe["step"]) == [0, 1, 2, 3]
    assert train.Result.from_path(result.path).error is None
    assert not [name for name in os.listdir(result.path) if name.startswith(".")]


def test_deaths_are_retried_up_to_the_limit_and_traced_to_their_signal(trainer, tmp_path):
    def loop():
        save(next_step())
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        save(99)

    with pytest.raises(train.WorkerGroupError, match="Rank 1 died"):
        trainer(loop, failure_config=FailureConfig(max_failures=1)).fit()
    starts = run_events(tmp_path, "pending")
    assert [e.attributes.get("resumed_from") for e in starts] == [None, "checkpoint_000000"]
    assert train.Result.from_path(tmp_path / tmp_path.name).metrics["step"] == 1
    wait_until(lambda: "SIGKILL" in str(obsray.why(starts[0].entity_id)))


def test_why_names_the_rank_that_has_not_reported_and_follows_it(trainer, tmp_path):
    loading, evaluating = Gate(tmp_path, "loading"), Gate(tmp_path, "evaluating")

    def load():
        if rank() == 2:
            loading.wait()

    class SlowImport:
        def __reduce__(self):
            return load, ()

    def stuck_in_evaluation():
        evaluating.wait()

    def loop(config):
        if rank() == 2:
            stuck_in_evaluation()
        train.report({})

    def once_it_is(where):
        answer = obsray.why(pending.entity_id)
        who = "rank 2 never reached report 1, which keeps ranks 0, 1 waiting"
        return who in answer.summary and where in str(answer)

    with ThreadPoolExecutor() as pool:
        fitted = pool.submit(trainer(loop, 3, {"train_loop_config": {"needs": SlowImport()}}).fit)
        try:
            (pending,) = wait_until(lambda: run_events(tmp_path, "pending"))
            wait_until(lambda: once_it_is("still loading the training function"))
            loading.open()
            wait_until(lambda: once_it_is("stuck_in_evaluation"))
            overall = obsray.why()
        finally:
            loading.open()
            evaluating.open()
        fitted.result()
    assert len({each.attributes["noticed"] for each in run_events(tmp_path, "waiting")}) == 1
    assert pending.entity_id in [problem.root.entity_id for problem in overall.problems]
    assert "has finished" in obsray.why(pending.entity_id).summary


def test_a_run_that_cannot_be_placed_says_so(tmp_path):
    @obsray.remote(num_cpus=0)
    def fit():
        run = RunConfig(tmp_path.name, tmp_path)
        DataParallelTrainer(lambda: None, scaling_config=ScalingConfig(use_gpu=True), run_config=run).fit()

    ref = fit.remote()
    (pending,) = wait_until(lambda: run_events(tmp_path, "pending"))
    wait_until(lambda: obsray.why(pending.entity_id).root.reason == "INFEASIBLE")
    assert "waits for room for 1 worker (GPU: 1 each)" in obsray.why(pending.entity_id).summary
    obsray.cancel(ref)
    wait_until(lambda: run_events(tmp_path, "stopped"))


@pytest.mark.parametrize(
    ("loop", "text"),
    [
        (lambda: rank() or train.report({}), "Rank 1 returned while rank 0 waited for it in `report`"),
        (lambda: train.collective.barrier() if rank() else train.report({}), "called `barrier` where rank 0"),
        (lambda: train.report(0.5), "`metrics` must be a dict"),
        (lambda: train.report({}, Checkpoint("/no/such/folder")), "/no/such/folder"),
        (lambda: train.report({}, checkpoint_dir_name="../up"), "cannot name a checkpoint"),
        (lambda: train.get_dataset_shard("train"), "no dataset 'train'"),
    ],
)
def test_misuse_fails_the_run_and_says_what_it_was(trainer, loop, text):
    with pytest.raises(train.WorkerGroupError, match=text):
        trainer(loop).fit()


def test_bad_arguments_are_refused_before_anything_starts():
    with pytest.raises(ValueError, match="no argument, or one"):
        DataParallelTrainer(lambda a, b: None)
    with pytest.raises(TypeError, match="must be a Dataset"):
        DataParallelTrainer(lambda: None, datasets={"train": [1]})
    with pytest.raises(RuntimeError, match="only inside"):
        train.report({})


def test_a_callback_that_raises_ends_the_run(trainer, tmp_path):
    class Broken(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            raise KeyError("oops")

    with pytest.raises(train.ControllerError, match="oops"):
        trainer(lambda: train.report({}), callbacks=[Broken()]).fit()
    assert "called `fit` failed: KeyError" in run_events(tmp_path, "failed")[0].message


def test_datasets_are_split_or_shared_in_every_epoch(trainer, tmp_path):
    def loop():
        for epoch in range(2):
            rows = {
                n: [row["id"] for row in train.get_dataset_shard(n).iter_rows()] for n in ("train", "test")
            }
            (tmp_path / f"{epoch}-{rank()}").write_text(json.dumps(rows))

    datasets = {"train": obsray.data.range(100), "test": lambda: obsray.data.range(7)}
    limits = obsray.data.ExecutionOptions(preserve_order=True)
    trainer(loop, options={"datasets": datasets, "dataset_config": train.DataConfig(["train"], limits)}).fit()
    for epoch in range(2):
        first, second = (json.loads((tmp_path / f"{epoch}-{r}").read_text()) for r in range(2))
        assert len(first["train"]) == 50
        assert sorted(first["train"] + second["train"]) == list(range(100))
        assert first["test"] == second["test"] == list(range(7))


def test_a_trainer_can_be_tuned_and_stopped(trainer, tmp_path):
    def loop(config):
        for step in range(100):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                train.report({"value": config["x"] * config["base"]}, Checkpoint.from_directory(folder))

    grid = tune.Tuner(
        trainer(loop, options={"train_loop_config": {"base": 10}}),
        param_space={"train_loop_config": {"x": tune.grid_search([1, 2, 3])}},
        run_config=RunConfig("search", tmp_path, stop={"training_iteration": 2}, verbose=0),
    ).fit()
    best = grid.get_best_result("value", "max")
    assert (grid.num_errors, best.metrics["value"]) == (0, 30)
    assert Path(best.checkpoint.path, "step").read_text() == "1"


def test_why_names_the_straggler(trainer, tmp_path):
    def loop():
        for _ in range(3):
            time.sleep(0.5 * rank())
            train.report({})

    trainer(loop).fit()
    assert "Rank 1 is the straggler" in obsray.why(run_events(tmp_path)[0].entity_id).summary


def by_epochs(config):
    for step in range(next_step(), config["epochs"]):
        save(step)


def test_a_finished_run_is_not_passed_off_as_one_with_other_settings(trainer, tmp_path):
    def fit(loop=by_epochs, **changes):
        config = {"epochs": 2, "optimizer": {"lr": 0.1}, "key": "a secret"} | changes
        return trainer(loop, 1, {"train_loop_config": config}).fit()

    first = fit()
    assert "a secret" not in Path(first.path, "settings.json").read_text()
    with pytest.raises(ValueError, match=r"optimizer/lr was 0.1, and is now 0.5.*another `name`"):
        fit(optimizer={"lr": 0.5}, epochs=3)
    with pytest.raises(ValueError, match="key differs"):
        fit(key="another")
    with pytest.raises(ValueError, match="epochs was 2, and is now 1"):
        fit(epochs=1)
    with (
        pytest.warns(UserWarning, match="Resuming"),
        pytest.raises(train.TrainingFailedError, match=r"function differs.*reported nothing new"),
    ):
        fit(lambda config: by_epochs(config))
    assert train.Result.from_path(first.path).error is None
    assert fit().checkpoint == first.checkpoint
    with pytest.warns(UserWarning, match="epochs was 2, and is now 3"):
        assert list(fit(epochs=3).metrics_dataframe["step"]) == [0, 1, 2]


class Optimizer:
    def __init__(self, lr):
        self.lr = lr


def using(value):
    def helper():
        return value

    return lambda: helper()


@pytest.mark.parametrize(
    "make",
    [
        Optimizer,
        lambda n: functools.partial(by_epochs, lr=n),
        lambda n: using(f"model-{n}"),
        lambda n: using(Optimizer(n)),
        lambda n: [lambda x: x + 1, lambda x: x * 2][n],
        lambda n: using(np.arange(5000) == 2500 + n),
        lambda n: using(obsray.put(n)),
        lambda n: pd.DataFrame({"a": ["x"], "b": [n]}),
        lambda n: obsray.data.range(3 + n),
        lambda n: obsray.data.from_items([n]),
        lambda n: obsray.data.range(3).filter(lambda row: row["id"] > n),
        lambda n: Checkpoint(f"/runs/{n}"),
    ],
)
def test_settings_count_by_their_content(make):
    assert digests.of(make(0)) == digests.of(make(0)) != digests.of(make(1))


def test_many_rows_in_memory_count_by_their_content_and_their_steps(monkeypatch):
    def make(last, limit=9):
        return obsray.data.from_numpy([np.arange(100_000), np.array([last])]).limit(limit)

    monkeypatch.setattr(digests, "_MOST_BYTES_READ", 0)
    assert digests.of(make(0)) == digests.of(make(0))
    assert len({digests.of(each) for each in (make(0), make(1), make(0, limit=8))}) == 3


def test_a_setting_that_cannot_be_read_counts_as_changed():
    failed = obsray.remote(lambda: 1 / 0).remote()
    obsray.wait([failed])
    assert digests.of(failed) != digests.of(failed)


def test_a_finished_run_is_not_passed_off_as_one_on_other_data(trainer, tmp_path):
    def fit(optimizer=0.1):
        config = {"epochs": 1, "optimizer": Optimizer(optimizer)}
        datasets = {"train": obsray.data.read_csv(table)}
        return trainer(by_epochs, 1, {"train_loop_config": config, "datasets": datasets}).fit()

    (table := tmp_path / "rows.csv").write_text("x\n1\n")
    assert fit().checkpoint == fit().checkpoint
    with pytest.raises(ValueError, match="optimizer differs"):
        fit(0.2)
    table.write_text("x\n1\n2\n")
    with (
        pytest.warns(UserWarning, match="Resuming"),
        pytest.raises(train.TrainingFailedError, match=r"dataset train differs.*nothing new"),
    ):
        fit()


def test_a_run_that_starts_from_the_beginning_has_only_its_own_results(trainer):
    for lr in (1, 2):
        result = trainer(lambda config: train.report(config), 1, {"train_loop_config": {"lr": lr}}).fit()
    assert list(result.metrics_dataframe["lr"]) == [2]
    assert [path.read_text() for path in Path(result.path).glob("result.json.before-*")] == ['{"lr": 1}\n']


def test_the_curve_of_a_quick_loop_has_every_report(trainer, tmp_path):
    def loop():
        for step in range(1, 7):
            train.report({"loss": 1 / step})

    trainer(loop, workers=1).fit()
    (ending,) = wait_until(lambda: run_events(tmp_path, "finished"))
    live = SimpleNamespace(evidence=lambda: Evidence(obsray.events.open_history()))
    (line,) = plots(render(live, f"/train_run/{ending.entity_id}"))["loss by report"]["lines"]
    assert (line["x"], line["y"]) == ([1, 2, 3, 4, 5, 6], [1 / step for step in range(1, 7)])

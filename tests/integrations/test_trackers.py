"""TensorBoard, MLflow and Weights & Biases, each writing to local files."""

import json
import tempfile
from pathlib import Path

import pytest

from obsray import train, tune

pytestmark = pytest.mark.usefixtures("runtime")


def objective(config):
    for step in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "weights").write_text(str(step))
            metrics = {"loss (test)": config["rate"] / step, "spread": [1, 2, step], "secret": 1}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
    if config["rate"] == 4:
        raise ValueError("diverged")


def search(folder, *callbacks, function=objective):
    settings = tune.RunConfig("search", folder, callbacks=list(callbacks), verbose=0)
    return tune.Tuner(function, param_space={"rate": tune.grid_search([2, 4])}, run_config=settings).fit()


def test_every_search_writes_for_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for result in search(tmp_path):
        read, rate = EventAccumulator(result.path).Reload(), result.config["rate"]
        (name,) = (tag for tag in read.Tags()["scalars"] if tag.startswith("ray/tune/loss"))
        assert [(each.step, each.value) for each in read.Scalars(name)] == [(1, rate), (2, rate / 2)]
        assert read.Tags()["histograms"] == ["ray/tune/spread"]
        assert b"rate" in read.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_values_that_tensorboard_cannot_hold_do_not_end_a_search(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    space = {"file": "\udc80.csv", "modulus": 10**400}
    found = tune.run(
        lambda _: {"loss": 1, "counts": [10**400]}, config=space, storage_path=tmp_path, verbose=0
    )
    read = EventAccumulator(found.trials[0].path).Reload()
    assert rb"\udc80.csv" in read.PluginTagToContent("hparams")["_hparams_/session_start_info"]


@pytest.fixture
def tracking_uri(tmp_path):
    return f"sqlite:///{tmp_path}/mlflow.db"


def test_mlflow(tmp_path, tracking_uri, monkeypatch):
    import mlflow

    from obsray.air.integrations.mlflow import MLflowLoggerCallback, setup_mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "")
    callback = MLflowLoggerCallback(
        tracking_uri,
        experiment_name="rates",
        tags={"team": "maps"},
        tracking_token="hush-hush",
        save_artifact=True,
    )
    search(tmp_path, callback)
    client = mlflow.MlflowClient(tracking_uri)

    def runs(name):
        return client.search_runs(
            [client.get_experiment_by_name(name).experiment_id], order_by=["params.rate"]
        )

    good, bad = runs("rates")
    assert (good.info.status, bad.info.status, bad.data.params) == ("FINISHED", "FAILED", {"rate": "4"})
    assert [each.value for each in client.get_metric_history(good.info.run_id, "loss _test_")] == [2, 1]
    assert good.data.tags["team"] == "maps"
    assert "result.json" in [each.path for each in client.list_artifacts(good.info.run_id)]
    assert b"hush-hush" not in (tmp_path / "search/experiment.state").read_bytes()

    def function():
        tracker = setup_mlflow(
            {"rate": 1}, tracking_uri, experiment_name="ranks", create_experiment_if_not_exists=True
        )
        tracker.log_metric("rank", train.get_context().get_world_rank())

    settings = train.RunConfig(storage_path=tmp_path)
    train.DataParallelTrainer(function, scaling_config=train.ScalingConfig(2), run_config=settings).fit()
    assert [(run.data.params, run.data.metrics) for run in runs("ranks")] == [({"rate": "1"}, {"rank": 0})]


def records_of(folder):
    """What an offline run would upload."""
    (file,) = Path(folder).rglob("*.wandb")
    return file.read_bytes()


def test_wandb(tmp_path):
    import wandb

    from obsray.air.integrations.wandb import WandbLoggerCallback, setup_wandb

    summaries = {}

    class Watched(WandbLoggerCallback):
        def log_trial_end(self, trial, failed=False):
            if run := self._runs.get(trial.trial_id):
                summaries[run.config["rate"]] = (dict(run.summary), failed)
            super().log_trial_end(trial, failed)

    def function(config):
        run = setup_wandb(config, project="own", dir=tmp_path / "own" / str(config["rate"]))
        run.log({"logged_in_the_trial": 1})
        run.finish()
        objective(config)

    try:
        results = search(
            tmp_path, Watched("rates", excludes=["secret"], upload_checkpoints=True), function=function
        )
    finally:
        wandb.teardown()
    assert [(summaries[rate][0]["loss (test)"], summaries[rate][1]) for rate in (2, 4)] == [
        (1, False),
        (2, True),
    ]
    for result in results:
        written = records_of(result.path)
        assert b"loss (test)" in written and b"checkpoint_" + result.metrics["trial_id"].encode() in written
        assert b"secret" not in written
        assert b"logged_in_the_trial" in records_of(tmp_path / "own" / json.dumps(result.config["rate"]))

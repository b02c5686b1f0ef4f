"""Each framework trains on two workers, loses one midway, and goes on from its checkpoint."""

import os
import socket

import numpy as np
import pytest

import obsray
from obsray import train, tune
from obsray.train import collective
from tests.support.programs import require_module

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.timeout(400)]


def fit(kind, function, folder, **options):
    settings = train.RunConfig(name="run", storage_path=folder, failure_config=train.FailureConfig(1))
    return kind(function, scaling_config=train.ScalingConfig(2), run_config=settings, **options).fit()


def die_once():
    if train.get_checkpoint() is not None and not RESUMED and train.get_context().get_world_rank() == 1:
        os._exit(1)


RESUMED = []


def resumed_from():
    RESUMED.extend(filter(None, [train.get_checkpoint()]))
    return train.get_checkpoint()


def own_rows():
    """Only rank 1 sees the rows where the answer is high, so a model that gets them right has learnt from both."""
    x = np.linspace(0, 1, 200)[:, None] + train.get_context().get_world_rank() * 2
    return x, 10.0 * (x[:, 0] > 1.5)


def test_xgboost(tmp_path):
    import xgboost

    from obsray.train.xgboost import RayTrainReportCallback, XGBoostTrainer

    def function():
        class Fault(xgboost.callback.TrainingCallback):
            def before_iteration(self, model, epoch, evals_log):
                die_once()

        model = (checkpoint := resumed_from()) and RayTrainReportCallback.get_model(checkpoint)
        rows = xgboost.DMatrix(*own_rows())
        done = model.num_boosted_rounds() if model else 0
        callbacks = [Fault(), RayTrainReportCallback(frequency=4)]
        xgboost.train(
            {"eta": 0.5},
            rows,
            10 - done,
            evals=[(rows, "train")],
            xgb_model=model,
            callbacks=callbacks,
            verbose_eval=False,
        )
        return done

    result = fit(XGBoostTrainer, function, tmp_path)
    model = RayTrainReportCallback.get_model(result.checkpoint)
    assert (result.return_value, model.num_boosted_rounds()) == (4, 10) and result.metrics["train-rmse"] < 0.1
    assert model.inplace_predict(np.array([[0.5], [2.5]])) == pytest.approx([0, 10], abs=0.1)


def test_lightgbm(tmp_path):
    import lightgbm

    from obsray.train.lightgbm import LightGBMTrainer, RayTrainReportCallback, get_network_params

    def function():
        model = (checkpoint := resumed_from()) and RayTrainReportCallback.get_model(checkpoint)
        # LightGBM takes each feature's bins from one worker, so both need rows from the whole range.
        x = np.linspace(0, 1, 200)[:, None]
        rows = lightgbm.Dataset(x, 10 * (x[:, 0] > 0.5) + 4.0 * train.get_context().get_world_rank())
        options = {
            "tree_learner": "data_parallel",
            "learning_rate": 0.5,
            "verbose": -1,
            **get_network_params(),
        }
        done = model.current_iteration() if model else 0
        callbacks = [RayTrainReportCallback({"error": "train-l2"}, frequency=4), lambda _: die_once()]
        lightgbm.train(options, rows, 10 - done, [rows], ["train"], init_model=model, callbacks=callbacks)
        return done

    result = fit(LightGBMTrainer, function, tmp_path)
    model = RayTrainReportCallback.get_model(result.checkpoint)
    assert (result.return_value, model.current_iteration(), list(result.metrics)) == (4, 10, ["error"])
    assert model.predict([[0.1], [0.9]]) == pytest.approx([2, 12], abs=0.1)


def test_a_lightgbm_worker_that_is_not_ready_refuses_connections(tmp_path):
    from obsray.train.lightgbm import LightGBMTrainer, get_network_params

    def function():
        if train.get_context().get_world_rank() == 0:
            host, port = get_network_params()["machines"].split(",")[1].split(":")
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((host, int(port)))
        train.report({"checked": True})

    assert fit(LightGBMTrainer, function, tmp_path).metrics == {"checked": True}


@pytest.mark.parametrize("forgotten", ["tree_learner", "network"])
def test_lightgbm_workers_may_not_train_alone(tmp_path, forgotten):
    import lightgbm

    from obsray.train.lightgbm import LightGBMTrainer, RayTrainReportCallback, get_network_params

    def function():
        options = {"tree_learner": "data"} if forgotten == "network" else get_network_params()
        rows = lightgbm.Dataset(*own_rows())
        lightgbm.train({**options, "verbose": -1}, rows, 2, callbacks=[RayTrainReportCallback()])

    run = train.RunConfig(storage_path=tmp_path)
    with pytest.raises(train.TrainingFailedError, match="trains alone"):
        LightGBMTrainer(function, scaling_config=train.ScalingConfig(2), run_config=run).fit()


def test_boosting_in_tune(tmp_path):
    def function(config):
        import lightgbm
        import xgboost

        from obsray.tune.integration import lightgbm as for_lightgbm, xgboost as for_xgboost

        x = np.linspace(0, 1, 100)[:, None]
        rows, callback = xgboost.DMatrix(x, x[:, 0]), for_xgboost.TuneReportCheckpointCallback(frequency=1)
        xgboost.train({}, rows, 2, evals=[(rows, "own")], callbacks=[callback], verbose_eval=False)
        rows, callback = lightgbm.Dataset(x, x[:, 0]), for_lightgbm.TuneReportCheckpointCallback()
        lightgbm.train({"verbose": -1}, rows, 2, [rows], ["own"], callbacks=[callback])

    (result,) = tune.Tuner(function, run_config=tune.RunConfig(storage_path=tmp_path, verbose=0)).fit()
    assert [os.listdir(each.path) for each, _ in result.best_checkpoints] == [["model.ubj"]] * 2 + [
        ["model.txt"]
    ]
    assert list(result.metrics_dataframe[["own-rmse", "own-l2"]].count()) == [2, 2]


def same_on_every_rank(model):
    weights = [each.detach().flatten().tolist() for each in model.parameters()]
    assert collective.broadcast_from_rank_zero(weights) == weights


def lightning_line():
    import lightning
    import torch

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, x):
            self.log("loss", loss := ((self.layer(x) - 3 * x) ** 2).mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3)

    rows = torch.utils.data.DataLoader(torch.linspace(-1, 1, 32)[:, None], batch_size=4)
    return Line(), rows, {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def test_lightning(tmp_path):
    require_module("torch")
    from obsray.train.torch import TorchTrainer

    def function():
        import lightning

        from obsray.train import lightning as ours

        (model, rows, quiet), checkpoint = lightning_line(), resumed_from()
        fault = lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: die_once())
        trainer = lightning.Trainer(
            max_epochs=5, devices="auto", strategy=ours.RayDDPStrategy(), plugins=[ours.RayLightningEnvironment()],
            callbacks=[fault, ours.RayTrainReportCallback(checkpoint_frequency=2)], **quiet,
        )  # fmt: skip
        ours.prepare_trainer(trainer).fit(
            model, rows, ckpt_path=checkpoint and f"{checkpoint.path}/checkpoint.ckpt"
        )
        same_on_every_rank(model)
        return model.layer.weight.item(), checkpoint is not None

    result = fit(TorchTrainer, function, tmp_path)
    assert result.return_value == (pytest.approx(3, abs=0.2), True)
    assert list(result.metrics_dataframe["step"]) == [4, 8, 12, 16, 20]
    assert [metrics["epoch"] for _, metrics in result.best_checkpoints] == [1, 3]


def test_lightning_in_tune(tmp_path):
    require_module("torch")

    def function(config):
        import lightning

        from obsray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

        model, rows, quiet = lightning_line()
        callback = TuneReportCheckpointCallback({"error": "loss"}, on="train_epoch_end")
        lightning.Trainer(max_epochs=2, callbacks=[callback], **quiet).fit(model, rows)

    (result,) = tune.Tuner(function, run_config=tune.RunConfig(storage_path=tmp_path, verbose=0)).fit()
    assert result.metrics["training_iteration"] == 2 and result.metrics["error"] < 1
    assert os.listdir(result.checkpoint.path) == ["checkpoint"]


def test_transformers(tmp_path):
    require_module("torch")
    from obsray.train.torch import TorchTrainer

    def function():
        import transformers

        from obsray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer

        class Fault(transformers.TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                die_once()

        shape = transformers.BertConfig(
            vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
        )
        settings = transformers.TrainingArguments(
            tmp_path / "output", max_steps=6, save_steps=2, logging_steps=1, eval_strategy="steps", eval_steps=2,
            use_cpu=True, report_to="none", disable_tqdm=True,
        )  # fmt: skip
        batches, checkpoint = (
            train.get_dataset_shard("train").iter_torch_batches(batch_size=4),
            resumed_from(),
        )
        model = transformers.BertForSequenceClassification(shape)
        trainer = transformers.Trainer(
            model,
            settings,
            train_dataset=batches,
            eval_dataset=batches,
            callbacks=[Fault(), RayTrainReportCallback()],
        )
        prepare_trainer(trainer).train(resume_from_checkpoint=checkpoint and f"{checkpoint.path}/checkpoint")
        same_on_every_rank(model)
        return checkpoint is not None

    rows = obsray.data.from_items(
        [{"input_ids": np.array([n % 8, 1, 2]), "labels": n % 2} for n in range(32)]
    )
    result = fit(TorchTrainer, function, tmp_path, datasets={"train": rows})
    assert result.return_value and list(result.metrics_dataframe["step"]) == [2, 4, 6]
    assert {"loss", "eval_loss"} <= result.metrics.keys()
    kept = os.listdir(f"{result.checkpoint.path}/checkpoint")
    assert {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= set(kept)

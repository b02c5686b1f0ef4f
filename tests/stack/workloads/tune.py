"""A search whose scheduler stops a trial, and an algorithm that trains for a moment."""

import tempfile
import time

from obsray import tune
from obsray.tune.schedulers import ASHAScheduler

REQUIRES = ("torch", "gymnasium")


def _steady(config):
    while True:
        time.sleep(0.25)  # Rates need results in more than one scrape.
        tune.report({"score": config["score"]})


def run():
    from obsray.rllib.algorithms import PPOConfig

    with tempfile.TemporaryDirectory() as folder:
        tune.Tuner(
            _steady,
            param_space={"score": tune.grid_search([2, 1])},
            tune_config=tune.TuneConfig(
                "max", "score", None, ASHAScheduler(max_t=8), max_concurrent_trials=1
            ),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    algorithm = (
        config.training(train_batch_size=128, num_epochs=1)
        .reporting(min_time_s_per_iteration=0.4)
        .build_algo()
    )
    for _ in range(3):
        algorithm.train()
    algorithm.stop()

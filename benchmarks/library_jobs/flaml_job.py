"""FLAML's own searcher in `tune.run`, and then AutoML, with each trial in an actor."""

import timing
from flaml import CFO, AutoML, tune
from ray import tune as ray_tune
from sklearn.datasets import load_iris


def distance(config):
    return {"distance": (config["x"] - 30) ** 2 + abs(config["y"] - 0.5), "cost": 1}


def job():
    # One trial at a time, and a cost that is not the clock's, so that the path of the search can be compared.
    space = {"x": tune.randint(1, 100), "y": tune.loguniform(0.01, 10)}
    searcher = CFO(
        space=space, metric="distance", mode="min", points_to_evaluate=[{"x": 5, "y": 1}], cost_attr="cost"
    )
    found = ray_tune.run(
        distance, search_alg=searcher, metric="distance", mode="min", num_samples=6, max_concurrent_trials=1,
        reuse_actors=True, verbose=0,
    )  # fmt: skip
    features, labels = load_iris(return_X_y=True)
    automl = AutoML()
    automl.fit(
        features, labels, task="classification", metric="accuracy", estimator_list=["rf"], max_iter=2, n_jobs=1,
        use_ray={"reuse_actors": True, "max_concurrent_trials": 1}, verbose=0,
    )  # fmt: skip
    return {
        "path": [[trial.config["x"], round(trial.config["y"], 6)] for trial in found.trials],
        "best": found.best_config["x"],
        "model": automl.best_estimator,
        "accurate": bool((automl.predict(features) == labels).mean() > 0.9),
    }


timing.run(job)

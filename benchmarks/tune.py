"""Tune: searchers on Branin, ASHA beside a full search, and the cost of a trial beside Ray Tune.

python -m benchmarks.tune [search] [asha] [trials] [--quick] [--fresh-ray]
"""

import argparse
import importlib
import math
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

if not __package__:
    # Run as a file, as the harness does: this folder would hide packages that share a benchmark's name.
    sys.path[0] = str(Path(__file__).parent.parent)

from benchmarks import harness

BRANIN_MINIMUM = 0.397887


def branin(x: float, y: float) -> float:
    square = (y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6) ** 2
    return square + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10


def searchers() -> dict:
    def load(module, name):
        return getattr(importlib.import_module(f"obsray.tune.search.{module}"), name)

    return {
        "random": lambda seed: load("basic_variant", "BasicVariantGenerator")(random_state=seed),
        "Optuna": lambda seed: load("optuna", "OptunaSearch")(seed=seed),
        "HyperOpt": lambda seed: load("hyperopt", "HyperOptSearch")(random_state_seed=seed),
        "BOHB's model": lambda seed: load("bohb", "TuneBOHB")(seed=seed),
        "Nevergrad": lambda seed: load("nevergrad", "NevergradSearch")(seed=seed),
        "BayesOpt": lambda seed: load("bayesopt", "BayesOptSearch")(random_state=seed),
        "Ax": lambda seed: load("ax", "AxSearch")(random_seed=seed),
    }


def search(quick: bool, seeds: int | None) -> None:
    """One trial at a time, straight through the searcher's own interface, so that a seed fixes the
    outcome.
    """
    from obsray.tune.search.sample import uniform

    warnings.simplefilter("ignore")
    budget, rows = (15 if quick else 50), []
    for name, make in searchers().items():
        count = 1 if quick else seeds or (3 if name in ("Ax", "BayesOpt") else 20)
        regrets, started = [], time.process_time()
        for seed in range(count):
            searcher = make(seed)
            searcher.set_search_properties(
                "loss", "min", {"x": uniform(-5, 10), "y": uniform(0, 15)}, num_samples=budget
            )
            losses = []
            for index in range(budget):
                losses.append(branin(**searcher.suggest(str(index))))
                searcher.on_trial_complete(str(index), {"loss": losses[-1], "training_iteration": 1})
            regrets.append(min(losses) - BRANIN_MINIMUM)
        spent = (time.process_time() - started) / count
        rows.append([name, count, f"{statistics.median(regrets):.4f}", f"{max(regrets):.4f}", f"{spent:.1f}"])
    print(f"\nBranin, {budget} trials: the best value found, less the true minimum")
    harness.print_table(["searcher", "seeds", "median", "worst", "CPU seconds a search"], rows)


def classify(config: dict, digits: tuple) -> None:
    """A network with one hidden layer on scikit-learn's digits. A step is an epoch."""
    import numpy as np

    from obsray import tune

    x, y, x_test, y_test = digits
    rng = np.random.default_rng(0)
    weights = [
        rng.normal(0, config["scale"], shape) for shape in ((64, config["hidden"]), (config["hidden"], 10))
    ]
    for _ in range(27):
        with np.errstate(all="ignore"):
            for batch in np.array_split(rng.permutation(len(x)), 10):
                hidden = np.maximum(x[batch] @ weights[0], 0)
                logits = hidden @ weights[1]
                error = np.exp(logits - logits.max(1, keepdims=True))
                error = (error / error.sum(1, keepdims=True) - np.eye(10)[y[batch]]) / len(batch)
                gradients = [x[batch].T @ (error @ weights[1].T * (hidden > 0)), hidden.T @ error]
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight -= config["lr"] * (gradient + config["decay"] * weight)
            guesses = (np.maximum(x_test @ weights[0], 0) @ weights[1]).argmax(1)
        tune.report({"accuracy": float((guesses == y_test).mean())})


def asha(quick: bool) -> None:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    import obsray
    from obsray import tune
    from obsray.tune.schedulers import ASHAScheduler
    from obsray.tune.search import BasicVariantGenerator

    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x / 16, y, random_state=0)
    space = {
        "lr": tune.loguniform(1e-3, 3), "decay": tune.loguniform(1e-6, 1e-1),
        "scale": tune.loguniform(1e-3, 1), "hidden": tune.choice([8, 16, 32, 64]),
    }  # fmt: skip

    def run(seed: int, scheduler: object, folder: str) -> tuple[float, int]:
        search_alg = BasicVariantGenerator(random_state=seed)
        grid = tune.Tuner(
            tune.with_parameters(classify, digits=(x, y, x_test, y_test)),
            param_space=space,
            tune_config=tune.TuneConfig(
                "max", "accuracy", search_alg, scheduler, 12 if quick else 60, reuse_actors=True
            ),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        return grid.get_best_result().metrics["accuracy"], sum(r.metrics["training_iteration"] for r in grid)

    rows = []
    obsray.init(num_cpus=2)
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(1 if quick else 5):
            full, all_steps = run(seed, None, folder)
            best, steps = run(seed, ASHAScheduler(max_t=27, reduction_factor=3), folder)
            rows.append(
                [
                    seed,
                    f"{full:.4f}",
                    f"{best:.4f}",
                    f"{1 - best / full:.1%}",
                    f"{steps}/{all_steps} = {steps / all_steps:.0%}",
                ]
            )
    obsray.shutdown()
    print("\nASHA beside a full search of the same configurations: accuracy on digits")
    harness.print_table(["seed", "full search", "ASHA", "short by", "epochs"], rows)


def trivial_trials(count: int, reuse: bool) -> None:
    """The program that both engines run. Only `fit` is timed."""
    ray = harness.engine()
    tune = importlib.import_module(f"{sys.argv[1]}.tune")

    def objective(config):
        tune.report({"score": config["x"]})

    ray.init(num_cpus=2)
    with tempfile.TemporaryDirectory() as folder:
        started, cpu = time.perf_counter(), harness.machine_cpu_seconds()
        grid = tune.Tuner(
            objective,
            param_space={"x": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig(num_samples=count, reuse_actors=reuse),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        if sys.argv[1] == "obsray":
            ray.events.flush()
        harness.report(seconds=time.perf_counter() - started, cpu=harness.machine_cpu_seconds() - cpu)
        assert (len(grid), grid.num_errors) == (count, 0)
    ray.shutdown()


def trials(quick: bool, fresh_ray: bool) -> None:
    count, rows = (20 if quick else 200), []
    for reuse in (True, False):
        ours = harness.run(Path(__file__), "obsray", count, reuse)["seconds"]
        # Ray takes seconds to start each process, so unless asked to it runs fewer trials.
        theirs_count = count if reuse or fresh_ray else count // 10
        theirs = harness.run(Path(__file__), "ray", theirs_count, reuse)["seconds"]
        ratio = (theirs / theirs_count) / (ours / count)
        rows.append([reuse, f"{count} in {ours:.2f} s", f"{theirs_count} in {theirs:.2f} s", f"{ratio:.1f}x"])
    print("\nTrials that report once, two at a time")
    harness.print_table(["reuse_actors", "obsray", "Ray", "trials a second, to Ray's"], rows)


def main() -> None:
    if sys.argv[1:2] in (["obsray"], ["ray"]):
        return trivial_trials(int(sys.argv[2]), sys.argv[3] == "True")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="search, asha or trials; by default all")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument(
        "--seeds", type=int, help="for every searcher; by default 20, and 3 for the two slow ones"
    )
    parser.add_argument("--fresh-ray", action="store_true", help="all 200 trials on Ray without reuse too")
    options = parser.parse_args()
    parts = {
        "trials": lambda: trials(options.quick, options.fresh_ray),
        "asha": lambda: asha(options.quick),
        "search": lambda: search(options.quick, options.seeds),
    }
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in options.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()

"""Each adapter, against its real library."""

import math
import pickle
import sys

import cloudpickle
import pytest

from obsray.tune.search import sample as tune
from obsray.tune.search.ax import AxSearch
from obsray.tune.search.bayesopt import BayesOptSearch
from obsray.tune.search.bohb import TuneBOHB
from obsray.tune.search.hyperopt import HyperOptSearch
from obsray.tune.search.nevergrad import NevergradSearch
from obsray.tune.search.optuna import OptunaSearch
from tests.support.programs import require_module

SEEDED = {
    OptunaSearch: ({"seed": 0}, 25),
    TuneBOHB: ({"seed": 0, "bohb_config": {"random_fraction": 0}}, 25),
    HyperOptSearch: ({"random_state_seed": 0, "n_initial_points": 8}, 30),
    BayesOptSearch: ({"random_search_steps": 5}, 8),
    NevergradSearch: ({"seed": 0}, 30),
    AxSearch: ({"random_seed": 0}, 7),
}

MIXED = {
    "lr": tune.loguniform(1e-4, 1e-1),
    "net": {"layers": [tune.randint(1, 4), tune.qrandint(16, 64, 16)], "only": tune.choice(["relu"])},
    "opt": tune.choice([{"kind": "sgd", "momentum": tune.quniform(0, 0.9, 0.1)}, {"kind": "adam"}, None]),
    "epochs": 3,
}


@pytest.fixture(params=SEEDED, ids=lambda kind: kind.__name__)
def kind(request):
    require_module(request.param.library.partition(".")[0])
    return request.param


def started(kind, space, mode="min", **options):
    searcher = kind(**SEEDED[kind][0] | options)
    searcher.set_search_properties("score", mode, space, num_samples=SEEDED[kind][1])
    return searcher


def test_it_moves_towards_a_maximum(kind):
    searcher = started(kind, {"x": tune.uniform(-10, 10)}, "max")
    distances = []
    for index in range(SEEDED[kind][1]):
        distances.append(abs(searcher.suggest(str(index))["x"] - 7))
        searcher.on_trial_complete(str(index), {"score": -(distances[-1] ** 2), "training_iteration": 1})
    late = sorted(distances[-max(2, len(distances) // 3) :])
    assert late[len(late) // 2] < 3  # Half of all random points are 7 or more away.
    assert min(distances) < 0.7


def test_it_keeps_to_a_nested_conditional_space_through_failures_and_a_restore(kind):
    preset = {"lr": 0.01, "net": {"layers": [2, 32], "only": "relu"}, "opt": {"kind": "sgd", "momentum": 0.5}}
    searcher = started(kind, MIXED, points_to_evaluate=[preset])
    configs = []
    for index, score in enumerate([1.0, None, math.nan, 2.0]):
        configs.append(searcher.suggest(str(index)))
        searcher = pickle.loads(cloudpickle.dumps(searcher))
        searcher.on_trial_complete(str(index), {"score": score}, error=score is None)
    searcher.add_evaluated_point(configs[1], 0.5)
    assert (configs[0]["lr"], configs[0]["net"], configs[0]["opt"]) == (
        pytest.approx(0.01),
        preset["net"],
        preset["opt"],
    )
    assert len({config["lr"] for config in configs}) == 4
    for config in configs:
        assert 1e-4 <= config["lr"] <= 1e-1
        assert config["net"]["layers"][0] in (1, 2, 3)
        assert config["net"]["layers"][1] in (16, 32, 48, 64)
        assert type(config["net"]["layers"][0]) is int
        assert config["opt"] in [
            {"kind": "adam"},
            None,
            *({"kind": "sgd", "momentum": m / 10} for m in range(10)),
        ]


def test_it_refuses_what_it_cannot_search(kind):
    with pytest.raises(ValueError, match=r"use tune\.choice"):
        started(kind, {"x": tune.grid_search([1, 2])})
    with pytest.raises(ValueError, match="nothing to search"):
        started(kind, {"x": 1})
    with pytest.raises(ValueError, match="needs `metric` and `mode`"):
        started(kind, {"x": tune.uniform(0, 1)}, mode=None)


@pytest.mark.parametrize("kind", SEEDED)
def test_a_missing_library_gives_the_command_that_installs_it(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, kind.library, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'obsray\[{kind.extra}\]'"):
        kind()


def native_space(kind):
    if kind is OptunaSearch:
        import optuna

        return {"x": optuna.distributions.FloatDistribution(2, 3)}
    if kind is HyperOptSearch:
        from hyperopt import hp

        return {"x": hp.uniform("x", 2, 3)}
    if kind is NevergradSearch:
        import nevergrad

        return nevergrad.p.Dict(x=nevergrad.p.Scalar(lower=2, upper=3))
    if kind is AxSearch:
        return [{"name": "x", "type": "range", "bounds": [2.0, 3.0]}]
    return {"x": (2, 3) if kind is BayesOptSearch else tune.uniform(2, 3)}


def test_it_takes_a_space_in_its_librarys_own_form(kind):
    searcher = kind(space=native_space(kind), metric="score", mode="min", points_to_evaluate=[{"x": 2.25}])
    assert searcher.suggest("a")["x"] == pytest.approx(2.25)
    searcher.on_trial_complete("a", {"score": 1})
    assert 2 <= searcher.suggest("b")["x"] <= 3


def test_optuna_takes_a_define_by_run_function_and_known_rewards():
    require_module("optuna")

    def space(trial):
        trial.suggest_float("x", 0, 1)
        return {"fixed": 1}

    searcher = OptunaSearch(space, "score", "max", points_to_evaluate=[{"x": 0.5}], evaluated_rewards=[4.0])
    assert set(searcher.suggest("a")) == {"x", "fixed"}
    assert (searcher.study.best_params, searcher.study.best_value) == ({"x": 0.5}, 4.0)


def test_ax_keeps_to_parameter_constraints():
    require_module("ax")
    space = {"a": tune.uniform(0, 1), "b": tune.uniform(0, 1)}
    searcher = started(
        AxSearch, space, parameter_constraints=["a + b <= 0.5"], outcome_constraints=["size <= 2"]
    )
    for name in "abc":
        assert sum(searcher.suggest(name).values()) <= 0.5 + 1e-6
        searcher.on_trial_complete(name, {"score": 1.0, "size": 1.0})


def test_bohb_trusts_the_largest_budget_that_has_enough_scores():
    require_module("optuna")
    searcher = started(
        TuneBOHB, {"x": tune.uniform(0, 1)}, points_to_evaluate=[{"x": i / 19} for i in range(20)]
    )
    points = [searcher.suggest(str(index))["x"] for index in range(20)]

    def report(budget, score, indices):
        for index in indices:
            searcher.on_trial_result(
                str(index), {"score": score(points[index]), "hyperband_info/budget": budget}
            )

    def median():
        return sorted(searcher.suggest(f"new{index}")["x"] for index in range(7))[3]

    report(1, lambda x: x, range(20))
    report(9, lambda x: -x, range(3))
    assert (searcher.model_budget, median() < 0.3) == (1, True)
    report(9, lambda x: -x, range(20))
    assert (searcher.model_budget, median() > 0.7) == (9, True)

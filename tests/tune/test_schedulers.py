import collections
import math
import random
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from obsray import tune
from obsray.tune.schedulers import (
    ASHAScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
)
from obsray.tune.schedulers.async_hyperband import Rung
from obsray.tune.schedulers.hyperband import plan
from tests.tune.simulation import Simulation


def flat(trial, state):
    return trial.config["q"]


def qualities(values):
    return [{"q": value} for value in values]


def shuffled(count, seed=0):
    return qualities(random.Random(seed).sample(range(count), count))


@pytest.mark.parametrize(
    ("r", "big_r", "eta"), [(1, 9, 3), (1, 243, 3), (1, 256, 4), (5, 100, 2), (1, 1000, 10)]
)
def test_ashas_rungs_follow_the_papers_formula(r, big_r, eta):
    """Bracket s has rungs k = 0 .. floor(log_eta(R / r)) - s, with the budget r * eta^(s + k)."""
    s_max = max(s for s in range(20) if r * eta**s <= big_r)
    scheduler = ASHAScheduler(max_t=big_r, grace_period=r, reduction_factor=eta, brackets=3)
    assert [[rung.budget for rung in rungs] for rungs in scheduler.brackets] == [
        [r * eta ** (s + k) for k in range(s_max - s + 1)] for s in range(3)
    ]


def test_asha_gives_each_bracket_the_same_share_of_work():
    scheduler = ASHAScheduler(max_t=256, reduction_factor=4, brackets=3)
    simulation = Simulation(scheduler, qualities(range(1000)), flat, slots=1000, length=1)
    simulation.run()
    # The mean budgets of a trial are 5/256, 4/64 and 3/16 of R.
    shares = np.array([256 / 5, 64 / 4, 16 / 3])
    counts = np.bincount(list(scheduler.bracket_of.values()))
    assert counts == pytest.approx(1000 * shares / shares.sum(), abs=1)


@given(st.lists(st.floats(-100, 100), min_size=1, max_size=30), st.sampled_from([2, 3, 4]))
@settings(max_examples=50)
def test_ashas_cutoff_is_the_quantile_of_its_rung(merits, eta):
    rung = Rung(1)
    rung.merits = sorted(merits)
    assert rung.cutoff(eta) == pytest.approx(np.quantile(merits, 1 - 1 / eta), abs=1e-6)


@pytest.mark.parametrize(("mode", "word"), [("max", "under"), ("min", "over")])
def test_asha_says_which_figures_stopped_a_trial(mode, word):
    scores = [0.74, 0.61] if mode == "max" else [0.61, 0.74]
    run = Simulation(
        ASHAScheduler(max_t=16, grace_period=4), qualities(scores), flat, slots=1, mode=mode
    ).run()
    assert run.lengths() == [16, 4]
    decision = run.decisions[-1][1]
    assert decision.message == f"stopped at rung 4: {scores[1]} was {word} the cut-off {scores[0]}"
    assert (decision.figures["value"], decision.figures["cutoff"]) == (scores[1], scores[0])


def test_asha_keeps_the_best_trial_on_a_fraction_of_the_steps_and_stops_a_diverged_one():
    configs = [{"q": math.nan}, *shuffled(200)]
    run = Simulation(ASHAScheduler(max_t=81, reduction_factor=3), configs, flat).run()
    assert run.lengths()[configs.index({"q": 199})] == 81
    assert run.lengths()[0] == 1
    assert set(run.lengths()) == {1, 3, 9, 27, 81}
    assert run.steps < 0.15 * 81 * 200


@pytest.mark.parametrize(("big_r", "eta"), [(81, 3), (243, 3), (100, 4), (16, 2), (1, 3)])
def test_hyperbands_brackets_follow_the_papers_formula(big_r, eta):
    s_max = max(s for s in range(20) if eta**s <= big_r)
    budget = (s_max + 1) * big_r
    expected = []
    for s in reversed(range(s_max + 1)):
        n, r = math.ceil(Fraction(budget, big_r) * eta**s / (s + 1)), Fraction(big_r, eta**s)
        expected.append([(n // eta**i, float(r * eta**i)) for i in range(s + 1)])
    assert plan(big_r, eta) == expected


def test_hyperband_runs_each_rung_with_exactly_the_best_of_the_one_before():
    brackets = plan(81, 3)
    assert [rungs[0] for rungs in brackets] == [(81, 1), (34, 3), (15, 9), (8, 27), (5, 81)]
    run = Simulation(HyperBandScheduler(max_t=81), shuffled(143), flat, slots=4).run()
    trials = iter(run.trials)
    for rungs in brackets:
        members = sorted((next(trials) for _ in range(rungs[0][0])), key=lambda trial: -trial.config["q"])
        for count, budget in rungs:
            assert [t.state["iteration"] >= budget for t in members] == [
                rank < count for rank in range(len(members))
            ]
    assert run.steps == sum(run.lengths())


@given(st.integers(1, 40), st.integers(1, 5), st.integers(), st.integers(1, 12), st.data())
@settings(max_examples=60)
def test_hyperband_ends_whatever_fails_or_returns_early(count, slots, seed, length, data):
    failing = data.draw(st.sets(st.tuples(st.integers(0, count), st.integers(1, 4)), max_size=count))
    run = Simulation(
        HyperBandScheduler(max_t=9),
        shuffled(count),
        flat,
        slots=slots,
        seed=seed,
        length=length,
        failing=failing,
    ).run()
    best = max(run.trials, key=lambda trial: trial.config["q"])
    assert best.status == "ERROR" or best.state["iteration"] == min(9, length)


def test_the_median_rule_stops_only_a_trial_below_the_median():
    scheduler = MedianStoppingRule("training_iteration", grace_period=2, min_samples_required=3)
    run = Simulation(scheduler, qualities([3, 5, 7, 4, 6]), flat, slots=1, length=5).run()
    assert run.lengths() == [5, 5, 5, 2, 5]
    assert (
        run.decisions[0][1].message == "stopped at training_iteration 2: its best, 4, was under the median 5"
    )


def climb(trial, state):
    """Progress is quickest at a rate of 0.5."""
    state["height"] = state.get("height", 0) + 1 - abs(trial.config["rate"] - 0.5) * 2
    return state["height"]


def population(**options):
    mutations = {"rate": tune.uniform(0.01, 0.99)}
    return PopulationBasedTraining(
        "training_iteration", perturbation_interval=3, hyperparam_mutations=mutations, **options
    )


@pytest.mark.parametrize("synch", [False, True])
@pytest.mark.parametrize("slots", [2, 8])
@pytest.mark.parametrize("seed", range(3))
def test_pbt_lifts_a_population_that_starts_badly(synch, slots, seed):
    configs = [{"rate": 0.01 * (index + 1)} for index in range(8)]
    run = Simulation(
        population(synch=synch, seed=seed), configs, climb, slots=slots, seed=seed, length=90
    ).run()
    assert run.lengths() == [90] * 8
    heights, best_without_pbt = [trial.state["height"] for trial in run.trials], 90 * 0.16
    assert min(heights) > best_without_pbt
    assert max(heights) > 2 * best_without_pbt
    copies = [
        decision
        for _, decision in run.decisions
        if decision.message.startswith("copied the checkpoint of t_")
    ]
    assert all(decision.figures["value"] < decision.figures["donor_value"] for decision in copies)
    assert all(0.01 <= trial.config["rate"] <= 0.99 for trial in run.trials)


def test_pbt_perturbs_numbers_by_a_factor_and_lists_by_a_step():
    mutations = {"lr": lambda: 9.0, "net": {"width": [8, 16, 32, 64]}, "batch": tune.randint(1, 1000)}
    scheduler = PopulationBasedTraining(hyperparam_mutations=mutations, resample_probability=0, seed=0)
    config = {"lr": 1.0, "net": {"width": 16, "depth": 2}, "batch": 100}
    seen = collections.defaultdict(set)
    for _ in range(40):
        new = scheduler.explore(config)
        for name, value in (("lr", new["lr"]), ("batch", new["batch"]), *new["net"].items()):
            seen[name].add(value)
    assert seen == {"lr": {0.8, 1.2}, "batch": {80, 120}, "width": {8, 32}, "depth": {2}}
    assert config["net"]["width"] == 16


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ASHAScheduler(max_t=2, grace_period=5), "max_t"),
        (lambda: HyperBandScheduler(reduction_factor=1), "reduction_factor"),
        (lambda: ASHAScheduler().set_search_properties("loss", None), "needs `metric` and `mode`"),
        (lambda: PopulationBasedTraining(), "hyperparam_mutations"),
        (
            lambda: Simulation(ASHAScheduler("epoch"), qualities([1]), flat).run(),
            "measures progress by 'epoch'",
        ),
    ],
)
def test_a_scheduler_that_cannot_work_says_why(make, message):
    with pytest.raises(ValueError, match=message):
        make()

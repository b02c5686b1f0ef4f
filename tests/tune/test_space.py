import collections
import math
import random

import pytest
from hypothesis import given, settings, strategies as st

from obsray.tune.search import (
    BasicVariantGenerator,
    ConcurrencyLimiter,
    Searcher,
    sample as tune,
    space as spaces,
)


def variants(space, num_samples=1, **options):
    searcher = BasicVariantGenerator(**{"random_state": 0, **options})
    searcher.set_search_properties(None, None, space, num_samples=num_samples)
    configs = list(iter(lambda: searcher.suggest("id"), Searcher.FINISHED))
    assert len(configs) == searcher.total_samples
    return configs


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (tune.randint(2, 5), {2, 3, 4}),
        (tune.qrandint(-21, 12, 10), {-20, -10, 0, 10}),
        (tune.quniform(0.1, 0.4, 0.1), {0.1, 0.2, 0.3, 0.4}),
        (tune.choice("ab"), {"a", "b"}),
    ],
)
def test_each_value_of_a_discrete_domain_is_equally_likely(domain, values):
    counts = collections.Counter(domain.sample(size=4000, random_state=1))
    assert set(counts) == values
    assert min(counts.values()) > 0.85 * 4000 / len(values)


def test_a_logarithmic_range_fills_each_decade_equally():
    counts = collections.Counter(
        math.floor(math.log10(x)) for x in tune.loguniform(1e-4, 1).sample(size=4000, random_state=1)
    )
    assert set(counts) == {-4, -3, -2, -1}
    assert min(counts.values()) > 850
    assert set(tune.lograndint(1, 4).sample(size=200, random_state=1)) == {1, 2, 3}
    assert set(tune.qlograndint(2, 8, 2).sample(size=200, random_state=1)) == {2, 4, 6, 8}
    assert all(x % 0.5 == 0 for x in tune.qrandn(0, 2, 0.5).sample(size=50, random_state=1))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.floats(0.01, 100), st.floats(1, 100), st.sampled_from([0.01, 0.25, 1]), st.floats(0, 1), st.booleans()
)
def test_a_quantized_value_is_a_multiple_within_the_bounds(lower, width, q, fraction, log):
    value = tune.Range(lower, lower + width, q=q, log=log).from_unit(fraction)
    assert lower - 1e-6 <= value <= lower + width + 1e-6
    assert value / q == pytest.approx(round(value / q))


def test_grids_multiply_and_are_repeated_for_each_sample():
    space = {
        "a": tune.grid_search([1, 2]),
        "deep": {"b": [0, tune.grid_search("xyz")]},
        "r": tune.uniform(0, 1),
    }
    configs = variants(space, num_samples=2)
    assert collections.Counter((c["a"], c["deep"]["b"][1]) for c in configs) == {
        (a, b): 2 for a in (1, 2) for b in "xyz"
    }
    assert len({c["r"] for c in configs}) == 12
    assert len({c["r"] for c in variants(space, num_samples=2, constant_grid_search=True)}) == 2


def test_a_grid_inside_a_grid_applies_only_to_its_branch():
    space = {"m": tune.grid_search([{"kind": "tree", "depth": tune.grid_search([1, 2])}, {"kind": "line"}])}
    assert [c["m"] for c in variants(space)] == [
        {"kind": "tree", "depth": 1}, {"kind": "tree", "depth": 2}, {"kind": "line"},
    ]  # fmt: skip


def test_a_huge_grid_is_not_expanded():
    searcher = BasicVariantGenerator()
    searcher.set_search_properties(
        None, None, {k: tune.grid_search(range(100)) for k in "abcdef"}, num_samples=1
    )
    assert searcher.total_samples == 10**12
    assert searcher.suggest("id") == dict.fromkeys("abcdef", 0)


def test_sample_from_reads_other_values_in_any_order_and_either_style():
    space = {
        "c": tune.sample_from(lambda config: config["n"]["b"] + 1),
        "n": {"b": tune.sample_from(lambda spec: spec.config.a * 2), "d": tune.sample_from(lambda: 7)},
        "e": tune.sample_from(lambda config: tune.randint(0, config["a"])),
        "a": tune.randint(1, 100),
    }
    for config in variants(space, 20):
        assert config["n"] == {"b": config["a"] * 2, "d": 7}
        assert config["c"] == config["a"] * 2 + 1
        assert 0 <= config["e"] < config["a"]


def test_one_sample_from_in_two_places_is_called_for_each():
    shared = tune.sample_from(lambda: random.random())
    [config] = variants({"a": shared, "b": shared})
    assert config["a"] != config["b"]


def test_a_preset_point_counts_as_a_sample_and_is_filled_in():
    space = {"a": tune.grid_search([1, 2]), "b": tune.uniform(0, 1)}
    configs = variants(space, 2, points_to_evaluate=[{"a": 9}])
    assert [c["a"] for c in configs] == [9, 1, 2]


def test_a_seed_repeats_the_search():
    space = {"a": tune.uniform(0, 1)}
    assert variants(space, 3, random_state=5) == variants(space, 3, random_state=5) != variants(space, 3)


def test_a_conditional_configuration_maps_back_to_its_point():
    space = {
        "opt": tune.choice(
            [{"kind": "sgd", "m": tune.uniform(0, 1)}, {"kind": "adam", "b": tune.choice("xy")}]
        )
    }
    assert list(spaces.dimensions(space)) == ["opt", "opt#0/m", "opt#1/b"]
    assert spaces.point_of(space, {"opt": {"kind": "adam", "b": "y"}}) == {"opt": 1, "opt#1/b": 1}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tune.loguniform(0, 1), "above 0"),
        (lambda: tune.uniform(2, 1), "no value"),
        (lambda: tune.randint(3, 3), "left out"),
        (lambda: tune.quniform(0.1, 0.4, 1), "No multiple"),
        (lambda: tune.choice([]), "at least one"),
        (lambda: variants({"a": tune.grid_search([])}), "'a' has no values"),
        (lambda: variants({"a": tune.choice([tune.grid_search([1])])}), "inside a choice"),
        (
            lambda: variants(
                {"a": tune.sample_from(lambda c: c["b"]), "b": tune.sample_from(lambda c: c["a"])}
            ),
            r"depend on each other: \['a', 'b'\]",
        ),
    ],
)
def test_a_space_that_cannot_be_sampled_says_why(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("batch", [False, True])
def test_the_limiter_holds_suggestions_back(batch):
    limiter = ConcurrencyLimiter(BasicVariantGenerator(), 2, batch=batch)
    limiter.set_search_properties(None, None, {"a": 1})
    assert [limiter.suggest(name) for name in "abc"] == [{"a": 1}, {"a": 1}, None]
    limiter.on_trial_complete("a")
    assert (limiter.suggest("c") is None) == batch
    limiter.on_pause("b")
    assert limiter.suggest("d") == {"a": 1}

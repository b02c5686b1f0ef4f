"""Search algorithms. Those that wrap a library are in modules of its name, such as `search.optuna`."""

import importlib
from typing import Any

from obsray.base import signatures
from obsray.tune.search.basic_variant import BasicVariantGenerator
from obsray.tune.search.repeater import Repeater
from obsray.tune.search.sample import grid_search
from obsray.tune.search.searcher import ConcurrencyLimiter, Searcher

__all__ = [
    "BasicVariantGenerator",
    "ConcurrencyLimiter",
    "Repeater",
    "Searcher",
    "create_searcher",
    "grid_search",
]

_BY_NAME = {
    "variant_generator": "basic_variant.BasicVariantGenerator", "random": "basic_variant.BasicVariantGenerator",
    "ax": "ax.AxSearch", "bayesopt": "bayesopt.BayesOptSearch", "bohb": "bohb.TuneBOHB",
    "hyperopt": "hyperopt.HyperOptSearch", "nevergrad": "nevergrad.NevergradSearch", "optuna": "optuna.OptunaSearch",
}  # fmt: skip


def create_searcher(search_alg: str, **options: Any) -> Searcher:
    """A searcher by its name. One that has no use for `metric` and `mode` may be given them all the same."""
    if search_alg.lower() not in _BY_NAME:
        raise ValueError(f"There is no searcher named {search_alg!r}. There are {sorted(_BY_NAME)}")
    module, name = _BY_NAME[search_alg.lower()].split(".")
    kind = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    spare = {"metric", "mode"} - signatures.signature(kind).parameters.keys()
    searcher: Searcher = kind(**{key: value for key, value in options.items() if key not in spare})
    return searcher

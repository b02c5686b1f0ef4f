"""Search algorithms. Those that wrap a library are in modules of its name, such as `search.optuna`."""

from obsray.tune.search.basic_variant import BasicVariantGenerator
from obsray.tune.search.sample import grid_search
from obsray.tune.search.searcher import ConcurrencyLimiter, Searcher

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter", "Searcher", "grid_search"]

"""FLAML makes its random generators through a private class of `ray.tune.search.sample`."""

from typing import Any


class NumpyGenerator:
    """Stands for a `numpy.random.Generator` that is made from a seed, or from another generator."""

    def __init__(self, seed: Any = None) -> None:
        import numpy

        self._generator = numpy.random.default_rng(seed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._generator, name)

"""Search with the Gaussian process of the `bayesian-optimization` package."""

import warnings
from typing import Any

from obsray.tune.search.adapter import Adapter
from obsray.tune.search.sample import Range
from obsray.tune.search.space import Point


class BayesOptSearch(Adapter):
    """Searches the unit cube, which is mapped onto ranges and choices. `space` may give `(low, high)` pairs.

    With `skip_duplicate`, a point that has been tried, to `repeat_float_precision` decimals, is replaced by a
    random one. So the search never runs out of `patience` with repeats.
    """

    library = "bayes_opt"
    extra = "bayesopt"
    _decimals = 5

    def __init__(
        self,
        space: dict[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: list[dict[str, Any]] | None = None,
        utility_kwargs: dict[str, Any] | None = None,
        random_state: int = 42,
        random_search_steps: int = 10,
        verbose: int = 0,
        patience: int = 5,
        skip_duplicate: bool = True,
        repeat_float_precision: int = 5,
    ) -> None:
        super().__init__(space, metric, mode, points_to_evaluate)
        if space is not None:
            self._space = {
                key: Range(*value) if isinstance(value, tuple) else value for key, value in space.items()
            }
        self._utility = {"kind": "ucb", "kappa": 2.576, "xi": 0.0} | (utility_kwargs or {})
        if self._utility["kind"] not in ("ucb", "ei", "poi"):
            raise ValueError(f"`kind` must be 'ucb', 'ei' or 'poi'; got {self._utility['kind']!r}")
        self._rng.seed(random_state)
        self._random_steps = random_search_steps
        self._skip_duplicate, self._decimals = skip_duplicate, repeat_float_precision
        self._tried: list[Point] = []
        self._losses: dict[int, float] = {}

    def _start(self) -> None:
        """The optimizer keeps nothing but observations, so one is made for each suggestion."""

    def _propose(self, observed: dict[int, float]) -> Point:
        import bayes_opt

        options = {"f": None, "pbounds": dict.fromkeys(self._dimensions, (0.0, 1.0)), "verbose": 0}
        options["random_state"] = self._rng.getrandbits(31)
        kind, kappa, xi = (self._utility[key] for key in ("kind", "kappa", "xi"))
        arguments = []
        if hasattr(bayes_opt, "UtilityFunction"):  # Version 1, which nevergrad requires.
            arguments.append(bayes_opt.UtilityFunction(kind=kind, kappa=kappa, xi=xi))
        elif kind == "ucb":
            options["acquisition_function"] = bayes_opt.acquisition.UpperConfidenceBound(kappa=kappa)
        else:
            name = "ExpectedImprovement" if kind == "ei" else "ProbabilityOfImprovement"
            options["acquisition_function"] = getattr(bayes_opt.acquisition, name)(xi=xi)
        optimizer = bayes_opt.BayesianOptimization(**options)
        domains: dict[str, Any] = self._dimensions
        distinct = {tuple(self._tried[handle].items()): loss for handle, loss in observed.items()}
        for point, loss in distinct.items():
            optimizer.register({name: domains[name].to_unit(value) for name, value in point}, -loss)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # scikit-learn warns whenever a fit stops early.
            fractions = optimizer.suggest(*arguments)
        return {name: domain.from_unit(fractions[name]) for name, domain in domains.items()}

    def _rounded(self, point: Point) -> Point:
        """A small range keeps its precision: the decimals are those of a value's place within its range."""
        domains: dict[str, Any] = self._dimensions
        return {name: round(domains[name].to_unit(value), self._decimals) for name, value in point.items()}

    def _ask(self, preset: Point | None) -> tuple[Any, dict[str, Any]]:
        point = preset
        if point is None and self._losses and len(self._tried) >= self._random_steps:
            # Running trials count as average ones, or parallel trials would all be given the same point.
            average = sum(self._losses.values()) / len(self._losses)
            point = self._propose(dict.fromkeys(self._open.values(), average) | self._losses)
            if self._skip_duplicate and self._rounded(point) in map(self._rounded, self._tried):
                point = None
        self._tried.append(
            point or {name: domain.draw(self._rng) for name, domain in self._dimensions.items()}
        )
        return len(self._tried) - 1, self._config(self._tried[-1])

    def _tell(self, handle: Any, loss: float | None, result: dict[str, Any]) -> None:
        if loss is not None:
            self._losses[handle] = loss

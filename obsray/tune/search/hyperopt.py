"""Search with HyperOpt's tree of Parzen estimators."""

import math
from typing import Any

from obsray.tune.search.adapter import Adapter
from obsray.tune.search.sample import Categorical, Domain, Normal, Range
from obsray.tune.search.space import Point


def _is_native(node: Any) -> bool:
    if isinstance(node, dict):
        return any(_is_native(child) for child in node.values())
    return type(node).__module__.startswith("hyperopt")


class HyperOptSearch(Adapter):
    """`space` may be written with `hyperopt.hp`."""

    library = extra = "hyperopt"
    unbounded = True

    def __init__(
        self,
        space: Any = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: list[dict[str, Any]] | None = None,
        n_initial_points: int = 20,
        random_state_seed: int | None = None,
        gamma: float = 0.25,
    ) -> None:
        super().__init__(space, metric, mode, points_to_evaluate)
        self._rng.seed(random_state_seed)
        self._options = {"n_startup_jobs": n_initial_points, "gamma": gamma, "verbose": False}

    def _has_native_space(self) -> bool:
        return _is_native(self._space)

    def _expression(self, name: str, domain: Domain) -> Any:
        from hyperopt import hp

        if isinstance(domain, Categorical):
            return hp.choice(
                name, [self._branch(f"{name}#{index}") for index in range(len(domain.categories))]
            )
        if isinstance(domain, Normal):
            return hp.normal(name, domain.mean, domain.sd)
        assert isinstance(domain, Range)
        lower, upper = domain.lower - (domain.q or 0) / 2, domain.last + (domain.q or 0) / 2
        return (
            hp.loguniform(name, math.log(lower), math.log(upper))
            if domain.log
            else hp.uniform(name, lower, upper)
        )

    def _condition(self, name: str) -> str:
        """The innermost branch that a dimension exists in; empty if it always does."""
        branches = (
            f"{outer}#{index}"
            for outer, domain in self._dimensions.items()
            if isinstance(domain, Categorical)
            for index in range(len(domain.categories))
        )
        inside = (branch for branch in branches if f"{name}/".startswith((f"{branch}/", f"{branch}#")))
        return max(inside, key=len, default="")

    def _branch(self, condition: str) -> list[Any]:
        return [
            self._expression(n, d) for n, d in self._dimensions.items() if self._condition(n) == condition
        ]

    def _start(self) -> None:
        import hyperopt

        self._tree = self._space if self._has_native_space() else self._branch("")
        self._problem = hyperopt.Domain(abs, self._tree)
        self.trials = hyperopt.Trials()

    def _ask(self, preset: Point | None) -> tuple[Any, dict[str, Any]]:
        import hyperopt

        ids = self.trials.new_trial_ids(1)
        [document] = hyperopt.tpe.suggest(
            ids, self._problem, self.trials, self._rng.getrandbits(31), **self._options
        )
        if preset is not None:
            self._place(document["misc"], preset)
        self.trials.insert_trial_docs([document])
        self.trials.refresh()
        point = {name: values[0] for name, values in document["misc"]["vals"].items() if values}
        config = hyperopt.space_eval(self._tree, point) if self._has_native_space() else self._config(point)
        return ids[0], config

    def _place(self, misc: dict[str, Any], preset: Point) -> None:
        for name in misc["vals"]:
            if self._has_native_space():
                if name in preset:
                    misc["vals"][name], misc["idxs"][name] = [preset[name]], [misc["tid"]]
            elif self._is_active(name, preset):
                misc["vals"][name], misc["idxs"][name] = [preset[name]], [misc["tid"]]
            else:
                misc["vals"][name], misc["idxs"][name] = [], []

    def _is_active(self, name: str, point: Point) -> bool:
        outer, _, index = self._condition(name).rpartition("#")
        return not outer or (point[outer] == int(index) and self._is_active(outer, point))

    def _tell(self, handle: Any, loss: float | None, result: dict[str, Any]) -> None:
        import hyperopt

        document = next(document for document in self.trials.trials if document["tid"] == handle)
        document["state"] = hyperopt.JOB_STATE_ERROR if loss is None else hyperopt.JOB_STATE_DONE
        document["result"] = {"status": "fail"} if loss is None else {"status": "ok", "loss": loss}
        self.trials.refresh()

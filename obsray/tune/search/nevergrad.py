"""Search with Nevergrad's gradient-free optimizers."""

from typing import Any

from obsray.tune.search.adapter import Adapter
from obsray.tune.search.sample import Categorical, Domain, Normal, Range
from obsray.tune.search.space import Point


def _parameter(domain: Domain) -> Any:
    import nevergrad

    if isinstance(domain, Categorical):
        return nevergrad.p.Choice(range(len(domain.categories)))
    if isinstance(domain, Normal):
        return nevergrad.p.Scalar(init=domain.mean).set_mutation(sigma=domain.sd)
    assert isinstance(domain, Range)
    kind = nevergrad.p.Log if domain.log else nevergrad.p.Scalar
    return kind(lower=domain.lower, upper=domain.last)


class NevergradSearch(Adapter):
    """`optimizer` is one of `nevergrad.optimizers`, by default NGOpt. `space` may be a `nevergrad.p.Dict`."""

    library = extra = "nevergrad"
    unbounded = True

    def __init__(
        self,
        optimizer: Any = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        space: Any = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: list[dict[str, Any]] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(space, metric, mode, points_to_evaluate)
        if hasattr(optimizer, "parametrization"):
            raise ValueError(
                "Give NevergradSearch an optimizer's class, and its arguments as `optimizer_kwargs`"
            )
        self._factory = optimizer
        self._options = dict(optimizer_kwargs or {})
        self._seed = seed

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        if spec.get("num_samples", -1) > 0:
            self._options.setdefault("budget", spec["num_samples"])
        return super().set_search_properties(metric, mode, config, **spec)

    def _has_native_space(self) -> bool:
        return type(self._space).__module__.startswith("nevergrad")

    def _start(self) -> None:
        import nevergrad

        parameters = self._space
        if not self._has_native_space():
            parameters = nevergrad.p.Dict(
                **{name: _parameter(domain) for name, domain in self._dimensions.items()}
            )
        if self._seed is not None:
            parameters.random_state.seed(self._seed)
        factory = self._factory or nevergrad.optimizers.NGOpt
        self.optimizer = factory(parameters, **{"budget": 100, **self._options})
        self.optimizer.enable_pickling()

    def _ask(self, preset: Point | None) -> tuple[Any, dict[str, Any]] | None:
        if preset is not None:
            candidate = self.optimizer.parametrization.spawn_child(preset)
        elif self._open and getattr(
            getattr(self.optimizer, "optim", self.optimizer), "no_parallelization", False
        ):
            return None
        else:
            candidate = self.optimizer.ask()
        return candidate, dict(candidate.value) if self._has_native_space() else self._config(candidate.value)

    def _tell(self, handle: Any, loss: float | None, result: dict[str, Any]) -> None:
        # Some optimizers wait for an answer to each question, so a failure is told as the worst loss so far.
        self._worst: float = max(getattr(self, "_worst", loss or 0.0), loss or 0.0)
        self.optimizer.tell(handle, self._worst if loss is None else loss)

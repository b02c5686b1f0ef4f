"""What the searchers that wrap a library have in common."""

import importlib
import math
import random
from types import ModuleType
from typing import Any, ClassVar

from obsray.train.storage import number
from obsray.tune.search import space as spaces
from obsray.tune.search.sample import Categorical, Domain, Normal, Range
from obsray.tune.search.searcher import Searcher
from obsray.tune.search.space import Point
from obsray.tune.session import DEFAULT_METRIC


def require(module: str, extra: str, user: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{user} needs {error.name}, which is not installed. Run: pip install 'obsray[{extra}]'",
            name=error.name,
        ) from error


def is_fixed(domain: Domain) -> bool:
    """Most libraries refuse a dimension that has only one value."""
    if isinstance(domain, Range):
        return domain.lower == domain.last
    return isinstance(domain, Categorical) and len(domain.categories) == 1


class Adapter(Searcher):
    """A subclass speaks to its library in points and in losses, for which lower is always better."""

    library: ClassVar[str]
    extra: ClassVar[str]
    unbounded: ClassVar[bool] = False
    """Whether the library can search a normal distribution."""

    def __init__(
        self,
        space: Any,
        metric: str | None,
        mode: str | None,
        points_to_evaluate: list[dict[str, Any]] | None,
    ) -> None:
        super().__init__(metric, mode)
        require(self.library, self.extra, type(self).__name__)
        self._space = space
        self._presets = list(points_to_evaluate or [])
        self._dimensions: dict[str, Domain] = {}
        self._open: dict[str, Any] = {}
        self._started = False
        self._rng = random.Random(0)

    def _start(self) -> None:
        """Set the library up for `self._dimensions`."""
        raise NotImplementedError

    def _ask(self, preset: Point | None) -> tuple[Any, dict[str, Any]] | None:
        """A handle and a configuration, at the preset point if there is one; `None` to wait."""
        raise NotImplementedError

    def _tell(self, handle: Any, loss: float | None, result: dict[str, Any]) -> None:
        """`loss` is `None` for a trial that failed or has no finite score."""
        raise NotImplementedError

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        if self._space is None:
            self._space = config
        elif spaces.dimensions(config) and config is not self._space:
            raise ValueError(
                f"{type(self).__name__} has a `space` already, so `param_space` may hold only constants"
            )
        self._ensure_started()
        return True

    def _ensure_started(self) -> None:
        if self._started:
            return
        name = type(self).__name__
        if self.mode is None:
            raise ValueError(f"{name} needs `metric` and `mode`: give them to it, or to TuneConfig")
        if spaces.has_grid(self._space):
            raise ValueError(f"{name} cannot search a grid_search: use tune.choice in its place")
        found = spaces.dimensions(self._space)
        self._dimensions = {key: domain for key, domain in found.items() if not is_fixed(domain)}
        for key, domain in self._dimensions.items():
            if isinstance(domain, Normal) and not self.unbounded:
                raise ValueError(
                    f"{name} needs bounds, and {key!r} is a normal distribution: use tune.uniform"
                )
        if not self._dimensions and not self._has_native_space():
            raise ValueError(
                f"{name} has nothing to search: the space has no distribution such as tune.uniform"
            )
        self._start()
        self._started = True

    def _has_native_space(self) -> bool:
        return False

    def _config(self, point: Point) -> dict[str, Any]:
        def coordinate(name: str, domain: Domain) -> Any:
            return point[name] if name in point else domain.draw(self._rng)

        return dict(spaces.choose(self._space, coordinate))

    def _point(self, config: dict[str, Any]) -> Point:
        """A coordinate for every dimension: those that the configuration leaves out are drawn at random."""
        if self._has_native_space():
            return config
        given = spaces.point_of(self._space, config)
        for name, value in given.items():
            domain = self._dimensions.get(name)
            if isinstance(domain, Range) and not domain.lower <= value <= domain.last:
                raise ValueError(f"{name}={value} lies outside its range, {domain.lower} to {domain.last}")
        return {name: given.get(name, domain.draw(self._rng)) for name, domain in self._dimensions.items()}

    def _loss(self, value: float | None) -> float | None:
        if value is None or not math.isfinite(value):
            return None
        return -value if self.mode == "max" else value

    def _loss_in(self, result: dict[str, Any] | None) -> float | None:
        return self._loss(number(result or {}, self.metric or DEFAULT_METRIC))

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        self._ensure_started()
        asked = self._ask(self._point(self._presets.pop(0)) if self._presets else None)
        if asked is None:
            return None
        self._open[trial_id], config = asked
        return config

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if trial_id in self._open:
            self._tell(self._open.pop(trial_id), None if error else self._loss_in(result), result or {})

    def add_evaluated_point(
        self,
        parameters: dict[str, Any],
        value: float,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        self._ensure_started()
        if (asked := self._ask(self._point(parameters))) is not None:
            self._tell(asked[0], None if error or pruned else self._loss(value), {})

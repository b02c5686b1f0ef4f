"""The distributions that a search space is made of."""

import math
import random
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from obsray.base import signatures

GRID = "grid_search"


def seed_from(random_state: Any) -> int:
    """A seed, from an int or a numpy generator.

    Without one it comes from the global state that users seed.
    """
    if random_state is None:
        numpy = sys.modules.get("numpy")
        return random.getrandbits(31) if numpy is None else int(numpy.random.randint(1 << 31))
    if hasattr(random_state, "__index__"):
        return int(random_state)
    return int(random_state.random() * (1 << 31))


class Sampler:
    """Describes a domain's distribution to the searchers of other libraries, which know it by its `str`."""

    def __str__(self) -> str:
        return type(self).__name__


class Uniform(Sampler):
    pass


class LogUniform(Sampler):
    pass


@dataclass
class Quantized(Sampler):
    """Another distribution, rounded to multiples of `q`."""

    sampler: Sampler
    q: float

    def get_sampler(self) -> Sampler:
        return self.sampler


class Domain:
    """Where one value of a configuration comes from."""

    def get_sampler(self) -> Sampler:
        return Uniform()

    @property
    def sampler(self) -> Sampler:
        return self.get_sampler()

    def cast(self, value: Any) -> Any:
        return value

    def is_valid(self, value: Any) -> bool:
        return True

    def draw(self, rng: random.Random) -> Any:
        """A coordinate: the value itself, or for a choice its position."""
        raise NotImplementedError

    def value(self, coordinate: Any) -> Any:
        return coordinate

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        rng = random.Random(seed_from(random_state))
        values = [self.value(self.draw(rng)) for _ in range(size)]
        return values[0] if size == 1 else values


def _multiple(value: float, q: float) -> float:
    """The nearest multiple of `q`, without the noise that makes three tenths 0.30000000000000004."""
    return float(f"{round(value / q) * q:.14g}")


class Range(Domain):
    """Numbers from `lower` to `last`, both included."""

    def __init__(
        self, lower: float, upper: float, *, integer: bool = False, log: bool = False, q: float | None = None
    ) -> None:
        if not (math.isfinite(lower) and math.isfinite(upper) and lower <= upper):
            raise ValueError(f"There is no value to sample from {lower} up to {upper}")
        if log and lower <= 0:
            raise ValueError(f"A logarithmic range needs a lower bound above 0; got {lower}")
        if q is not None:
            if not q > 0:
                raise ValueError(f"`q` must be above 0; got {q}")
            first, last = math.ceil(lower / q - 1e-9), math.floor(upper / q + 1e-9)
            if first > last:
                raise ValueError(f"No multiple of {q} lies between {lower} and {upper}")
            lower, upper = _multiple(max(first, 1) * q if log else first * q, q), _multiple(last * q, q)
        self.lower: float = int(lower) if integer else float(lower)
        self.upper: float = int(upper) if integer else float(upper)
        self.integer, self.log = integer, log
        self.q = q or (1 if integer else None)

    @property
    def last(self) -> float:
        return self.upper

    def get_sampler(self) -> Sampler:
        shape = LogUniform() if self.log else Uniform()
        return Quantized(shape, self.q) if self.q and self.last == self.upper else shape

    def cast(self, value: Any) -> float:
        return int(value) if self.integer else float(value)

    def is_valid(self, value: float) -> bool:
        return self.lower <= value <= self.last

    def draw(self, rng: random.Random) -> float:
        return self.from_unit(rng.random())

    def value(self, coordinate: float) -> float:
        """The nearest number that the range holds."""
        nearest = min(max(_multiple(coordinate, self.q) if self.q else coordinate, self.lower), self.last)
        return self.cast(nearest)

    def _ends(self) -> tuple[float, float]:
        # Half a step more at each end gives the first and last multiples a full share.
        margin = (self.q or 0) / 2
        lower, upper = self.lower - margin, self.last + margin
        return (math.log(lower), math.log(upper)) if self.log else (lower, upper)

    def from_unit(self, fraction: float) -> float:
        lower, upper = self._ends()
        position = lower + fraction * (upper - lower)
        return self.value(math.exp(position) if self.log else position)

    def to_unit(self, value: float) -> float:
        lower, upper = self._ends()
        return ((math.log(value) if self.log else value) - lower) / (upper - lower) if upper > lower else 0.5

    def __repr__(self) -> str:
        return f"Range({self.lower}, {self.last}, log={self.log}, q={self.q})"


class Float(Range):
    """Real numbers. The methods give the same range with another distribution."""

    def uniform(self) -> "Float":
        return Float(self.lower, self.upper, q=self.q)

    def loguniform(self, base: float = 10) -> "Float":
        return Float(self.lower, self.upper, log=True, q=self.q)

    def quantized(self, q: float) -> "Float":
        return Float(self.lower, self.upper, log=self.log, q=q)


class Integer(Range):
    """Whole numbers. Without `q`, `upper` is left out, as in `range`."""

    def __init__(self, lower: int, upper: int, *, log: bool = False, q: int | None = None) -> None:
        if q is None and upper <= lower:
            raise ValueError(
                f"There is no whole number from {lower} to below {upper}: the upper bound is left out"
            )
        self._step = q
        super().__init__(lower, upper, integer=True, log=log, q=q)

    @property
    def last(self) -> float:
        return self.upper - (self._step is None)

    def is_valid(self, value: int) -> bool:  # type: ignore[override]
        return super().is_valid(value)

    def uniform(self) -> "Integer":
        return Integer(int(self.lower), int(self.upper), q=self._step)

    def loguniform(self, base: float = 10) -> "Integer":
        return Integer(int(self.lower), int(self.upper), log=True, q=self._step)

    def quantized(self, q: int) -> "Integer":
        return Integer(int(self.lower), int(self.upper), log=self.log, q=q)


class Normal(Domain, Sampler):
    """A normal distribution. It has no bounds, so it is its own `Sampler`."""

    def __init__(self, mean: float, sd: float, q: float | None = None) -> None:
        if not sd > 0 or (q is not None and not q > 0):
            raise ValueError(f"`sd` and `q` must be above 0; got {sd} and {q}")
        self.mean, self.sd, self.q = mean, sd, q

    def get_sampler(self) -> Sampler:
        return Quantized(self, self.q) if self.q else self

    def draw(self, rng: random.Random) -> float:
        return rng.gauss(self.mean, self.sd)

    def value(self, coordinate: float) -> float:
        return _multiple(coordinate, self.q) if self.q else float(coordinate)

    def __repr__(self) -> str:
        return f"Normal({self.mean}, {self.sd}, q={self.q})"


class Categorical(Domain):
    """One of several values. A value may be a space itself, which then applies only when it is chosen."""

    def __init__(self, categories: Iterable[Any]) -> None:
        self.categories = list(categories)
        if not self.categories:
            raise ValueError("`choice` needs at least one value")

    def uniform(self) -> "Categorical":
        return self

    def is_valid(self, value: Any) -> bool:
        return value in self.categories

    def draw(self, rng: random.Random) -> int:
        return rng.randrange(len(self.categories))

    def value(self, coordinate: int) -> Any:
        return self.categories[int(coordinate)]

    def from_unit(self, fraction: float) -> int:
        return min(max(int(fraction * len(self.categories)), 0), len(self.categories) - 1)

    def to_unit(self, position: int) -> float:
        return (position + 0.5) / len(self.categories)

    def __repr__(self) -> str:
        return f"choice({self.categories!r})"


class Function(Domain):
    """A value worked out by the user's function, which may read the rest of the configuration."""

    def __init__(self, func: Callable[..., Any]) -> None:

        if not callable(func):
            raise TypeError(f"`sample_from` needs a function; got {func!r}")
        self.func = func
        try:
            signatures.signature(func).bind(None)
            self._takes_config = True
        except (TypeError, ValueError):
            self._takes_config = False

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        values = [self.func(config) if self._takes_config else self.func() for _ in range(size)]
        return values[0] if size == 1 else values

    def __repr__(self) -> str:
        return f"sample_from({self.func!r})"


def uniform(lower: float, upper: float) -> Float:
    """A number between the bounds, all equally likely."""
    return Float(lower, upper)


def quniform(lower: float, upper: float, q: float) -> Float:
    """Multiples of `q`, both bounds included."""
    return Float(lower, upper, q=q)


def loguniform(lower: float, upper: float, base: float = 10) -> Float:
    """Uniform in the logarithm. The base makes no difference to that."""
    return Float(lower, upper, log=True)


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Float:
    """A multiple of `q`, uniform in the logarithm."""
    return Float(lower, upper, log=True, q=q)


def randint(lower: int, upper: int) -> Integer:
    """`upper` is left out, as in `range`."""
    return Integer(lower, upper)


def lograndint(lower: int, upper: int, base: float = 10) -> Integer:
    """A whole number, uniform in the logarithm. `upper` is left out."""
    return Integer(lower, upper, log=True)


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """Multiples of `q`, both bounds included."""
    return Integer(lower, upper, q=q)


def qlograndint(lower: int, upper: int, q: int, base: float = 10) -> Integer:
    """A whole multiple of `q`, uniform in the logarithm."""
    return Integer(lower, upper, log=True, q=q)


def randn(mean: float = 0.0, sd: float = 1.0) -> Normal:
    """A normally distributed number, with this mean and standard deviation."""
    return Normal(mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Normal:
    """A normally distributed number, rounded to a multiple of `q`."""
    return Normal(mean, sd, q)


def choice(categories: Iterable[Any]) -> Categorical:
    """One of the given values, each equally likely."""
    return Categorical(categories)


def sample_from(func: Callable[..., Any]) -> Function:
    """The value that `func` returns. It may take the trial's config, to depend on other values."""
    return Function(func)


def grid_search(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Every value, combined with every value of the other grids."""
    return {GRID: list(values)}

"""Action distributions. torch's own check their arguments on every step, which costs more than a small
network.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import gymnasium
import torch
from torch import Tensor

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Distribution:
    """One distribution for each row of `action_dist_inputs`."""

    def __init__(self, logits: Tensor) -> None:
        raise NotImplementedError

    @classmethod
    def from_logits(cls, logits: Tensor) -> Self:
        return cls(logits)

    def sample(self) -> Tensor:
        raise NotImplementedError

    def mode(self) -> Tensor:
        raise NotImplementedError

    def logp(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor:
        raise NotImplementedError

    def kl(self, other: Self) -> Tensor:
        raise NotImplementedError

    def to_deterministic(self) -> "Deterministic":
        return Deterministic(self.mode())


class Deterministic(Distribution):
    """Always gives the same action."""

    def __init__(self, logits: Tensor) -> None:
        self._value = logits

    def sample(self) -> Tensor:
        return self._value

    mode = sample


class TorchCategorical(Distribution):
    """One choice among several actions, from logits."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    @functools.cached_property
    def _logp(self) -> Tensor:
        # A masked action has a logit of minus infinity, which times a probability of zero would be NaN.
        return self._logits.log_softmax(-1).clamp(min=-1e30)

    def sample(self) -> Tensor:
        # The Gumbel trick: it needs no softmax, and this runs at every step of an environment.
        return (self._logits - torch.empty_like(self._logits).exponential_().log_()).argmax(-1)

    def mode(self) -> Tensor:
        return self._logits.argmax(-1)

    def logp(self, value: Tensor) -> Tensor:
        return self._logp.gather(-1, value.long().unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self._logp.exp() * self._logp).sum(-1)

    def kl(self, other: Self) -> Tensor:
        return (self._logp.exp() * (self._logp - other._logp)).sum(-1)


class TorchDiagGaussian(Distribution):
    """The first half of each row is the means, and the second the logarithms of the standard deviations."""

    def __init__(self, logits: Tensor) -> None:
        self._mean, self._log_std = logits.chunk(2, -1)
        self._std = self._log_std.exp()

    def sample(self) -> Tensor:
        return self._mean + self._std * torch.randn_like(self._mean)

    def mode(self) -> Tensor:
        return self._mean

    def logp(self, value: Tensor) -> Tensor:
        return -(((value - self._mean) / self._std).square() / 2 + self._log_std + _LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self._log_std + 0.5 + _LOG_ROOT_TWO_PI).sum(-1)

    def kl(self, other: Self) -> Tensor:
        spread = (self._std.square() + (self._mean - other._mean).square()) / (2 * other._std.square())
        return (other._log_std - self._log_std + spread - 0.5).sum(-1)


class TorchMultiCategorical(Distribution):
    """Several independent choices, from their logits side by side."""

    sizes: Sequence[int] = ()

    def __init__(self, logits: Tensor) -> None:
        self._parts = [TorchCategorical(part) for part in torch.split(logits, list(self.sizes), -1)]

    def sample(self) -> Tensor:
        return torch.stack([part.sample() for part in self._parts], -1)

    def mode(self) -> Tensor:
        return torch.stack([part.mode() for part in self._parts], -1)

    def logp(self, value: Tensor) -> Tensor:
        return torch.stack([part.logp(value[..., index]) for index, part in enumerate(self._parts)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self._parts]).sum(0)

    def kl(self, other: Self) -> Tensor:
        return torch.stack(
            [own.kl(theirs) for own, theirs in zip(self._parts, other._parts, strict=True)]
        ).sum(0)


def for_space(space: Any) -> tuple[type[Distribution], int]:
    """The distribution over an action space, and how many inputs it takes."""
    if isinstance(space, gymnasium.spaces.Discrete):
        return TorchCategorical, int(space.n)
    if isinstance(space, gymnasium.spaces.Box):
        return TorchDiagGaussian, 2 * math.prod(space.shape)
    if isinstance(space, gymnasium.spaces.MultiDiscrete):
        sizes = space.nvec.ravel().tolist()
        return type("TorchMultiCategorical", (TorchMultiCategorical,), {"sizes": sizes}), sum(sizes)
    raise ValueError(f"The action space must be Discrete, MultiDiscrete or Box; got {space}")

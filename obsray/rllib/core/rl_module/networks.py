"""The layers of the default modules."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from obsray.rllib.core.rl_module.default_model_config import DefaultModelConfig

_ACTIVATIONS = {
    "linear": None,
    None: None,
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
    "gelu": nn.GELU,
}
_FILTERS = [[16, 8, 4], [32, 4, 2], [64, 3, 2]]
_SMALLEST_IMAGE = 32


def settings(model_config: Mapping[str, Any], also: Sequence[str] = ()) -> DefaultModelConfig:
    own = {key: value for key, value in model_config.items() if key not in also}
    if unknown := set(own) - set(DefaultModelConfig.__dataclass_fields__):
        raise ValueError(f"The default module does not support {sorted(unknown)} in `model_config`")
    return DefaultModelConfig(**own)


def _activation(name: str | None) -> list[nn.Module]:
    if name not in _ACTIVATIONS:
        raise ValueError(f"There is no activation {name!r}; there are {[key for key in _ACTIVATIONS if key]}")
    kind = _ACTIVATIONS[name]
    return [kind()] if kind else []


def _dense(sizes: Sequence[int], activation: str, layernorm: bool = False) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for index, width in enumerate(sizes[1:]):
        layers += [
            nn.Linear(sizes[index], width),
            *([nn.LayerNorm(width)] if layernorm else []),
            *_activation(activation),
        ]
    return layers


class _Input(nn.Module):
    """Prepares observations for a network's first layer."""

    def __init__(self, image: bool, bytes_: bool) -> None:
        super().__init__()
        self._image, self._bytes = image, bytes_

    def forward(self, obs: Tensor) -> Tensor:
        if not self._image:
            return obs.float().reshape(len(obs), -1)
        return (obs.float() / 128 - 1 if self._bytes else obs.float()).permute(0, 3, 1, 2)


def encoder(space: Any, config: DefaultModelConfig) -> tuple[nn.Module, int]:
    """From observations to embeddings, and their width."""
    shape = space.shape
    if len(shape) != 3 or not (config.conv_filters or min(shape[:2]) >= _SMALLEST_IMAGE):
        sizes = [math.prod(shape), *config.fcnet_hiddens]
        layers = _dense(sizes, config.fcnet_activation, config.fcnet_use_layernorm)
        return nn.Sequential(_Input(False, False), *layers), sizes[-1]
    channels, layers = shape[2], [_Input(True, space.dtype == np.uint8)]
    for width, kernel, stride, *_ in config.conv_filters or _FILTERS:
        padding: Any = (np.broadcast_to(kernel, 2) // 2).tolist()
        layers += [nn.Conv2d(channels, width, kernel, stride, padding), *_activation(config.conv_activation)]
        channels = width
    network = nn.Sequential(*layers, nn.Flatten())
    with torch.no_grad():
        return network, network(torch.zeros(1, *shape)).shape[1]


def head(inputs: int, outputs: int, config: DefaultModelConfig) -> nn.Module:
    sizes = [inputs, *config.head_fcnet_hiddens]
    return nn.Sequential(*_dense(sizes, config.head_fcnet_activation), nn.Linear(sizes[-1], outputs))

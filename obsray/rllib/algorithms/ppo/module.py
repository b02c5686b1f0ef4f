"""PPO's default network: a policy and a value function."""

from typing import Any

import torch
from torch import Tensor

from obsray.rllib.core import distributions
from obsray.rllib.core.columns import Columns
from obsray.rllib.core.rl_module import networks
from obsray.rllib.core.rl_module.apis import ValueFunctionAPI
from obsray.rllib.core.rl_module.rl_module import RLModule, Tensors


class DefaultPPOTorchRLModule(RLModule, ValueFunctionAPI):
    """Networks that give a distribution of actions and a state's value."""

    def setup(self) -> None:
        config = networks.settings(self.model_config)
        kind, inputs = distributions.for_space(self.action_space)
        self._gaussian, self._log_std_limit = (
            kind is distributions.TorchDiagGaussian,
            config.log_std_clip_param,
        )
        free = self._gaussian and config.free_log_std
        self.log_std = torch.nn.Parameter(torch.zeros(inputs // 2)) if free else None
        self.encoder, width = networks.encoder(self.observation_space, config)
        self.vf_encoder = (
            None if config.vf_share_layers else networks.encoder(self.observation_space, config)[0]
        )
        self.pi = networks.head(width, inputs // 2 if free else inputs, config)
        self.vf = networks.head(width, 1, config)

    def _forward(self, batch: Tensors, **kwargs: Any) -> Tensors:
        embeddings = self.encoder(batch[Columns.OBS])
        inputs = self.pi(embeddings)
        if self._gaussian:
            mean, log_std = (
                inputs.chunk(2, -1) if self.log_std is None else (inputs, self.log_std.expand_as(inputs))
            )
            inputs = torch.cat([mean, log_std.clamp(-self._log_std_limit, self._log_std_limit)], -1)
        return {Columns.ACTION_DIST_INPUTS: inputs, Columns.EMBEDDINGS: embeddings}

    def compute_values(self, batch: Tensors, embeddings: Any = None) -> Tensor:
        if self.vf_encoder is not None or embeddings is None:
            embeddings = (self.encoder if self.vf_encoder is None else self.vf_encoder)(batch[Columns.OBS])
        values: Tensor = self.vf(embeddings).squeeze(-1)
        return values

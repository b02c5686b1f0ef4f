"""DQN's default network. A subclass that replaces `setup` and `compute_q_values` keeps its exploration."""

from typing import Any

import torch
from torch import Tensor

from obsray.rllib.core.columns import Columns
from obsray.rllib.core.rl_module import networks
from obsray.rllib.core.rl_module.apis import QNetAPI
from obsray.rllib.core.rl_module.rl_module import RLModule, Tensors
from obsray.rllib.core.schedules import value_at


class DefaultDQNTorchRLModule(RLModule, QNetAPI):
    """A network that gives a value for each action."""

    def setup(self) -> None:
        config = networks.settings(self.model_config, also=("dueling", "epsilon"))
        self.encoder, width = networks.encoder(self.observation_space, config)
        self.af = networks.head(width, int(self.action_space.n), config)
        self.vf = networks.head(width, 1, config) if self.model_config.get("dueling") else None

    def compute_q_values(self, batch: Tensors) -> dict[str, Tensor]:
        embeddings = self.encoder(batch[Columns.OBS])
        values = self.af(embeddings)
        if self.vf is not None:
            values = self.vf(embeddings) + values - values.mean(-1, keepdim=True)
        return {Columns.QF_PREDS: values}

    def _forward_inference(self, batch: Tensors, **kwargs: Any) -> Tensors:
        return {Columns.ACTIONS: self.compute_q_values(batch)[Columns.QF_PREDS].argmax(-1)}

    def _forward_exploration(self, batch: Tensors, t: int = 0, **kwargs: Any) -> Tensors:
        greedy = self._forward_inference(batch)[Columns.ACTIONS]
        at_random = torch.rand(len(greedy)) < value_at(self.model_config["epsilon"], t)
        return {
            Columns.ACTIONS: torch.where(
                at_random, torch.randint_like(greedy, int(self.action_space.n)), greedy
            )
        }

    def _forward_train(self, batch: Tensors, **kwargs: Any) -> Tensors:
        return self.compute_q_values(batch)

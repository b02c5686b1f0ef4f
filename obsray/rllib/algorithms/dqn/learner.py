"""DQN's loss: the temporal-difference error against a target network."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from obsray.rllib.core.columns import Columns
from obsray.rllib.core.learner.learner import Learner
from obsray.rllib.core.rl_module.rl_module import Tensors

TD_ERROR = "td_error"


class DQNTorchLearner(Learner):
    """Trains a Q-network, and keeps the target network that follows it."""

    config: Any

    def build(self) -> None:
        self.target = copy.deepcopy(self.module).requires_grad_(False).eval()
        self._updated_at = self._updates = 0

    def targets(self, batch: Tensors) -> Tensor:
        """Only termination makes the future worth nothing: after a truncation it still counts."""
        following = {Columns.OBS: batch[Columns.NEXT_OBS]}
        with torch.no_grad():
            values = self.target.compute_q_values(following)[Columns.QF_PREDS]
            chooser = (
                self.module.compute_q_values(following)[Columns.QF_PREDS] if self.config.double_q else values
            )
            best = values.gather(1, chooser.argmax(1, keepdim=True)).squeeze(1)
            discounts = self.config.gamma ** batch[Columns.N_STEP] * ~batch[Columns.TERMINATEDS]
            targets: Tensor = batch[Columns.REWARDS] + discounts * best
        return targets

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: Tensors, fwd_out: Tensors
    ) -> Tensor:
        taken = fwd_out[Columns.QF_PREDS].gather(1, batch[Columns.ACTIONS].long().unsqueeze(1)).squeeze(1)
        targets = self.targets(batch)
        measure: Any = functional.huber_loss if config.td_error_loss_fn == "huber" else functional.mse_loss
        loss: Tensor = (batch[Columns.WEIGHTS] * measure(taken, targets, reduction="none")).mean()
        taken = taken.detach()
        self._errors = (taken - targets).abs()
        self.log(
            qf_loss=loss,
            qf_mean=taken.mean(),
            qf_min=taken.min(),
            qf_max=taken.max(),
            td_error_mean=self._errors.mean(),
        )
        return loss

    def after_update(self, metrics: dict[str, Any]) -> dict[str, Any]:
        if self.timesteps - self._updated_at >= self.config.target_network_update_freq:
            self._updated_at, self._updates = self.timesteps, self._updates + 1
            online = self.module.state_dict()
            for name, tensor in self.target.state_dict().items():
                tensor.copy_(
                    tensor.lerp(online[name], self.config.tau) if tensor.is_floating_point() else online[name]
                )
        return {
            TD_ERROR: self._errors.cpu().numpy(),
            "num_target_updates": self._updates,
            "last_target_update_ts": self._updated_at,
        }

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {
            "target": self.target.get_state(),
            "target_updates": (self._updated_at, self._updates),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.target.set_state(state["target"])
        self._updated_at, self._updates = state["target_updates"]

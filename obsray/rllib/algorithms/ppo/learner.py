"""PPO's loss: the clipped surrogate, a value loss, an entropy bonus, and an adaptive penalty on
divergence.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from obsray.rllib.algorithms.ppo.advantages import advantages, run_ends
from obsray.rllib.core.batches import Array
from obsray.rllib.core.columns import Columns
from obsray.rllib.core.learner.learner import Learner
from obsray.rllib.core.rl_module.rl_module import Tensors
from obsray.rllib.core.schedules import value_at

_VALUE_CHUNK = 4096
_UNUSED = (Columns.NEXT_OBS, Columns.EPS_ID)


class PPOTorchLearner(Learner):
    """Trains a policy and a value function, and keeps the coefficient of the penalty."""

    config: Any

    def build(self) -> None:
        self.kl_coeff: float = self.config.kl_coeff if self.config.use_kl_loss else 0.0

    def _values(self, obs: Tensor) -> Array:
        with torch.no_grad():
            parts = [
                self.module.compute_values({Columns.OBS: part}) for part in torch.split(obs, _VALUE_CHUNK)
            ]
        return torch.cat(parts).reshape(len(obs)).cpu().numpy()

    def prepare(self, batch: Tensors) -> Tensors:
        if Columns.ACTION_DIST_INPUTS not in batch:
            raise KeyError(
                f"For PPO, {type(self.module).__name__} must return 'action_dist_inputs' when it explores"
            )
        rewards, terminateds, ids = (
            batch[key].cpu().numpy() for key in (Columns.REWARDS, Columns.TERMINATEDS, Columns.EPS_ID)
        )
        values, ends = self._values(batch[Columns.OBS]), run_ends(ids)
        next_values = np.roll(values, -1)
        next_values[ends] = self._values(batch[Columns.NEXT_OBS][torch.as_tensor(ends, device=self.device)])
        gains = advantages(
            rewards, values, next_values, terminateds, ends, self.config.gamma, self.config.lambda_
        )
        self._explained = max(-1.0, 1 - float(gains.var()) / max(float((gains + values).var()), 1e-8))
        self._entropy_coeff = value_at(self.config.entropy_coeff, self.timesteps)
        added = {
            Columns.ADVANTAGES: (gains - gains.mean()) / max(gains.std(), 1e-4),
            Columns.VALUE_TARGETS: gains + values,
        }
        kept = {key: column for key, column in batch.items() if key not in _UNUSED}
        return kept | {key: torch.as_tensor(column, device=self.device) for key, column in added.items()}

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: Tensors, fwd_out: Tensors
    ) -> Tensor:
        new = self.module.get_train_action_dist_cls().from_logits(fwd_out[Columns.ACTION_DIST_INPUTS])
        old = self.module.get_exploration_action_dist_cls().from_logits(batch[Columns.ACTION_DIST_INPUTS])
        ratio = (new.logp(batch[Columns.ACTIONS]) - batch[Columns.ACTION_LOGP]).exp()
        clipped = ratio.clamp(1 - config.clip_param, 1 + config.clip_param)
        policy_loss = -torch.min(
            ratio * batch[Columns.ADVANTAGES], clipped * batch[Columns.ADVANTAGES]
        ).mean()
        values = self.module.compute_values(batch, embeddings=fwd_out.get(Columns.EMBEDDINGS))
        errors = (values.reshape(-1) - batch[Columns.VALUE_TARGETS]).square()
        vf_loss, entropy, kl = (
            errors.clamp(max=config.vf_clip_param).mean(),
            new.entropy().mean(),
            old.kl(new).mean(),
        )
        self.log(
            policy_loss=policy_loss,
            vf_loss=vf_loss,
            vf_loss_unclipped=errors.mean(),
            entropy=entropy,
            mean_kl_loss=kl,
        )
        loss: Tensor = policy_loss + config.vf_loss_coeff * vf_loss
        if self._entropy_coeff:
            loss = loss - self._entropy_coeff * entropy
        return loss + self.kl_coeff * kl if self.kl_coeff else loss

    def after_update(self, metrics: dict[str, Any]) -> dict[str, Any]:
        kl = metrics.get("mean_kl_loss", self.config.kl_target)
        if kl > 2 * self.config.kl_target:
            self.kl_coeff *= 1.5
        elif kl < self.config.kl_target / 2:
            self.kl_coeff /= 2
        return {
            "curr_kl_coeff": self.kl_coeff,
            "curr_entropy_coeff": self._entropy_coeff,
            "vf_explained_var": self._explained,
        }

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"kl_coeff": self.kl_coeff}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if self.config.use_kl_loss:
            self.kl_coeff = state["kl_coeff"]

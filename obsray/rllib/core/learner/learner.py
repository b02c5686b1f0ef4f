"""What turns batches into better weights."""

import copy
import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from obsray.rllib.core import DEFAULT_MODULE_ID
from obsray.rllib.core.batches import Array, Batch, size
from obsray.rllib.core.rl_module.rl_module import RLModuleSpec, Tensors
from obsray.rllib.core.schedules import value_at

if TYPE_CHECKING:
    from obsray.rllib.algorithms.algorithm_config import AlgorithmConfig

Update = Generator[Array, Array, dict[str, Any]]
"""Yields each array that all learners must agree on, is sent their mean, and returns its metrics."""


class Learner:
    """Subclass this and define `compute_loss_for_module` for a loss of your own."""

    def __init__(
        self, config: "AlgorithmConfig", spec: RLModuleSpec, weights: dict[str, Array], rank: int = 0
    ) -> None:
        self.config = config
        self.device = torch.device("cuda" if config.num_gpus_per_learner else "cpu")
        self.module: Any = spec.build().to(self.device).eval()
        self.module.set_state(weights)
        self.timesteps = 0
        """Steps sampled so far, which schedules go by."""
        self._shared = config.num_learners > 1
        self._parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        self._rng = np.random.default_rng(None if config.seed is None else [config.seed, rank])
        self._logged: defaultdict[str, list[Tensor]] = defaultdict(list)
        self.optimizer = self.configure_optimizer()
        self.build()

    def build(self) -> None:
        """Make whatever the loss needs beside the module."""

    def configure_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self._parameters, eps=self.config.adam_epsilon, fused=True)

    def prepare(self, batch: Tensors) -> Tensors:
        """Add columns that depend on the whole batch, before it is cut into minibatches."""
        return batch

    def compute_loss_for_module(
        self, *, module_id: str, config: Any, batch: Tensors, fwd_out: Tensors
    ) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define `compute_loss_for_module`")

    def after_update(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Given this update's metrics, the same on every learner; returns more."""
        return {}

    def log(self, **values: Tensor) -> None:
        """Metrics of one minibatch. The update reports their means."""
        for name, value in values.items():
            self._logged[name].append(value.detach())

    def update(self, batch: Batch, timesteps: int) -> Update:
        self.timesteps, config = timesteps, self.config
        rate = value_at(config.lr, timesteps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self._logged.clear()
        # Copied, because arrays from the object store are read-only.
        tensors = self.prepare(
            {key: torch.tensor(column, device=self.device) for key, column in batch.items()}
        )
        self.module.train()
        for minibatch in self._minibatches(tensors, size(batch)):
            outputs = self.module.forward_train(minibatch)
            loss = self.compute_loss_for_module(
                module_id=DEFAULT_MODULE_ID, config=config, batch=minibatch, fwd_out=outputs
            )
            if not math.isfinite(loss.item()):
                raise FloatingPointError(
                    f"The loss is {loss.item()} after {timesteps} steps, so the weights were "
                    "left as they were. "
                    "Look for NaN in rewards and observations, lower `lr`, or set `grad_clip`"
                )
            self.optimizer.zero_grad()
            torch.autograd.backward(loss)
            if self._shared:
                self._set_gradients((yield self._gradients()))
            self._clip()
            self.optimizer.step()
            self.log(total_loss=loss)
        self.module.eval()
        means = np.array([torch.stack(values).mean().item() for values in self._logged.values()])
        if self._shared:
            means = yield means
        metrics: dict[str, Any] = dict(zip(self._logged, means.tolist(), strict=True))
        return metrics | {"default_optimizer_learning_rate": rate} | self.after_update(metrics)

    def _minibatches(self, batch: Tensors, rows: int) -> Iterator[Tensors]:
        count = max(round(rows / (self.config.minibatch_size or rows)), 1)
        for _ in range(self.config.num_epochs):
            if count == 1:
                yield batch
                continue
            order = self._rng.permutation(rows) if self.config.shuffle_batch_per_epoch else np.arange(rows)
            parts = {key: column[order].tensor_split(count) for key, column in batch.items()}
            yield from ({key: part[index] for key, part in parts.items()} for index in range(count))

    def _gradients(self) -> Array:
        each = (torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters)
        return torch.cat([gradient.reshape(-1) for gradient in each]).cpu().numpy()

    def _set_gradients(self, flat: Array) -> None:
        parts = torch.split(torch.tensor(flat, device=self.device), [p.numel() for p in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)

    def _clip(self) -> None:
        limit, by = self.config.grad_clip, self.config.grad_clip_by
        if limit is None:
            return
        if by == "value":
            torch.nn.utils.clip_grad_value_(self._parameters, limit)
        elif by == "norm":
            for parameter in self._parameters:
                torch.nn.utils.clip_grad_norm_(parameter, limit)
        else:
            norm = torch.nn.utils.clip_grad_norm_(self._parameters, limit, foreach=True)
            self.log(gradients_default_optimizer_global_norm=norm)

    def get_state(self) -> dict[str, Any]:
        moments = self.optimizer.state_dict()["state"]
        arrays = {
            index: {
                name: value.cpu().numpy().copy() if isinstance(value, Tensor) else copy.copy(value)
                for name, value in entry.items()
            }
            for index, entry in moments.items()
        }
        return {"weights": self.module.get_state(), "optimizer": arrays}

    def set_state(self, state: dict[str, Any]) -> None:
        """The optimizer's settings stay this configuration's, so that PBT's changes to them hold."""
        self.module.set_state(state["weights"])
        moments = {
            index: {
                name: torch.tensor(value) if isinstance(value, np.ndarray) else value
                for name, value in entry.items()
            }
            for index, entry in state["optimizer"].items()
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

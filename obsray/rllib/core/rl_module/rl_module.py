"""The network of an agent, with one forward pass for each use of it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from obsray.rllib.core import checkpoints, distributions
from obsray.rllib.core.batches import Array
from obsray.rllib.core.distributions import Distribution

Tensors = dict[str, Any]


def as_dict(model_config: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(model_config) and not isinstance(model_config, type):
        return dict(vars(model_config))
    return dict(model_config or {})


class RLModule(torch.nn.Module):
    """Make layers in `setup`, and define `_forward`, or each of the three passes that it stands for.

    A pass takes a batch of tensors. It returns `action_dist_inputs` to sample actions from, or the `actions`.
    """

    framework = "torch"

    def __init__(
        self,
        *,
        observation_space: Any = None,
        action_space: Any = None,
        inference_only: bool | None = None,
        learner_only: bool = False,
        model_config: Any = None,
        catalog_class: Any = None,
    ) -> None:
        super().__init__()
        if catalog_class is not None:
            raise ValueError("`catalog_class` is not supported: build the layers in `setup`")
        self.observation_space, self.action_space = observation_space, action_space
        self.inference_only = bool(inference_only)
        self.model_config = as_dict(model_config)
        self.action_dist_cls: type[Distribution] | None = None
        self.setup()

    def setup(self) -> None:
        """Make the layers."""

    def _forward(self, batch: Tensors, **kwargs: Any) -> Tensors:
        raise NotImplementedError(
            f"{type(self).__name__} must define `_forward`, or each of the three passes"
        )

    def _forward_inference(self, batch: Tensors, **kwargs: Any) -> Tensors:
        return self._forward(batch, **kwargs)

    def _forward_exploration(self, batch: Tensors, **kwargs: Any) -> Tensors:
        return self._forward(batch, **kwargs)

    def _forward_train(self, batch: Tensors, **kwargs: Any) -> Tensors:
        return self._forward(batch, **kwargs)

    def forward_inference(self, batch: Tensors, **kwargs: Any) -> Tensors:
        """For acting as well as it can."""
        with torch.no_grad():
            return self._forward_inference(batch, **kwargs)

    def forward_exploration(self, batch: Tensors, **kwargs: Any) -> Tensors:
        """For acting in order to learn. The keyword `t` is the number of steps sampled so far."""
        with torch.no_grad():
            return self._forward_exploration(batch, **kwargs)

    def forward_train(self, batch: Tensors, **kwargs: Any) -> Tensors:
        """For whatever the loss needs, with gradients."""
        return self._forward_train(batch, **kwargs)

    forward = forward_train

    def _distribution(self) -> type[Distribution]:
        if self.action_dist_cls is None:
            self.action_dist_cls = distributions.for_space(self.action_space)[0]
        return self.action_dist_cls

    def get_inference_action_dist_cls(self) -> type[Distribution]:
        return self._distribution()

    def get_exploration_action_dist_cls(self) -> type[Distribution]:
        return self._distribution()

    def get_train_action_dist_cls(self) -> type[Distribution]:
        return self._distribution()

    def get_state(self, *, inference_only: bool = False) -> dict[str, Array]:
        return {name: tensor.detach().cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def set_state(self, state: dict[str, Array]) -> None:
        self.load_state_dict({name: torch.tensor(array) for name, array in state.items()})

    def unwrapped(self) -> "RLModule":
        return self

    def save_to_path(self, path: checkpoints.Place | None = None, *, filesystem: Any = None) -> str:
        place = checkpoints.locate(path, filesystem)
        checkpoints.write(
            place, "module", {"spec": RLModuleSpec.from_module(self), "weights": self.get_state()}
        )
        return checkpoints.as_given(path, place)

    def restore_from_path(self, path: checkpoints.Place, *, filesystem: Any = None) -> None:
        self.set_state(checkpoints.read(checkpoints.locate(path, filesystem), "module")["weights"])

    @classmethod
    def from_checkpoint(cls, path: checkpoints.Place, filesystem: Any = None) -> "RLModule":
        """Needs no cluster and no environment.

        The folder holds a pickle, so it must be one that you trust.
        """
        saved = checkpoints.read(checkpoints.locate(path, filesystem), "module")
        module: RLModule = saved["spec"].build()
        module.set_state(saved["weights"])
        return module


@dataclass
class RLModuleSpec:
    """How to build a module. What is left out comes from the algorithm and the environment."""

    module_class: type[RLModule] | None = None
    observation_space: Any = None
    action_space: Any = None
    inference_only: bool = False
    model_config: Any = None
    load_state_path: str | None = None

    @classmethod
    def from_module(cls, module: RLModule) -> "RLModuleSpec":
        return cls(
            type(module), module.observation_space, module.action_space, model_config=module.model_config
        )

    def build(self) -> RLModule:
        if not (isinstance(self.module_class, type) and issubclass(self.module_class, RLModule)):
            raise ValueError(f"`module_class` must be a subclass of TorchRLModule; got {self.module_class!r}")
        module = self.module_class(
            observation_space=self.observation_space, action_space=self.action_space,
            inference_only=self.inference_only, model_config=self.model_config,
        )  # fmt: skip
        if self.load_state_path:
            module.restore_from_path(self.load_state_path)
        return module

"""What an algorithm needs of a module, beyond its three forward passes."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor


class ValueFunctionAPI(ABC):
    """For PPO."""

    @abstractmethod
    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        """One value for each observation.

        `embeddings` is what `forward_train` returned under that key, if anything.
        """


class QNetAPI(ABC):
    """For DQN. The learner keeps the target network, as a copy of the whole module."""

    @abstractmethod
    def compute_q_values(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Under `qf_preds`, a row for each observation with a value for each action."""

"""Data-parallel PyTorch. Needs the `train` extra."""

from obsray.train.torch.config import TorchConfig
from obsray.train.torch.devices import get_device, get_devices
from obsray.train.torch.loader import prepare_data_loader
from obsray.train.torch.model import backward, enable_reproducibility, prepare_model, prepare_optimizer
from obsray.train.torch.trainer import TorchTrainer

__all__ = [
    "TorchConfig",
    "TorchTrainer",
    "backward",
    "enable_reproducibility",
    "get_device",
    "get_devices",
    "prepare_data_loader",
    "prepare_model",
    "prepare_optimizer",
]

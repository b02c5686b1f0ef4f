"""The devices that this worker was given."""

import os

import torch

import obsray


def get_devices() -> list[torch.device]:
    own = [str(gpu) for gpu in obsray.get_gpu_ids()] if obsray.is_initialized() else []
    if not own or not torch.cuda.is_available():
        return [torch.device("cpu")]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    indexes = [visible.split(",").index(gpu) if visible else int(gpu) for gpu in own]
    return [torch.device("cuda", index) for index in sorted(indexes)]


def get_device() -> torch.device:
    return get_devices()[0]

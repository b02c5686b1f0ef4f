"""Distributed training, with Ray Train's API."""

from obsray.train.checkpoint import Checkpoint
from obsray.train.config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from obsray.train.result import Result

__all__ = ["Checkpoint", "CheckpointConfig", "FailureConfig", "Result", "RunConfig", "ScalingConfig"]

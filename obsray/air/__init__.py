"""Ray's older home for what Train and Tune share, and its home for the experiment trackers."""

from obsray.train.config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from obsray.train.result import Result

__all__ = ["CheckpointConfig", "FailureConfig", "Result", "RunConfig", "ScalingConfig"]

"""LightGBM in a function trainable."""

from obsray.train.lightgbm import RayTrainReportCallback


class TuneReportCheckpointCallback(RayTrainReportCallback):
    """Each round of boosting is one iteration of the trial."""

"""XGBoost in a function trainable."""

from obsray.train.xgboost import RayTrainReportCallback


class TuneReportCheckpointCallback(RayTrainReportCallback):
    """Each round of boosting is one iteration of the trial."""

"""`TuneError`, where Ray keeps it."""

from obsray.tune.tuner import TuneError

__all__ = ["TuneError"]

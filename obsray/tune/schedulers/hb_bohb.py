"""Where Ray keeps BOHB's scheduler."""

from obsray.tune.schedulers.hyperband import HyperBandForBOHB

__all__ = ["HyperBandForBOHB"]

"""Hyperparameter search, with Ray Tune's API."""

from obsray.base import lazy as _lazy

__getattr__, __dir__ = _lazy.exports(__name__)

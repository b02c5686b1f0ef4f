"""A graph's outputs, where Ray's examples import them from."""

from obsray.api.dag import MultiOutputNode

__all__ = ["MultiOutputNode"]

"""Helpers for those who write searchers and trainables."""

from obsray.tune.utils.util import flatten_dict, unflatten_dict, validate_save_restore

__all__ = ["flatten_dict", "unflatten_dict", "validate_save_restore"]

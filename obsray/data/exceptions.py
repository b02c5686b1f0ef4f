"""Errors of `obsray.data`."""

from obsray.base.exceptions import UserCodeException

__all__ = ["ExecutionError", "ReadError", "SchemaError", "UserCodeException"]


class ReadError(ValueError):
    """A file cannot be read, or could be read in more than one way."""


class SchemaError(ValueError):
    """A column is missing, or has types that do not go together."""


class ExecutionError(RuntimeError):
    """An operator cannot go on, for a reason outside the user's function."""

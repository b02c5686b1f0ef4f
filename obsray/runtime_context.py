"""Where the calling code runs, where Ray keeps it."""

from obsray.api.runtime_context import RuntimeContext, get_runtime_context

__all__ = ["RuntimeContext", "get_runtime_context"]

"""A distributed Python runtime with Ray's API, built around observability."""

from obsray import exceptions as exceptions  # Pickling an error imports it, which may be impossible by then.
from obsray.base import exit_status as _exit_status, lazy as _lazy
from obsray.telemetry.import_hooks import watch_opentelemetry as _watch_opentelemetry

__getattr__, __dir__ = _lazy.exports(__name__)

_watch_opentelemetry()
_exit_status.watch()

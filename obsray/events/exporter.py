"""The interface for adding a sink. `docs/export.md` has an example."""

from obsray.aggregator.export.interface import Batch, Exporter, Refused, Signal, TooLarge, Unavailable

__all__ = ["Batch", "Exporter", "Refused", "Signal", "TooLarge", "Unavailable"]

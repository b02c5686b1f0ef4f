"""Spans and log lines that go to the cluster's history, whatever providers the program has installed."""

from opentelemetry import trace

from obsray.telemetry.logs import Logger, get_logger
from obsray.telemetry.otel.tracer import Tracer

__all__ = ["Logger", "get_logger", "get_tracer"]


def get_tracer(name: str) -> trace.Tracer:
    """Unlike `opentelemetry.trace.get_tracer`, this one never gives way to the program's own provider."""
    return Tracer(name)

"""Spans of obsray's daemons, written after the fact and without importing OpenTelemetry."""

import os
import random
import time
from collections.abc import Mapping
from typing import Any

from obsray.telemetry import recorder, sampling
from obsray.telemetry.context import TraceParent
from obsray.telemetry.records import SpanRecord

STATUS_ERROR = 2

# Users seed the global generator, which would repeat ids; `os.urandom` would give up the GIL.
_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)


def new_trace_id() -> str:
    return _random.getrandbits(128).to_bytes(16).hex()


def new_span_id() -> str:
    return _random.getrandbits(64).to_bytes(8).hex()


def record_span(
    name: str,
    started_ns: int,
    parent: TraceParent | None = None,
    attributes: Mapping[str, Any] | None = None,
    error: str | None = None,
) -> None:
    """Write a span that ends now. Without a parent, it is a trace of its own."""
    trace_id = parent.trace_id if parent is not None else new_trace_id()
    if sampling.sampler.keeps(trace_id, None if parent is None else parent.sampled, name):
        recorder.append(
            SpanRecord(
                time.time_ns(),
                started_ns,
                name,
                trace_id,
                new_span_id(),
                None if parent is None else parent.span_id,
                status=0 if error is None else STATUS_ERROR,
                status_message=error and recorder.clip(error),
                attributes=dict(attributes) if attributes else None,
            )
        )

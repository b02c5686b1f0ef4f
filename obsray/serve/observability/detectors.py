"""Serve's detectors."""

from obsray.explain.findings.detecting import Detector
from obsray.serve.observability import crash_loop, error_rate, latency

DETECTORS = [
    Detector("CRASH_LOOP", "crash loops", crash_loop.find, "replica"),
    Detector("ERROR_RATE", "error rates", error_rate.find, "deployment"),
    Detector("LATENCY", "slow requests", latency.find, "deployment"),
]

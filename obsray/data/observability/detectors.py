"""Data's detectors."""

from obsray.data.observability import skew, waiting_for_data
from obsray.explain.findings.detecting import Detector

DETECTORS = [
    Detector("SKEW", "heavy keys", skew.find, "operator"),
    Detector("IDLE_RESERVATION", "unused reservations", waiting_for_data.find, "dataset", needs="samples"),
]

"""Findings: the detectors, what they read, and how their results are recorded and shown."""

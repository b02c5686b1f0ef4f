"""The detectors for the core's entities, one in each module."""

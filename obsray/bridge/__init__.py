"""Ray programs on obsray, and obsray's telemetry for clusters that stay on Ray."""

from obsray.bridge.address import ray_variables

__all__ = ["ray_variables"]

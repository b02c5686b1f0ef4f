"""A cluster of several nodes on one machine, for tests."""

from obsray.api.cluster_utils import Cluster, Node

__all__ = ["Cluster", "Node"]

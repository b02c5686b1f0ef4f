"""Modin labels each partition with the address of the node that made it."""

from obsray.util import get_node_ip_address

__all__ = ["get_node_ip_address"]

"""A driver on a machine without a node: its session there, and the gateway and the proxy on the head."""

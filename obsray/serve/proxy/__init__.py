"""The HTTP server on each node."""

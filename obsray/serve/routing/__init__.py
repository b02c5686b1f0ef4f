"""The calling side, shared by handles and proxies: choose a replica, send, wait."""

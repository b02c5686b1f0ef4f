"""Environments, and the runners that step them."""

"""Modin reads this to join a running cluster. obsray has no Redis, and takes no password for it."""

REDIS_DEFAULT_PASSWORD = ""

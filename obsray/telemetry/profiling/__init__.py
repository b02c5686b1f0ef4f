"""Sampling the stacks of a driver or a worker. `docs/architecture.md` says why it is done by a thread."""

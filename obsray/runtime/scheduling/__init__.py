"""Choosing nodes. Shared by the raylet and the GCS, and free of I/O."""

"""The daemon of one node: leases, the worker pool, the object store and output."""

"""Delivery to sinks. The store is the queue: a sink is a set of cursors into it."""

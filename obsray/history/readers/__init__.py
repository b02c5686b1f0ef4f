"""Queries on one cluster's history, live or ended, here or on another machine."""

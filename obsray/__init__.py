"""A distributed Python runtime with Ray's API, built around observability."""

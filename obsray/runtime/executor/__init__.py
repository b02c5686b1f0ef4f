"""A worker process: it receives calls, runs them, and replies."""

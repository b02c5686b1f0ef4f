"""Entry points of the daemons that the supervisor starts afresh."""

"""Submitted jobs on the head: their files, the process that runs each, and what the REST API does."""

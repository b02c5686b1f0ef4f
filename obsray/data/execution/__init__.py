"""Runs a plan as tasks and actors, and accounts for where the time goes."""

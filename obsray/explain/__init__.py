"""Answers read from the history: why something waits, failed or was slow, and where a job's time went."""

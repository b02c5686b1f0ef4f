"""What work consumed: profiles, usage, stored objects, and the difference between two runs."""

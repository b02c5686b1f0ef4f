"""A cluster's history: its files, what they hold, and how they are written and read."""

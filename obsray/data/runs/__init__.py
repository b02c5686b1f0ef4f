"""Running a whole plan: for a consumer, or into a folder as one transaction."""

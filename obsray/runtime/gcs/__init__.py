"""The cluster's control store: nodes, jobs, actors, placement groups and key-value data."""

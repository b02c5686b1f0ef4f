"""The process that stores a cluster's records, merges its metrics, and exports both."""

"""The files of a cluster's history. `manifest` describes the format."""

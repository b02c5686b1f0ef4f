"""Ids, resources, settings and the layout of files: what every other package needs."""

"""Nodes on a list of machines that are reached over SSH."""

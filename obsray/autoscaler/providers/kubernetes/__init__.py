"""Nodes as pods."""

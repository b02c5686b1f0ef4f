"""Hooks into an algorithm."""

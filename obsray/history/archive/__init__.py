"""Copies of histories in a folder or an object store, which outlive the head's machine."""

"""Tune together with other libraries."""

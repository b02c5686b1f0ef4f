"""Blocks are Arrow tables. This package converts, joins and cuts them, and does no I/O."""

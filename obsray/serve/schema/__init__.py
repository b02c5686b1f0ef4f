"""Serve's states, and pydantic models of its config file and its REST API.

The models are loaded on first use, since pydantic is slow to import and Serve's own processes need none of them.
"""

from obsray.base import lazy as _lazy

__getattr__, __dir__ = _lazy.exports(__name__)

"""Streaming datasets on Arrow blocks, with Ray Data's API. Needs `obsray[data]`."""

from obsray.base import lazy as _lazy

__getattr__, __dir__ = _lazy.exports(__name__)

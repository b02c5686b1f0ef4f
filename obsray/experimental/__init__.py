"""Parts of the API that Ray calls experimental."""

from obsray.base import lazy as _lazy

__getattr__, __dir__ = _lazy.exports(__name__)

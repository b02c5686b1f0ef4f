"""Model serving, with Ray Serve's API."""

import importlib as _importlib
import sys as _sys

from obsray.base import lazy as _lazy

if "starlette" in _sys.modules:  # Ray's examples import only `starlette`, and then name `starlette.requests`.
    _importlib.import_module("starlette.requests")

__getattr__, __dir__ = _lazy.exports(__name__)

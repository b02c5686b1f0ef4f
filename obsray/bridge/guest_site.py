"""Copied beside the stand-in for `obsray` as `sitecustomize.py`, and run as an interpreter starts.

Ray's workers put the driver's folders before `PYTHONPATH`. If one of them is a checkout of obsray, only
a finder keeps the stand-in first.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_HERE = os.path.dirname(__file__)


class _StandInFirst:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_HERE]) if name == "obsray" else None


def _run_the_one_that_this_hides() -> None:
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if folder != _HERE])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _StandInFirst())
    _run_the_one_that_this_hides()

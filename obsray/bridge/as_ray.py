"""The module that `import ray` gives under `obsray run`.

It is a module of its own, because its `__version__` is Ray's and obsray's is not. Every other name in it is
obsray's, or one of the few private names of Ray's that libraries use.
"""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

import obsray
from obsray.bridge import alias

VERSION = "2.61.0"
"""The release of Ray whose API obsray has."""
FOLDER = os.path.join(os.path.dirname(__file__), "path")

_HINT = "this program runs on obsray, which lacks it. See docs/ray-compatibility.md"
_PRIVATE = "obsray.bridge.private"
_MODULES = {
    "_private": _PRIVATE,
    "_raylet": f"{_PRIVATE}.raylet",
    "ray_constants": f"{_PRIVATE}.ray_constants",
    "worker": f"{_PRIVATE}.worker",
}
_NAMES = {
    "ObjectID": "raylet",
    "SCRIPT_MODE": "worker",
    "WORKER_MODE": "worker",
    "get_runtime_context": "worker",
    "remote": "labels",
}


class _Ray(ModuleType):
    def __reduce__(self) -> tuple[Any, ...]:
        """A function that uses `ray` may run for a job that was not started by `obsray run`, as in Serve."""
        return _load, ()


def _load() -> ModuleType:
    if FOLDER not in sys.path:
        sys.path.insert(0, FOLDER)
    return importlib.import_module("ray")


def _add_numpy_generator(search: ModuleType) -> None:
    sampling = importlib.import_module(f"{_PRIVATE}.sampling")
    search.sample._BackwardsCompatibleNumpyRng = sampling.NumpyGenerator


def fill(ray: ModuleType) -> None:
    def find(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"ray.{name}")
        home = importlib.import_module(f"{_PRIVATE}.{_NAMES[name]}") if name in _NAMES else obsray
        value = vars(ray)[name] = getattr(home, name)
        return value

    alias.for_submodules("ray", "obsray", _HINT, _MODULES, {"ray.tune.search": _add_numpy_generator})
    vars(ray).update(__version__=VERSION, __path__=[], __getattr__=find, __dir__=lambda: dir(obsray))
    ray.__class__ = _Ray

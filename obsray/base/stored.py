"""Reads the pickles that a release stored. A pickle names modules, and some of them have moved since."""

import importlib
import io
import pickle
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_API = "actor actor_handle calls cluster_info cluster_utils decorators job_config lifecycle options remote_function"
_MOVED = {
    **{name: f"api.{name}" for name in f"{_API} runtime_context runtime_env".split()},
    "aggregator.model": "history.model",
    "common": "base",
    "exceptions": "base.exceptions",
    "experimental.rdt": "api.tensors",
    "experimental.rdt.holder": "api.tensors.source",
    "explain.model:Explanation": "explain.answers:Explanation",
    "explain.model:Report": "explain.answers:Report",
    "explain:timeline": "explain.api:timeline",
    "explain:why": "explain.api:why",
    "job_submission.client": "jobs.client",
    "transport": "wire",
    "tune.analysis:run": "tune.running:run",
    "util.state.listing:Kind": "util.state.listing:Listing",
    "worker": "runtime.session",
    "worker.failures": "runtime.owner.failures",
}
"""Within `obsray`: a module or package, or `module:name`, and where it is now. The longest match counts."""


def current_name(module: str, name: str) -> tuple[str, str]:
    """Where a class or function that a release pickled is now."""
    if not module.startswith("obsray."):
        return module, name
    old = module.removeprefix("obsray.")
    if moved := _MOVED.get(f"{old}:{name}"):
        module, _, name = moved.partition(":")
        return f"obsray.{module}", name
    head = old
    while head and head not in _MOVED:
        head = head.rpartition(".")[0]
    return (f"obsray.{_MOVED[head]}{old[len(head) :]}" if head else module), name


def _import(module: str) -> ModuleType:
    """A pickled function also lists each loaded submodule whose name it happens to use, such as `options`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("obsray."):
            raise
        return importlib.import_module("obsray")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import
        return super().find_class(*current_name(module, name))


def loads(data: bytes | memoryview, buffers: Sequence[memoryview] = ()) -> Any:
    return _Unpickler(io.BytesIO(data), buffers=buffers).load()

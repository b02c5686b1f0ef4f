"""A distributed Python runtime with Ray's API, built around observability.

Names are imported when first used: the daemons and the command line live in this package too, and need
none of them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from obsray.common.version import __version__
from obsray.telemetry.setup import watch_opentelemetry as _watch_opentelemetry

if TYPE_CHECKING:
    from obsray import actor, events, exceptions, experimental, util
    from obsray.calls import cancel, get, get_actor, kill, put, wait
    from obsray.cluster_info import available_resources, cluster_resources, nodes
    from obsray.decorators import method, remote
    from obsray.explain import timeline, why
    from obsray.lifecycle import LoggingConfig, init, is_initialized, shutdown
    from obsray.runtime_context import get_gpu_ids, get_runtime_context
    from obsray.worker.generators import DynamicObjectRefGenerator, ObjectRefGenerator
    from obsray.worker.identifiers import ActorID, JobID, NodeID, PlacementGroupID, TaskID, WorkerID
    from obsray.worker.refs import ObjectRef

__all__ = [
    "ActorID", "DynamicObjectRefGenerator", "JobID", "LoggingConfig", "NodeID", "ObjectRef", "ObjectRefGenerator",
    "PlacementGroupID", "TaskID", "WorkerID", "__version__", "actor", "available_resources", "cancel",
    "cluster_resources", "events", "exceptions", "experimental", "get", "get_actor", "get_gpu_ids",
    "get_runtime_context", "init", "is_initialized", "kill", "method", "nodes", "put", "remote", "shutdown",
    "timeline", "util", "wait", "why",
]  # fmt: skip

_HOMES = {
    "calls": "cancel get get_actor kill put wait",
    "cluster_info": "available_resources cluster_resources nodes",
    "decorators": "method remote",
    "explain": "timeline why",
    "lifecycle": "LoggingConfig init is_initialized shutdown",
    "runtime_context": "get_gpu_ids get_runtime_context",
    "worker.generators": "DynamicObjectRefGenerator ObjectRefGenerator",
    "worker.identifiers": "ActorID JobID NodeID PlacementGroupID TaskID WorkerID",
    "worker.refs": "ObjectRef",
}
_PACKAGES = (
    "actor autoscaler cluster_utils data events exceptions experimental job_config job_submission "
    "remote_function rllib runtime_context runtime_env serve train tune types util"
)


def _load(name: str) -> Any:
    if name in _PACKAGES.split():
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _HOMES.items():
        if name in names.split():
            value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module 'obsray' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})


if not TYPE_CHECKING:
    __getattr__ = _load

_watch_opentelemetry()

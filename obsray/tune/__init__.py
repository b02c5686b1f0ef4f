"""Hyperparameter search, with Ray Tune's API.

Names are imported on first use: each trial has a new process, which needs few of them.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from obsray.train.checkpoint import Checkpoint
    from obsray.train.config import CheckpointConfig, FailureConfig, RunConfig
    from obsray.train.result import Result
    from obsray.tune.analysis import ExperimentAnalysis, run
    from obsray.tune.callback import Callback
    from obsray.tune.context import TuneContext
    from obsray.tune.progress_reporter import CLIReporter, JupyterNotebookReporter, ProgressReporter
    from obsray.tune.registry import register_env, register_trainable
    from obsray.tune.resources import PlacementGroupFactory
    from obsray.tune.result_grid import ResultGrid
    from obsray.tune.search.sample import (
        choice,
        grid_search,
        lograndint,
        loguniform,
        qlograndint,
        qloguniform,
        qrandint,
        qrandn,
        quniform,
        randint,
        randn,
        sample_from,
        uniform,
    )
    from obsray.tune.session import get_checkpoint, get_context, report
    from obsray.tune.stopper import Stopper
    from obsray.tune.trainable import Trainable
    from obsray.tune.tune_config import TuneConfig
    from obsray.tune.tuner import TuneError, Tuner
    from obsray.tune.wrappers import with_parameters, with_resources

_MODULES = {
    "obsray.train.checkpoint": "Checkpoint",
    "obsray.train.config": "CheckpointConfig FailureConfig RunConfig",
    "obsray.train.result": "Result",
    "obsray.tune.analysis": "ExperimentAnalysis run",
    "obsray.tune.callback": "Callback",
    "obsray.tune.context": "TuneContext",
    "obsray.tune.progress_reporter": "CLIReporter JupyterNotebookReporter ProgressReporter",
    "obsray.tune.registry": "register_env register_trainable",
    "obsray.tune.resources": "PlacementGroupFactory",
    "obsray.tune.result_grid": "ResultGrid",
    "obsray.tune.search.sample": (
        "choice grid_search lograndint loguniform qlograndint qloguniform "
        "qrandint qrandn quniform randint randn sample_from uniform"
    ),
    "obsray.tune.session": "get_checkpoint get_context report",
    "obsray.tune.stopper": "Stopper",
    "obsray.tune.trainable": "Trainable",
    "obsray.tune.tune_config": "TuneConfig",
    "obsray.tune.tuner": "TuneError Tuner",
    "obsray.tune.wrappers": "with_parameters with_resources",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

__all__ = [
    "CLIReporter", "Callback", "Checkpoint", "CheckpointConfig", "ExperimentAnalysis", "FailureConfig",
    "JupyterNotebookReporter", "PlacementGroupFactory", "ProgressReporter", "Result", "ResultGrid",
    "RunConfig", "Stopper", "Trainable", "TuneConfig", "TuneContext", "TuneError", "Tuner", "choice",
    "get_checkpoint", "get_context", "grid_search", "lograndint", "loguniform", "qlograndint",
    "qloguniform", "qrandint", "qrandn", "quniform", "randint", "randn", "register_env",
    "register_trainable", "report", "run", "sample_from", "uniform", "with_parameters", "with_resources",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in ("schedulers", "search", "stopper", "registry"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"obsray.tune has no {name!r}; docs/tune.md lists what differs from Ray")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__

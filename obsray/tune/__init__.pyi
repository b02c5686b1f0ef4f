from obsray.train.checkpoint import Checkpoint as Checkpoint
from obsray.train.config import (
    CheckpointConfig as CheckpointConfig,
    FailureConfig as FailureConfig,
    RunConfig as RunConfig,
    SyncConfig as SyncConfig,
)
from obsray.train.result import Result as Result
from obsray.tune import (
    logger as logger,
    registry as registry,
    schedulers as schedulers,
    search as search,
    stopper as stopper,
    utils as utils,
)
from obsray.tune.analysis import ExperimentAnalysis as ExperimentAnalysis
from obsray.tune.callback import Callback as Callback
from obsray.tune.context import TuneContext as TuneContext
from obsray.tune.progress_reporter import (
    CLIReporter as CLIReporter,
    JupyterNotebookReporter as JupyterNotebookReporter,
    ProgressReporter as ProgressReporter,
)
from obsray.tune.registry import register_env as register_env, register_trainable as register_trainable
from obsray.tune.resources import PlacementGroupFactory as PlacementGroupFactory
from obsray.tune.result_grid import ResultGrid as ResultGrid
from obsray.tune.running import Experiment as Experiment, run as run, run_experiments as run_experiments
from obsray.tune.schedulers import create_scheduler as create_scheduler
from obsray.tune.search import create_searcher as create_searcher
from obsray.tune.search.sample import (
    choice as choice,
    grid_search as grid_search,
    lograndint as lograndint,
    loguniform as loguniform,
    qlograndint as qlograndint,
    qloguniform as qloguniform,
    qrandint as qrandint,
    qrandn as qrandn,
    quniform as quniform,
    randint as randint,
    randn as randn,
    sample_from as sample_from,
    uniform as uniform,
)
from obsray.tune.session import get_checkpoint as get_checkpoint, get_context as get_context, report as report
from obsray.tune.stopper import Stopper as Stopper
from obsray.tune.trainable import Trainable as Trainable
from obsray.tune.tune_config import TuneConfig as TuneConfig
from obsray.tune.tuner import TuneError as TuneError, Tuner as Tuner
from obsray.tune.wrappers import with_parameters as with_parameters, with_resources as with_resources

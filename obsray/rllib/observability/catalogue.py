"""Events and metrics of RLlib's algorithms."""

from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec

_PROGRESS = {
    "iteration": "How many iterations the algorithm has done.",
    "env_steps": "Environment steps sampled so far.",
}
_RETURNS = {
    "return_mean": "The mean return of the episodes that ended.",
    "episodes": "How many episodes ended.",
}

EVENTS = (
    EventSpec("algorithm.pending", "PENDING", "info", "An algorithm is being built. The label is its class.", {
        "env": "The environment that it learns.",
        "env_runners": "How many EnvRunner actors it has.",
        "learners": "How many learner actors it has.",
        "trial": "The Tune trial that it runs in.",
    }),
    EventSpec("algorithm.running", "RUNNING", "info", "The algorithm's EnvRunners and learners are ready."),
    EventSpec("algorithm.waiting", None, "warning", "An EnvRunner has not started or answered in time.", {
        "actor": "The id of the EnvRunner's actor.",
    }),
    EventSpec("algorithm.iterated", None, "info", "An iteration ended.", {
        **_PROGRESS,
        **_RETURNS,
        "seconds": "Time spent in `sampling`, `learning`, `weight_sync` and `evaluation`.",
        "learner": "The learner's metrics.",
    }),
    EventSpec("algorithm.evaluated", None, "info", "An evaluation ended.", {**_PROGRESS, **_RETURNS}),
    EventSpec("algorithm.runner_failed", None, "warning", "An EnvRunner died or raised an exception.", {
        "runner": "The EnvRunner's index.",
        "actor": "The id of the EnvRunner's actor.",
        "replacement": "The actor that takes its place, if one does.",
        "traceback": "The traceback of the exception.",
    }),
    EventSpec(
        "algorithm.errored",
        None,
        "error",
        "An iteration raised an exception. If the next one succeeds, training goes on.",
        {**_PROGRESS, "traceback": "The traceback of the exception."},
    ),
    EventSpec("algorithm.checkpointed", None, "info", "The algorithm was saved to a checkpoint.", {
        **_PROGRESS,
        "path": "The checkpoint's folder.",
    }),
    EventSpec("algorithm.restored", None, "info", "The algorithm was restored from a checkpoint.", {
        **_PROGRESS,
        "path": "The checkpoint's folder.",
    }),
    EventSpec("algorithm.finished", "FINISHED", "info", "The program called `stop`.", _PROGRESS, final=True),
    EventSpec(
        "algorithm.stopped",
        "STOPPED",
        "info",
        "Its process ended before `stop` was called.",
        _PROGRESS,
        final=True,
    ),
    EventSpec(
        "algorithm.failed",
        "FAILED",
        "error",
        "The algorithm could not be built, or its last iteration raised an exception.",
        {"traceback": "The traceback of the exception."},
        final=True,
    ),
)  # fmt: skip

_LABELS = ("algorithm", "env")

METRICS = (
    MetricSpec(
        "obsray_rllib_episode_return",
        "gauge",
        "",
        "Returns of the last iteration's episodes.",
        (*_LABELS, "use", "statistic"),
        merge="last",
    ),
    MetricSpec(
        "obsray_rllib_env_steps_total", "counter", "", "Environment steps sampled for training.", _LABELS
    ),
    MetricSpec("obsray_rllib_episodes_total", "counter", "", "Training episodes that ended.", _LABELS),
    MetricSpec(
        "obsray_rllib_phase_seconds_total",
        "counter",
        "s",
        "Time in each phase of an iteration.",
        (*_LABELS, "phase"),
    ),
    MetricSpec(
        "obsray_rllib_env_runner_failures_total",
        "counter",
        "",
        "EnvRunners that died or raised an exception.",
        _LABELS,
    ),
)

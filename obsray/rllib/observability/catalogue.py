"""Events and metrics of RLlib's algorithms."""

from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec

_PROGRESS = {"iteration": "How many iterations it has done.", "env_steps": "Steps sampled in its whole life."}
_RETURNS = {"return_mean": "The mean return of the episodes that ended.", "episodes": "How many did."}

EVENTS = (
    EventSpec(
        "algorithm.pending",
        "PENDING",
        "info",
        "An algorithm is being built. The label is its class.",
        {
            "env": "Its environment.",
            "env_runners": "How many remote runners it has.",
            "learners": "How many remote learners.",
            "trial": "The Tune trial that it runs in.",
        },
    ),
    EventSpec("algorithm.running", "RUNNING", "info", "Its runners and learners are ready."),
    EventSpec(
        "algorithm.waiting",
        None,
        "warning",
        "A runner has not started or answered in time.",
        {
            "actor": "That runner.",
        },
    ),
    EventSpec(
        "algorithm.iterated",
        None,
        "info",
        "An iteration ended.",
        {
            **_PROGRESS,
            **_RETURNS,
            "seconds": "Time spent in `sampling`, `learning`, `weight_sync` and `evaluation`.",
            "learner": "The learner's metrics.",
        },
    ),
    EventSpec("algorithm.evaluated", None, "info", "An evaluation ended.", {**_PROGRESS, **_RETURNS}),
    EventSpec(
        "algorithm.runner_failed",
        None,
        "warning",
        "An EnvRunner died or raised.",
        {
            "runner": "Its index.",
            "actor": "Its actor.",
            "replacement": "The actor that takes its place, if one does.",
            "traceback": "What it raised.",
        },
    ),
    EventSpec(
        "algorithm.errored",
        None,
        "error",
        "An iteration raised. If the next succeeds, training goes on.",
        {
            **_PROGRESS,
            "traceback": "What was raised.",
        },
    ),
    EventSpec("algorithm.checkpointed", None, "info", "It was saved.", {**_PROGRESS, "path": "Where."}),
    EventSpec("algorithm.restored", None, "info", "It was restored.", {**_PROGRESS, "path": "From where."}),
    EventSpec("algorithm.finished", "FINISHED", "info", "`stop` was called.", _PROGRESS, final=True),
    EventSpec("algorithm.stopped", "STOPPED", "info", "Its process ended first.", _PROGRESS, final=True),
    EventSpec(
        "algorithm.failed",
        "FAILED",
        "error",
        "It could not be built, or its last iteration raised.",
        {
            "traceback": "What was raised.",
        },
        final=True,
    ),
)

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
        "obsray_rllib_env_runner_failures_total", "counter", "", "EnvRunners that died or raised.", _LABELS
    ),
)

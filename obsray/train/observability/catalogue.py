"""Events and metrics of training runs."""

from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, Subject

_RUN = (Subject(("train_run", "experiment"), {"run": "label"}),)
"""The trials of a search have their experiment's name."""
_FAILURE = {
    "rank": "The rank (the worker's number) that failed first.",
    "actor": "The id of that worker's actor.",
    "failures": "How many attempts have failed.",
    "traceback": "The traceback of its exception.",
}

EVENTS = (
    EventSpec(
        "train_run.pending",
        "PENDING",
        "info",
        "A run waits for its workers, at first and after each restart. The label is its name.",
        {
            "path": "The run's folder.",
            "workers": "How many workers the run has.",
            "resources": "The resources that each worker holds.",
            "placement_group": "The id of the placement group that the workers run in.",
            "restarts": "How many times the workers have been restarted.",
            "resumed_from": "The checkpoint that the workers start from.",
        },
    ),
    EventSpec(
        "train_run.running",
        "RUNNING",
        "info",
        "The run's workers are connected, and the training function starts.",
        {"actors": "Each rank's actor.", "nodes": "Each rank's node."},
    ),
    EventSpec(
        "train_run.reported",
        None,
        "info",
        "The workers called `report`. One event covers up to a second of reports, and `result.json` has all.",
        {
            "reports": "How many reports there have been.",
            "metrics": "The numbers in rank 0's latest report.",
            "earlier": "The `reports` and `metrics` of the other reports that it covers, or of some at even "
            "steps if they hold over 200 numbers. Only a run's first 300 such events have it.",
            "step_seconds": "Each rank's mean time between reports.",
            "own_seconds": "The part of that time in which the rank was not waiting for other ranks.",
            "straggler": "The rank, if any, whose `own_seconds` are over 1.5 times the others' median.",
        },
    ),
    EventSpec("train_run.checkpointed", None, "info", "A checkpoint was stored whole.", {
        "checkpoint": "The checkpoint's folder.",
        "index": "The checkpoint's number.",
        "seconds": "The time that it took to store.",
    }),
    EventSpec(
        "train_run.waiting",
        None,
        "warning",
        "Some ranks wait in `report` or a collective that others have not reached. "
        "It is written again when those are found somewhere else.",
        {
            "missing": "The ranks that have not arrived.",
            "actor": "The id of the first missing rank's actor.",
            "stacks": "The Python stack of each missing rank.",
            "since": "When the first rank arrived, in Unix nanoseconds. It is not known for a collective.",
            "noticed": "When this wait was first seen, in Unix nanoseconds.",
        },
    ),
    EventSpec(
        "train_run.restarting", None, "warning", "A worker failed, and the run starts again.", _FAILURE
    ),
    EventSpec(
        "train_run.moved",
        None,
        "info",
        "The workers restart to leave a draining node. This does not count towards `max_failures`.",
        {"drained": "The draining nodes."},
    ),
    EventSpec("train_run.finished", "FINISHED", "info", "Every worker's function returned.", {
        "reports": "How many reports there have been.",
    }, final=True),
    EventSpec(
        "train_run.failed", "FAILED", "error", "The run failed, and is not tried again.", _FAILURE, final=True
    ),
    EventSpec(
        "train_run.stopped", "STOPPED", "info", "The run was interrupted, or its job ended.", final=True
    ),
)  # fmt: skip

METRICS = (
    MetricSpec(
        "obsray_train_reported_value",
        "gauge",
        "",
        "The first 50 numbers in rank 0's latest report.",
        ("run", "metric"),
        merge="last",
    ),
    MetricSpec(
        "obsray_train_reports_total", "counter", "", "Reports that every rank has made.", ("run",), about=_RUN
    ),
    MetricSpec(
        "obsray_train_step_seconds_total",
        "counter",
        "s",
        "Time between reports, spent `working` or `waiting` for other ranks.",
        ("run", "rank", "part"),
        about=_RUN,
    ),
    MetricSpec(
        "obsray_train_checkpoint_seconds",
        "histogram",
        "s",
        "Time to upload and commit a checkpoint.",
        ("run",),
        buckets=(0.01, 0.05, 0.25, 1, 5, 30, 120, 600),
        about=_RUN,
    ),
    MetricSpec("obsray_train_workers", "gauge", "", "Workers that are training.", ("run",), merge="sum"),
    MetricSpec(
        "obsray_train_restarts_total",
        "counter",
        "",
        "Restarts, after a `failure` or a `drain`.",
        ("run", "cause"),
        about=_RUN,
    ),
)

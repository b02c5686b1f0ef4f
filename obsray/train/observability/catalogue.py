"""Events and metrics of training runs."""

from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec

_FAILURE = {
    "rank": "The rank that failed first.",
    "actor": "Its actor.",
    "failures": "How many attempts have failed.",
    "traceback": "What it raised.",
}

EVENTS = (
    EventSpec(
        "train_run.pending",
        "PENDING",
        "info",
        "A run waits for its workers, at first and after each restart. The label is its name.",
        {
            "path": "Its folder.",
            "workers": "How many it has.",
            "resources": "What each holds.",
            "placement_group": "Where they will run.",
            "restarts": "How many groups of workers came before this one.",
            "resumed_from": "The checkpoint that they start from.",
        },
    ),
    EventSpec(
        "train_run.running",
        "RUNNING",
        "info",
        "Its workers have joined, and the training function starts.",
        {"actors": "Each rank's actor.", "nodes": "Each rank's node."},
    ),
    EventSpec(
        "train_run.reported",
        None,
        "info",
        "Workers have reported. One event stands for up to a second of reports; `result.json` has them all.",
        {
            "reports": "How many there have been.",
            "metrics": "The numbers in rank 0's latest.",
            "step_seconds": "Each rank's mean time between reports.",
            "own_seconds": "The part of it not spent waiting for other ranks.",
            "straggler": "The rank whose own time is over 1.5 times the others' median.",
        },
    ),
    EventSpec(
        "train_run.checkpointed",
        None,
        "info",
        "A checkpoint was committed.",
        {"checkpoint": "Its folder.", "index": "Its number.", "seconds": "The time to upload and commit it."},
    ),
    EventSpec(
        "train_run.waiting",
        None,
        "warning",
        "Some ranks wait in `report` or a collective that others have not reached.",
        {"missing": "Those others.", "actor": "The first one's actor.", "stacks": "Where each of them is."},
    ),
    EventSpec(
        "train_run.restarting", None, "warning", "A worker failed, and the run starts again.", _FAILURE
    ),
    EventSpec(
        "train_run.moved",
        None,
        "info",
        "The workers leave a draining node. This spends no failure.",
        {"drained": "The draining nodes."},
    ),
    EventSpec(
        "train_run.finished",
        "FINISHED",
        "info",
        "Every worker's function returned.",
        {"reports": "How many reports there were."},
        final=True,
    ),
    EventSpec("train_run.failed", "FAILED", "error", "It failed for the last time.", _FAILURE, final=True),
    EventSpec("train_run.stopped", "STOPPED", "info", "It was interrupted, or its job ended.", final=True),
)

METRICS = (
    MetricSpec(
        "obsray_train_reported_value",
        "gauge",
        "",
        "The first 50 numbers in rank 0's latest report.",
        ("run", "metric"),
        merge="last",
    ),
    MetricSpec("obsray_train_reports_total", "counter", "", "Reports that every rank has made.", ("run",)),
    MetricSpec(
        "obsray_train_step_seconds_total",
        "counter",
        "s",
        "Time between reports, spent `working` or `waiting` for other ranks.",
        ("run", "rank", "part"),
    ),
    MetricSpec(
        "obsray_train_checkpoint_seconds",
        "histogram",
        "s",
        "Time to upload and commit a checkpoint.",
        ("run",),
        buckets=(0.01, 0.05, 0.25, 1, 5, 30, 120, 600),
    ),
    MetricSpec("obsray_train_workers", "gauge", "", "Workers that are training.", ("run",), merge="sum"),
    MetricSpec(
        "obsray_train_restarts_total",
        "counter",
        "",
        "Restarts, after a `failure` or a `drain`.",
        ("run", "cause"),
    ),
)

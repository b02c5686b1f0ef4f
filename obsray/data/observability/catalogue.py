"""Events and metrics of `obsray.data`. A `dataset` is one execution of a dataset's plan."""

from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec

_VERSION = {"version": "Rises with each event of this execution."}
_SETBACKS = {
    "retries": "Tasks that were started again after a failure.",
    "rebuilds": "Tasks that ran again because their blocks were lost.",
    "bad_rows": "Rows that were set aside in `bad_rows_path`.",
    "errored_blocks": "Tasks whose rows were dropped under `max_errored_blocks`.",
    "resumed_inputs": "Inputs that were skipped, since an earlier run wrote their rows.",
}
_TOTALS = {
    **_VERSION,
    **_SETBACKS,
    "rows": "Rows that its last operator has given, or written.",
    "bytes": "Their size in memory.",
    "seconds": "Time since it started.",
    "consumer_seconds": "How much of that its consumer spent between blocks.",
    "bottleneck": "The stage or operator that limits it, or `consumer`.",
    "bottleneck_operator": "The id of that operator.",
    "finding": "The evidence for that.",
    "advice": "What to change.",
}
_OF = {**_VERSION, "dataset": "The execution that it belongs to."}
_INCIDENT = {**_OF, **_SETBACKS, "task": "The task that it concerns."}
_WORK = {
    **_OF,
    **_SETBACKS,
    "rows": "Rows that it has given, or written.",
    "bytes": "Their size in memory.",
    "blocks": "In how many blocks.",
    "tasks": "Tasks that it has started.",
    "slots": "How many could run at once.",
    "seconds": "Time since its first work.",
    "busy_seconds": "The time that its tasks have worked, added up.",
    "held_back_seconds": "How long it was paused because its output was not taken.",
    "stages": "`name`, `rows`, `bytes` and `seconds` of each step that is fused into it.",
}

EVENTS = (
    EventSpec(
        "dataset.running",
        "RUNNING",
        "info",
        "A dataset began to run. The label is its name, else its plan.",
        {
            **_VERSION,
            "operators": "The ids of its operators, the reads first.",
        },
    ),
    EventSpec(
        "dataset.progress",
        None,
        "debug",
        "Each second at first, and at least every 10 s while it is consumed.",
        _TOTALS,
    ),
    EventSpec(
        "dataset.borrowing",
        None,
        "warning",
        "Every CPU is held, so some tasks run without reserving one.",
        _VERSION,
    ),
    EventSpec(
        "dataset.rebuilding",
        None,
        "info",
        "An operator was added, to make again the lost blocks of one that has ended.",
        {**_VERSION, "operators": "The ids of all its operators."},
    ),
    EventSpec(
        "dataset.committed",
        None,
        "info",
        "Its write took effect.",
        {
            **_VERSION,
            "path": "The folder.",
            "files": "New files.",
            "replaced_files": "Old ones that it removed.",
        },
    ),
    EventSpec("dataset.finished", "FINISHED", "info", "It gave its last block.", _TOTALS, final=True),
    EventSpec(
        "dataset.failed",
        "FAILED",
        "error",
        "An operator or its consumer failed.",
        {
            **_TOTALS,
            "failed_operator": "The id of that operator.",
        },
        final=True,
    ),
    EventSpec(
        "dataset.stopped", "STOPPED", "info", "Its consumer stopped before the end.", _TOTALS, final=True
    ),
    EventSpec(
        "operator.pending",
        "PENDING",
        "debug",
        "An operator was planned. The label names its stages.",
        {
            **_OF,
            "position": "Its place among the dataset's operators.",
        },
    ),
    EventSpec("operator.running", "RUNNING", "debug", "It has work, or its wait is over.", _OF),
    EventSpec(
        "operator.waiting",
        None,
        "warning",
        "It has had work for 2 s, and no task or actor has started.",
        {
            **_OF,
            "waits_for": "That task or actor.",
        },
    ),
    EventSpec("operator.progress", None, "debug", "Written with `dataset.progress`.", _WORK),
    EventSpec("operator.retried", None, "warning", "A task failed, and is started again.", _INCIDENT),
    EventSpec("operator.rebuilding", None, "warning", "A task runs again: its blocks were lost.", _INCIDENT),
    EventSpec("operator.bad_rows", None, "warning", "Rows failed, and were set aside.", _INCIDENT),
    EventSpec(
        "operator.errored_block",
        None,
        "warning",
        "A task failed, and its remaining rows are dropped.",
        _INCIDENT,
    ),
    EventSpec("operator.resumed", None, "info", "It skips inputs that an earlier run wrote.", _INCIDENT),
    EventSpec("operator.finished", "FINISHED", "info", "It gave its last block.", _WORK, final=True),
    EventSpec(
        "operator.failed",
        "FAILED",
        "error",
        "One of its tasks or actors failed for good.",
        {
            **_WORK,
            "task": "That task.",
        },
        final=True,
    ),
    EventSpec("operator.stopped", "STOPPED", "info", "Its output was no longer needed.", _WORK, final=True),
)

_BY = ("operator",)

METRICS = (
    MetricSpec(
        "obsray_data_executions_total", "counter", "", "Executions of datasets that have ended.", ("state",)
    ),
    MetricSpec(
        "obsray_data_execution_duration_seconds",
        "histogram",
        "s",
        "How long executions of datasets took.",
        buckets=(0.01, 0.05, 0.25, 1, 5, 30, 120, 600, 3600),
    ),
    MetricSpec(
        "obsray_data_consumer_seconds_total",
        "counter",
        "s",
        "Time that loops over datasets spent between blocks.",
    ),
    MetricSpec(
        "obsray_data_output_rows_total",
        "counter",
        "",
        "Rows that operators gave. Past 100 names in a process, the operator is `other`.",
        _BY,
    ),
    MetricSpec("obsray_data_output_bytes_total", "counter", "By", "Bytes that operators gave.", _BY),
    MetricSpec("obsray_data_task_seconds_total", "counter", "s", "Time that operators' tasks worked.", _BY),
    MetricSpec(
        "obsray_data_held_back_seconds_total",
        "counter",
        "s",
        "Time that operators were paused by back-pressure.",
        _BY,
    ),
    *(MetricSpec(f"obsray_data_{name}_total", "counter", "", text, _BY) for name, text in _SETBACKS.items()),
    MetricSpec("obsray_data_running_tasks", "gauge", "", "Operators' tasks that are running.", _BY),
    MetricSpec(
        "obsray_data_queued_bytes", "gauge", "By", "Operators' output that has not been taken yet.", _BY
    ),
)

"""Events and metrics of `obsray.data`. A `dataset` is one execution of a dataset's plan."""

from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec

_VERSION = {"version": "A number that rises with each event of this execution, and so orders them."}
_SETBACKS = {
    "retries": "Tasks that were started again after a failure.",
    "rebuilds": "Tasks that ran again because their blocks were lost.",
    "bad_rows": "Rows that failed, and were written to `bad_rows_path` instead.",
    "errored_blocks": "Tasks whose rows were dropped under `max_errored_blocks`.",
    "resumed_inputs": "Inputs that were skipped, since an earlier run wrote their rows.",
}
_TOTALS = {
    **_VERSION,
    **_SETBACKS,
    "rows": "Rows that the dataset's last operator has produced or written.",
    "bytes": "The size of those rows in memory.",
    "seconds": "Time since the execution started.",
    "consumer_seconds": "The part of that time in which the code that reads the dataset was busy.",
    "bottleneck": "The stage or operator that limits the speed, or `consumer` for the code that reads it.",
    "bottleneck_operator": "The id of the operator that is the bottleneck.",
    "finding": "The figures that show the bottleneck, in words.",
    "advice": "What to change to make the dataset faster.",
}
_OF = {**_VERSION, "dataset": "The id of the execution that the operator belongs to."}
_INCIDENT = {**_OF, **_SETBACKS, "task": "The id of the task concerned."}
_WORK = {
    **_OF,
    **_SETBACKS,
    "rows": "Rows that the operator has produced or written.",
    "bytes": "The size of those rows in memory.",
    "blocks": "Blocks that it has produced.",
    "tasks": "Tasks that it has started.",
    "slots": "How many of its tasks could run at once.",
    "seconds": "Time since it first had work to do.",
    "busy_seconds": "The time that its tasks have worked, added up.",
    "held_back_seconds": "How long it was paused because its output was not read fast enough.",
    "stages": "The `name`, `rows`, `bytes` and `seconds` of each step that its tasks run.",
}

EVENTS = (
    EventSpec(
        "dataset.running",
        "RUNNING",
        "info",
        "A dataset began to run. The label is its name, or its operators if it has none.",
        {**_VERSION, "operators": "The ids of its operators, the reads first."},
    ),
    EventSpec(
        "dataset.progress",
        None,
        "debug",
        "A dataset reports its progress: each second at first, then at least every 10 s while it is read.",
        _TOTALS,
    ),
    EventSpec(
        "dataset.borrowing",
        None,
        "warning",
        "Other work holds every CPU, so some of the dataset's tasks run without reserving one.",
        _VERSION,
    ),
    EventSpec(
        "dataset.rebuilding",
        None,
        "info",
        "The dataset added an operator to replace lost blocks of an operator that has ended.",
        {**_VERSION, "operators": "The ids of all its operators."},
    ),
    EventSpec("dataset.committed", None, "info", "The dataset's write took effect: readers now see its files.", {
        **_VERSION,
        "path": "The folder that it wrote to.",
        "files": "How many files it wrote.",
        "replaced_files": "How many old files it removed.",
    }),
    EventSpec(
        "dataset.finished", "FINISHED", "info", "The dataset produced its last block.", _TOTALS, final=True
    ),
    EventSpec("dataset.failed", "FAILED", "error", "An operator failed, or the code that reads the dataset did.", {
        **_TOTALS,
        "failed_operator": "The id of the operator that failed.",
    }, final=True),
    EventSpec(
        "dataset.stopped",
        "STOPPED",
        "info",
        "The code that reads the dataset stopped early.",
        _TOTALS,
        final=True,
    ),
    EventSpec("operator.pending", "PENDING", "debug", "An operator was planned. The label names its stages.", {
        **_OF,
        "position": "Its place among the dataset's operators.",
    }),
    EventSpec(
        "operator.running", "RUNNING", "debug", "The operator got its first work, or its wait is over.", _OF
    ),
    EventSpec(
        "operator.waiting",
        None,
        "warning",
        "The operator has had work for 2 s, but its task or actor has not started.",
        {**_OF, "waits_for": "The id of the task or actor that has not started."},
    ),
    EventSpec(
        "operator.progress", None, "debug", "An operator reports its progress when its dataset does.", _WORK
    ),
    EventSpec("operator.retried", None, "warning", "A task failed, and is started again.", _INCIDENT),
    EventSpec(
        "operator.rebuilding", None, "warning", "A task runs again because its blocks were lost.", _INCIDENT
    ),
    EventSpec(
        "operator.bad_rows",
        None,
        "warning",
        "Some rows failed, and were written to `bad_rows_path`.",
        _INCIDENT,
    ),
    EventSpec(
        "operator.errored_block",
        None,
        "warning",
        "A task failed, and its remaining rows are dropped.",
        _INCIDENT,
    ),
    EventSpec(
        "operator.resumed", None, "info", "The operator skips inputs that an earlier run wrote.", _INCIDENT
    ),
    EventSpec(
        "operator.skewed",
        None,
        "debug",
        "In a sample of an exchange's input, one key has at least a fifth of the rows. They all go to one task.",
        {
            **_OF,
            "columns": "The names of the key's columns.",
            "key": "The commonest key, as text of at most 100 characters.",
            "share": "Its share of the rows, from 0 to 1.",
            "next_share": "The share of the second commonest key.",
            "rows": "The rows of the whole input; for a join, of its larger side.",
            "partitions": "How many partitions the rows were to be divided among.",
        },
    ),
    EventSpec(
        "operator.finished", "FINISHED", "info", "The operator produced its last block.", _WORK, final=True
    ),
    EventSpec(
        "operator.failed",
        "FAILED",
        "error",
        "One of the operator's tasks or actors failed, and is not tried again.",
        {**_WORK, "task": "The id of the task that failed."},
        final=True,
    ),
    EventSpec(
        "operator.stopped",
        "STOPPED",
        "info",
        "The operator's output was no longer needed.",
        _WORK,
        final=True,
    ),
)  # fmt: skip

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
        "Time in which the code that reads datasets was busy between blocks.",
        stored=True,
    ),
    MetricSpec(
        "obsray_data_output_rows_total",
        "counter",
        "",
        "Rows that operators produced. A process labels its first 100 operators by name, and the rest `other`.",
        _BY,
        stored=True,
    ),
    MetricSpec("obsray_data_output_bytes_total", "counter", "By", "Bytes that operators produced.", _BY),
    MetricSpec(
        "obsray_data_task_seconds_total",
        "counter",
        "s",
        "Time that operators' tasks worked.",
        _BY,
        stored=True,
    ),
    MetricSpec(
        "obsray_data_held_back_seconds_total",
        "counter",
        "s",
        "Time that operators were paused because their output was not read fast enough.",
        _BY,
        stored=True,
    ),
    *(MetricSpec(f"obsray_data_{name}_total", "counter", "", text, _BY) for name, text in _SETBACKS.items()),
    MetricSpec("obsray_data_running_tasks", "gauge", "", "Operators' tasks that are running.", _BY),
    MetricSpec(
        "obsray_data_queued_bytes", "gauge", "By", "Operators' output that has not been read yet.", _BY
    ),
)

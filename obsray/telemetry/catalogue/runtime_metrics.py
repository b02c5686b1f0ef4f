"""Metrics of the runtime and of the telemetry pipeline, and the settings of metrics and logs."""

from obsray.base.settings import Setting
from obsray.telemetry.catalogue.kinds import SEVERITIES, EventSpec, MetricSpec, Subject


def _level(text: str) -> str:
    if (level := text.strip().lower()) not in SEVERITIES:
        raise ValueError(f"{text!r} is not one of {', '.join(SEVERITIES)}")
    return level


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number above zero")
    return int(text)


LOG_LEVEL = Setting("LOG_LEVEL", "info", _level, "The lowest level at which obsray's own processes log.")
METRIC_SERIES = Setting("METRIC_SERIES", "2000", _positive, "The most series that one metric has.")
METRIC_TOTAL_SERIES = Setting(
    "METRIC_TOTAL_SERIES", "20000", _positive, "The most series of all your metrics together."
)

_TASK_SECONDS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
_CALL_SECONDS = (0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)

EVENTS = (
    EventSpec(
        "telemetry.metric_warning",
        None,
        "warning",
        "A metric has too many series, or clashes with another. The label is its name.",
    ),
)

METRICS = (
    MetricSpec(
        "obsray_task_attempts_total",
        "counter",
        "",
        "Attempts that have ended.",
        ("label", "state"),
        stored=True,
    ),
    MetricSpec(
        "obsray_task_failures_total",
        "counter",
        "",
        "Attempts that failed, by cause.",
        ("reason", "will_retry"),
    ),
    MetricSpec(
        "obsray_tasks",
        "gauge",
        "",
        "Attempts in each state. Final states count all since the cluster started.",
        ("state",),
    ),
    MetricSpec(
        "obsray_task_duration_seconds",
        "histogram",
        "s",
        "How long an attempt ran.",
        ("label",),
        buckets=_TASK_SECONDS,
    ),
    MetricSpec(
        "obsray_task_wait_seconds",
        "histogram",
        "s",
        "Time from an attempt's submission to its start.",
        ("label",),
        buckets=_TASK_SECONDS,
    ),
    MetricSpec("obsray_actors", "gauge", "", "Actors in each state.", ("state",)),
    MetricSpec(
        "obsray_actor_restarts_total",
        "counter",
        "",
        "Restarts of actors.",
        ("label",),
        about=(Subject(("actor",), {"label": "label"}),),
    ),
    MetricSpec("obsray_nodes", "gauge", "", "Nodes in each state.", ("state",)),
    MetricSpec("obsray_node_deaths_total", "counter", "", "Nodes that have gone, by cause.", ("reason",)),
    MetricSpec("obsray_jobs", "gauge", "", "Jobs in each state.", ("state",)),
    MetricSpec("obsray_placement_groups", "gauge", "", "Placement groups in each state.", ("state",)),
    MetricSpec(
        "obsray_worker_deaths_total", "counter", "", "Workers that have ended, by cause.", ("reason",)
    ),
    MetricSpec(
        "obsray_waiting",
        "gauge",
        "",
        "Task queues, actors and placement groups that wait for a stated reason.",
        ("entity", "reason"),
    ),
    MetricSpec(
        "obsray_resources",
        "gauge",
        "",
        "A node's resources: `total` and `used`.",
        ("node_id", "resource", "state"),
        stored=True,
    ),
    MetricSpec(
        "obsray_demand",
        "gauge",
        "",
        "Requests for workers that wait at a node.",
        ("node_id", "reason"),
        stored=True,
    ),
    MetricSpec("obsray_workers", "gauge", "", "A node's worker processes.", ("node_id", "state")),
    MetricSpec(
        "obsray_worker_start_seconds",
        "histogram",
        "s",
        "How long a worker took to start.",
        ("node_id",),
        buckets=_CALL_SECONDS,
    ),
    MetricSpec(
        "obsray_node_cpus",
        "gauge",
        "",
        "The CPUs that a node's machine or container lets it use, whatever its `num_cpus`.",
        ("node_id",),
        stored=True,
    ),
    MetricSpec(
        "obsray_node_cpu_utilization_ratio",
        "gauge",
        "1",
        "Share of a node's CPUs that is busy.",
        ("node_id",),
        stored=True,
    ),
    MetricSpec(
        "obsray_node_memory_bytes",
        "gauge",
        "By",
        "A node's memory: `used` and `limit`.",
        ("node_id", "state"),
        stored=True,
    ),
    MetricSpec(
        "obsray_object_store_bytes",
        "gauge",
        "By",
        "A node's store: `capacity`, `used` and `spilled`.",
        ("node_id", "state"),
        stored=True,
    ),
    MetricSpec("obsray_objects", "gauge", "", "Objects in a node's store.", ("node_id",)),
    MetricSpec(
        "obsray_object_spilled_bytes_total",
        "counter",
        "By",
        "Bytes spilled to disk.",
        ("node_id",),
        stored=True,
    ),
    MetricSpec("obsray_object_restored_bytes_total", "counter", "By", "Bytes read back.", ("node_id",)),
    MetricSpec(
        "obsray_object_transferred_bytes_total",
        "counter",
        "By",
        "Bytes fetched from other nodes.",
        ("node_id",),
    ),
    MetricSpec(
        "obsray_rpc_duration_seconds",
        "histogram",
        "s",
        "How long a daemon took to answer a call.",
        ("service", "method"),
        buckets=_CALL_SECONDS,
    ),
    MetricSpec("obsray_events_total", "counter", "", "Events that were stored.", ("entity", "severity")),
    MetricSpec("obsray_events_lost_total", "counter", "", "Records that were written and never stored."),
    MetricSpec(
        "obsray_event_lag_seconds",
        "histogram",
        "s",
        "Time from writing to storing, for the oldest event of each batch.",
        buckets=_CALL_SECONDS,
    ),
    MetricSpec("obsray_history_bytes", "gauge", "By", "Size of this cluster's history."),
    MetricSpec("obsray_sink_backlog", "gauge", "", "Records that a sink has yet to acknowledge.", ("sink",)),
    MetricSpec("obsray_sink_lag_seconds", "gauge", "s", "Age of a sink's oldest waiting record.", ("sink",)),
    MetricSpec("obsray_sink_up", "gauge", "", "1 if a sink's last request was answered, else 0.", ("sink",)),
    MetricSpec(
        "obsray_sink_records_total",
        "counter",
        "",
        "Records that a sink is done with: `delivered`, `folded`, `rejected` or `expired`.",
        ("sink", "outcome"),
    ),
    MetricSpec(
        "obsray_sink_relayed_events_total",
        "counter",
        "",
        "Events that their own node's relay exported, so that the head did not have to.",
        ("sink",),
    ),
    MetricSpec("obsray_metric_series", "gauge", "", "Series that the aggregator holds."),
    MetricSpec(
        "obsray_metric_points_dropped_total",
        "counter",
        "",
        "Metric updates that were dropped, for a `conflict` of definitions or the `limit` on metrics.",
        ("reason",),
    ),
)

"""Events, reasons, metrics and settings of the autoscaler. A cluster has one, labelled `autoscaler`."""

from obsray.base.settings import Setting, duration
from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, ReasonSpec

_TYPE = {"node_type": "The node type."}
_MACHINE = {**_TYPE, "machine": "The process, host or pod, as `scaled_up` named it."}
_CAUSE = {"cause": "What the provider knows."}
_NODE = {"node": "The node."}
_DEMAND = "`source`, `label`, `resources`, `selector` and `count` of up to 50 kinds of demand"

HEAD_SOURCES = ("autoscaler",)

EVENTS = (
    EventSpec("autoscaler.running", "RUNNING", "info", "It started, or read a changed cluster file.", {
        "provider": "Where nodes come from.", "max_workers": "The limit on all workers.",
        "node_types": "`resources`, `min_workers` and `max_workers` of each worker type.",
        "reread": "False when its process has just started.",
    }),
    EventSpec("autoscaler.scaled_up", None, "info", "Nodes of one type are being launched.", {
        **_TYPE, "count": "How many.", "machines": "Their machines.",
        "node_resources": "What each brings.", "demand": f"{_DEMAND} that they are for.",
    }),
    EventSpec("autoscaler.launch_waiting", None, "info", "Why a machine has not started.", {
        **_MACHINE, **_CAUSE,
    }),
    EventSpec("autoscaler.node_joined", None, "info", "A launched node joined.", {
        **_MACHINE, **_NODE, "seconds": "Time since its launch.",
    }),
    EventSpec("autoscaler.launch_failed", None, "error", "A launch failed, or its node never joined.", {
        **_MACHINE, **_CAUSE, "failures": "Failed rounds of this type in a row.",
        "backoff_seconds": "Time until the type is tried again.",
    }),
    EventSpec("autoscaler.node_lost", None, "warning", "A node went that the autoscaler did not drain.", {
        **_MACHINE, **_NODE, **_CAUSE,
    }),
    EventSpec("autoscaler.scaled_down", None, "info", "A node is idle or one too many, and is drained.", {
        **_TYPE, **_NODE, "idle_seconds": "How long it was idle.",
    }),
    EventSpec("autoscaler.blocked", None, "warning", "All the demand that gets no launch, and why.", {
        "demand": f"{_DEMAND}, each with its `reason` and `why`.",
    }),
    EventSpec("autoscaler.unblocked", None, "info", "No demand is blocked any more."),
    EventSpec("autoscaler.provider_failed", None, "error", "The provider cannot list or end its machines."),
    EventSpec("autoscaler.file_rejected", None, "error", "A changed cluster file cannot be used."),
    EventSpec("autoscaler.stopped", "STOPPED", "info", "Its cluster ended.", final=True),
)  # fmt: skip

REASONS = (
    ReasonSpec("MAX_WORKERS", "waiting", "A launch would pass `max_workers`."),
    ReasonSpec("NO_NODE_TYPE", "waiting", "No worker type could hold it."),
    ReasonSpec("GPU_NODES_ONLY", "waiting", "It needs no GPU, and only a GPU node could be added."),
    ReasonSpec("BACKING_OFF", "waiting", "Launches of the types that could hold it have failed lately."),
    ReasonSpec("UPSCALING_SPEED", "waiting", "As many nodes are launching as `upscaling_speed` allows."),
    ReasonSpec("LAUNCH_FAILED", "ending", "A machine did not start, or its node never joined."),
)

METRICS = (
    MetricSpec(
        "obsray_autoscaler_nodes", "gauge", "", "Workers that are launching, running or leaving.",
        ("node_type", "state"),
    ),
    MetricSpec(
        "obsray_autoscaler_blocked_demand", "gauge", "", "Tasks, actors and bundles that get no launch.",
        ("reason",),
    ),
    MetricSpec(
        "obsray_autoscaler_launches_total", "counter", "", "Launches that joined or failed.",
        ("node_type", "outcome"),
    ),
    MetricSpec(
        "obsray_autoscaler_launch_seconds", "histogram", "s", "Time from a launch until its node joined.",
        ("node_type",), buckets=(1, 2.5, 5, 10, 30, 60, 120, 300, 600),
    ),
)  # fmt: skip

INTERVAL = Setting("AUTOSCALER_INTERVAL", "1s", duration, "Time between the autoscaler's rounds.")

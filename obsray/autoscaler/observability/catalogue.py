"""Events, reasons, metrics and settings of the autoscaler. A cluster has one, labelled `autoscaler`."""

from obsray.base.settings import Setting, duration
from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, ReasonSpec

_TYPE = {"node_type": "The node type."}
_MACHINE = {**_TYPE, "machine": "The name of the process, host or pod that runs the node."}
_CAUSE = {"cause": "What the provider reports as the cause."}
_NODE = {"node": "The node's id."}
_DEMAND = "The `source`, `label`, `resources`, `selector` and `count` of up to 50 kinds of work or request"

HEAD_SOURCES = NODE_STARTERS = ("autoscaler",)

EVENTS = (
    EventSpec("autoscaler.running", "RUNNING", "info", "The autoscaler started, or read a changed cluster file.", {
        "provider": "The kind of provider that launches nodes.", "max_workers": "The limit on worker nodes.",
        "node_types": "`resources`, `min_workers` and `max_workers` of each worker type.",
        "reread": "True if it read a changed file, and false if its process has just started.",
    }),
    EventSpec("autoscaler.scaled_up", None, "info", "The autoscaler is launching nodes of one type.", {
        **_TYPE, "count": "How many nodes.", "machines": "The names of their processes, hosts or pods.",
        "node_resources": "The resources of each node.", "demand": f"{_DEMAND} that need them.",
    }),
    EventSpec("autoscaler.launch_waiting", None, "info", "A launched machine has not started yet.", {
        **_MACHINE, **_CAUSE,
    }),
    EventSpec("autoscaler.node_joined", None, "info", "A launched node joined the cluster.", {
        **_MACHINE, **_NODE, "seconds": "Time since its launch.",
    }),
    EventSpec("autoscaler.launch_failed", None, "error", "A launch failed, or its node never joined.", {
        **_MACHINE, **_CAUSE, "failures": "How many times in a row this type failed to launch.",
        "backoff_seconds": "Time until the type is tried again.",
    }),
    EventSpec("autoscaler.node_lost", None, "warning", "A node left without being drained by the autoscaler.", {
        **_MACHINE, **_NODE, **_CAUSE,
    }),
    EventSpec("autoscaler.scaled_down", None, "info", "The autoscaler drains a node that is idle or over a limit.", {
        **_TYPE, **_NODE, "idle_seconds": "How long it was idle.",
    }),
    EventSpec("autoscaler.blocked", None, "warning", "Some work needs a node that the autoscaler cannot add.", {
        "demand": f"{_DEMAND}, each with its `reason` and `why`.",
    }),
    EventSpec("autoscaler.unblocked", None, "info", "No work needs a node that cannot be added any more."),
    EventSpec("autoscaler.provider_failed", None, "error", "The provider cannot list or end its machines."),
    EventSpec("autoscaler.file_rejected", None, "error", "A changed cluster file cannot be used."),
    EventSpec("autoscaler.stopped", "STOPPED", "info", "The autoscaler ended with its cluster.", final=True),
)  # fmt: skip

REASONS = (
    ReasonSpec("MAX_WORKERS", "waiting", "Another node would exceed `max_workers`."),
    ReasonSpec("NO_NODE_TYPE", "waiting", "No node type in the cluster file could run it."),
    ReasonSpec("GPU_NODES_ONLY", "waiting", "It needs no GPU, and only a GPU node could be added."),
    ReasonSpec("BACKING_OFF", "waiting", "The node types that could run it have recently failed to launch."),
    ReasonSpec("UPSCALING_SPEED", "waiting", "As many nodes are launching as `upscaling_speed` allows."),
    ReasonSpec("LAUNCH_FAILED", "ending", "A machine did not start, or its node never joined."),
)

METRICS = (
    MetricSpec(
        "obsray_autoscaler_nodes", "gauge", "", "Worker nodes that are launching, running or leaving.",
        ("node_type", "state"),
    ),
    MetricSpec(
        "obsray_autoscaler_blocked_demand", "gauge", "", "Tasks, actors and bundles for which no node can be added.",
        ("reason",),
    ),
    MetricSpec(
        "obsray_autoscaler_launches_total", "counter", "", "Launches that ended, because the node joined or failed.",
        ("node_type", "outcome"),
    ),
    MetricSpec(
        "obsray_autoscaler_launch_seconds", "histogram", "s", "Time from a launch until its node joined.",
        ("node_type",), buckets=(1, 2.5, 5, 10, 30, 60, 120, 300, 600),
    ),
)  # fmt: skip

INTERVAL = Setting(
    "AUTOSCALER_INTERVAL", "1s", duration, "How often the autoscaler decides what to add or remove."
)

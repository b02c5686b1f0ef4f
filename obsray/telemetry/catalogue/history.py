"""The event pipeline's own events, and the limits of stored history."""

from obsray.base.settings import Setting, duration, size
from obsray.telemetry.catalogue.kinds import EventSpec, ReasonSpec

HEAD_SOURCES = ("gcs", "aggregator", "archiver", "exporter", "dashboard", "watcher")
LASTING_ENTITIES = ("node", "job", "actor", "placement_group", "worker", "object")
WATCHED_EVENTS = ("task.blocked",)

EVENTS = (
    EventSpec("telemetry.gap", None, "warning", "Records were lost, cut or removed. The reason says which.", {
        "count": "How many records, or 0 if that cannot be known.",
        "kind": "`events`, `logs` or `spans`, or `records` if the kind is not known.",
        "writer": "The process that wrote them.", "source": "What kind of process that was.",
        "first": "The first missing record's number in its journal. With RETENTION, its cursor.",
        "last": "The same for the last missing record.",
        "sink": "With SINK_REJECTED or SINK_BEHIND, the sink.",
    }),
    EventSpec("telemetry.part_failed", None, "warning", "The side process or part that the label names has failed.", {
        "exit_code": "The process's exit code.", "signal": "The signal that ended it.",
    }),
    EventSpec("telemetry.pruned", None, "info", "Old histories were deleted, for their age or size.", {
        "clusters": "The ids of the first 100.",
        "count": "How many were deleted.", "bytes": "The bytes that were freed.",
    }),
)  # fmt: skip

REASONS = (
    ReasonSpec("NO_ROOM", "ending", "The journal's disk was full, or the record was over 1 MiB."),
    ReasonSpec("UNREADABLE", "ending", "The journal's bytes were damaged, or its file was missing."),
    ReasonSpec("UNKNOWN_TAIL", "ending", "A process died, and its last records, if any, cannot be read."),
    ReasonSpec("LOG_BUDGET", "ending", "One process wrote more output than `OBSRAY_LOG_BUDGET` allows."),
    ReasonSpec("RETENTION", "ending", "Stored records passed a size or age limit."),
)

SIDE_MEMORY = Setting(
    "SIDE_MEMORY", "2GiB", size, "The dashboard, the watcher or a plug-in sink is restarted if it uses more."
)
SIDE_TIMEOUT = Setting(
    "SIDE_TIMEOUT", "15s", duration, "A side process is restarted if it stalls for this long."
)
HISTORY_SIZE = Setting(
    "HISTORY_SIZE", "2GiB", size, "Disk space for one cluster's records, apart from its logs."
)
HISTORY_AGE = Setting("HISTORY_AGE", "30d", duration, "How long stored records and ended clusters are kept.")
HOME_SIZE = Setting("HOME_SIZE", "10GiB", size, "Disk space for all ended clusters in `OBSRAY_HOME`.")
LOG_SIZE = Setting("LOG_SIZE", "512MiB", size, "Disk space for one cluster's logs.")
LOG_BUDGET = Setting("LOG_BUDGET", "64MiB", size, "Log text that is stored from one process in an hour.")

"""What processes and calls consume: the setting, events and metrics."""

from obsray.base.settings import Setting, flag
from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, Subject

PROFILING = Setting("PROFILING", "true", flag, "Whether drivers and workers sample their stacks.")

EVENTS = (
    EventSpec("code.sent", None, "debug", "A process first sent a function or class. The label is its name.", {
        "digests": "A hash of the code of each of the user's functions that it uses, by name. Lines and comments "
                   "do not count.",
    }),
    EventSpec("object.borrowed", None, "debug", "Another process has held a reference to it for about a second.", {
        "borrower": "That worker or driver.",
    }),
    EventSpec("object.returned", None, "debug", "That process no longer holds it.", {
        "borrower": "That worker or driver.",
    }),
    EventSpec("object.mapped", None, "debug", "It was freed a second or two ago, but a view of it, such as an array, "
              "keeps it in this node's store.", {
        "size": "Its size in bytes.", "viewers": "The workers and drivers that have such a view.",
    }),
    EventSpec("object.unmapped", None, "debug", "The last of those views has gone."),
)  # fmt: skip

_GPU = ("node_id", "gpu")
_WHO = ("node_id", "role", "label")
_ACTOR = (Subject(("actor",), {"label": "label"}, where={"role": "actor"}),)

METRICS = (
    MetricSpec(
        "obsray_process_cpu_seconds_total", "counter", "s", "CPU time, with that of child processes.",
        _WHO, about=_ACTOR,
    ),
    MetricSpec(
        "obsray_process_runnable_seconds_total", "counter", "s", "Time that threads waited for a CPU.",
        _WHO, about=_ACTOR,
    ),
    MetricSpec("obsray_process_memory_bytes", "gauge", "By", "Resident memory that is not shared.", _WHO),
    MetricSpec(
        "obsray_process_io_bytes_total", "counter", "By", "Bytes of files and pipes: `read` or `write`.",
        (*_WHO, "direction"), about=_ACTOR,
    ),
    MetricSpec("obsray_gpu_utilization_ratio", "gauge", "1", "Share of the time that a GPU ran.", _GPU, stored=True),
    MetricSpec("obsray_gpu_memory_bytes", "gauge", "By", "Memory: `used` and `total`.", (*_GPU, "state"), stored=True),
)  # fmt: skip

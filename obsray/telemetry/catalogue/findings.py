"""Findings: trouble that detectors see in the history, though nothing may have failed."""

from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, ReasonSpec

LASTING_ENTITIES = ("finding",)
WORK_EVENTS = ("task.submitted", "actor.pending", "placement_group.pending", "object.created")

_EVIDENCE = {"evidence": "The figures that show the problem."}

EVENTS = (
    EventSpec("finding.opened", "OPEN", "warning", "A detector found a problem. The label is the culprit's.", {
        "key": "What equal problems have in common.", "advice": "What to do about it.",
        "culprit": "The `entity`, `entity_id` and `label` of what causes it.",
        "affected": "The ids of the first 50 entities that have the problem or suffer from it.",
        "number": "How many equal problems it stands for.",
        "since": "When the problem was first visible, in Unix nanoseconds.", **_EVIDENCE,
    }),
    EventSpec("finding.closed", "CLOSED", "info", "The problem is over, or the cluster has ended.", {
        "ending": "CLEARED, or JOB_ENDED if it lasted as long as its job.",
        "until": "When the problem was last visible, in Unix nanoseconds.",
        "summary": "The problem as it was then.", **_EVIDENCE,
    }, final=True),
)  # fmt: skip

REASONS = (
    ReasonSpec("MEMORY_GROWTH", "finding", "A process's memory grows steadily."),
    ReasonSpec("STORE_HELD", "finding", "Objects that are never released fill an object store."),
    ReasonSpec("STALLED", "finding", "A call or a driver waits in one place, and nothing wakes it."),
    ReasonSpec("CPU_STARVED", "finding", "Work runs more threads than it has CPUs for."),
    ReasonSpec("STRAGGLER", "finding", "A task or a worker is far slower than its peers."),
    ReasonSpec("SKEW", "finding", "One key has so many rows that one task does most of the work."),
    ReasonSpec("STARVED", "finding", "Work waits for resources while other work keeps getting them."),
    ReasonSpec("IDLE_RESERVATION", "finding", "CPUs or GPUs are held and not used."),
    ReasonSpec("CRASH_LOOP", "finding", "An actor, a replica or a task's worker dies again and again."),
    ReasonSpec("ERROR_RATE", "finding", "A large share of requests or calls fail."),
    ReasonSpec("LATENCY", "finding", "Requests take much longer than they did, or wait long in a queue."),
    ReasonSpec("REGRESSION", "finding", "A job is much slower than earlier runs of its script."),
)

METRICS = (
    MetricSpec("obsray_findings", "gauge", "", "Findings that are open.", ("reason",), merge="max"),
    MetricSpec("obsray_findings_opened_total", "counter", "", "Findings that have been opened.", ("reason",)),
    MetricSpec("obsray_detector_cpu_seconds_total", "counter", "s", "CPU time that the detectors have used."),
)

"""Metrics and settings of submitted jobs. Their events are the `job` events of `core`."""

from obsray.base.settings import Setting, duration, size
from obsray.telemetry.catalogue.kinds import MetricSpec

METRICS = (
    MetricSpec("obsray_job_submissions_total", "counter", "", "Submitted jobs that have ended.", ("state",)),
)

OUTPUT_LIMIT = Setting(
    "JOB_OUTPUT_LIMIT", "64MiB", size, "How much of a submitted job's latest output is kept."
)
STOP_GRACE = Setting(
    "JOB_STOP_GRACE", "3s", duration, "Time between SIGTERM and SIGKILL when a job is stopped."
)
START_TIMEOUT = Setting(
    "JOB_START_TIMEOUT",
    "15m",
    duration,
    "How long a submitted job waits for a node that could run its command. Time in the queue does not count.",
)

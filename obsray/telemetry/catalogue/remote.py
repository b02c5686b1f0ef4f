"""Events, metrics, the reason and the setting of remote drivers."""

from obsray.base.settings import Setting, duration
from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, ReasonSpec


def _timeout(text: str) -> float:
    if (seconds := duration(text)) < 3:
        raise ValueError(f"{text!r} is too short: a driver is heard from once a second, so give 3s or more")
    return seconds


RECONNECT_TIMEOUT = Setting(
    "RECONNECT_TIMEOUT",
    "60s",
    _timeout,
    "Silence after which a remote driver's job ends. Set it for that driver.",
)

EVENTS = (
    EventSpec("job.disconnected", None, "warning", "A remote driver's connection broke. Its work goes on.", {
        "timeout": "Seconds of silence after which the job ends.",
    }),
    EventSpec("job.reconnected", None, "info", "A remote driver resumed its connection.", {
        "seconds": "How long it was away.",
    }),
)  # fmt: skip

REASONS = (
    ReasonSpec(
        "DRIVER_DISCONNECTED", "waiting", "The job's remote driver is out of reach, and may come back."
    ),
)

METRICS = (
    MetricSpec(
        "obsray_remote_drivers", "gauge", "", "Remote drivers, by whether they are `connected` or `disconnected`.",
        ("state",),
    ),
    MetricSpec("obsray_remote_reconnects_total", "counter", "", "Connections that remote drivers resumed."),
    MetricSpec(
        "obsray_remote_object_bytes_total", "counter", "By",
        "Bytes of large values that went `to_driver` or came `from_driver`, for remote drivers.", ("direction",),
    ),
)  # fmt: skip

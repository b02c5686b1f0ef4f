"""Sinks: their settings, and what is recorded about them."""

from obsray.base.settings import Setting
from obsray.telemetry.catalogue.kinds import EventSpec, ReasonSpec


def _urls(text: str) -> list[str]:
    return list(dict.fromkeys(url.strip() for url in text.split(",") if url.strip()))


def _detail(text: str) -> str:
    if text.strip().lower() not in ("merged", "all"):
        raise ValueError(f"{text!r} is neither merged nor all")
    return text.strip().lower()


EXPORTERS = Setting(
    "EXPORTERS", "", _urls,
    "More sinks, as comma-separated URLs: `file:///x/events.jsonl`, `webhook+https://...`, "
    "`otlp+grpc://...`, `otlp+http://...`.",
)  # fmt: skip
EXPORT_DETAIL = Setting(
    "EXPORT_DETAIL", "merged", _detail,
    "`merged` folds `task.submitted` and `task.running` into the attempt's final event; `all` sends each.",
)  # fmt: skip

EVENTS = (
    EventSpec("telemetry.sink_down", None, "warning", "A sink has failed twice in a row, or its process died.", {
        "sink": "The sink's name.", "kind": "What could not be sent: events, logs, spans or metrics.",
    }),
    EventSpec("telemetry.sink_up", None, "info", "The sink accepts records again.", {
        "sink": "The sink's name.", "seconds": "How long it was down.",
    }),
    EventSpec("telemetry.export_handed_back", None, "info", "A node could not send to a sink, so the head does.", {
        "sink": "The sink's name.",
    }),
)  # fmt: skip

REASONS = (
    ReasonSpec("SINK_REJECTED", "ending", "A sink refused the records for good. The history still has them."),
    ReasonSpec("SINK_BEHIND", "ending", "The history's limits removed the records before a sink had them."),
)

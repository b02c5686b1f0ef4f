"""Where Ray sends its events, and how it is told to."""

import hmac
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from obsray.base.layout import HeadInfo

PREFIX = "/ingest/ray/"
URL_VARIABLE = "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR"

_ENTITIES = ("TASK", "ACTOR", "NODE", "WORKER", "DRIVER_JOB", "SUBMISSION_JOB", "PLACEMENT_GROUP")


def secret(token: str) -> str:
    """Ray cannot send a header, so this goes in a URL, where it may be seen. It can only add events."""
    return hmac.new(token.encode(), b"ray-ingest", "sha256").hexdigest()[:32]


def ray_variables(head: "HeadInfo", token: str) -> dict[str, str]:
    """For the environment of every Ray node, and of drivers."""
    base = urlsplit(head.metrics_url or head.dashboard_url or "")
    if not base.netloc:
        raise ValueError("this head has no HTTP port for Ray to send events to")
    types = [f"{entity}_{part}_EVENT" for entity in _ENTITIES for part in ("DEFINITION", "LIFECYCLE")]
    return {
        URL_VARIABLE: f"{base.scheme}://{base.netloc}{PREFIX}{secret(token)}",
        "RAY_DASHBOARD_AGGREGATOR_AGENT_EXPOSABLE_EVENT_TYPES": ",".join(
            [*types, "ACTOR_TASK_DEFINITION_EVENT"]
        ),
        "RAY_ENABLE_PYTHON_RAY_EVENT_TYPES": ",".join(name for name in types if "SUBMISSION" in name),
        "RAY_enable_core_worker_ray_event_to_aggregator": "1",
        "RAY_enable_ray_event": "1",
    }

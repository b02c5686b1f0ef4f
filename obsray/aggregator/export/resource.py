"""The OTLP resource of a component on a node."""

import os
import uuid
from collections.abc import Callable, Mapping
from urllib.parse import unquote

from obsray.common.version import __version__

Resources = Callable[[str, str | None], Mapping[str, str]]
"""From a component and a node id to attributes."""

_INSTANCE_NAMESPACE = uuid.UUID("4d63009a-8d0f-11ee-aad7-4c796ed8e320")


def attributes(
    cluster_id: str, component: str, node_id: str | None, env: Mapping[str, str] = os.environ
) -> dict[str, str]:
    return {
        "service.name": f"obsray-{component}",
        "service.version": __version__,
        **_given(env),
        # One for each node, since each value makes a stream in Loki and a target in Prometheus.
        "service.instance.id": str(uuid.uuid5(_INSTANCE_NAMESPACE, f"{cluster_id}/{node_id or ''}")),
        "obsray.cluster_id": cluster_id,
    }


def _given(env: Mapping[str, str]) -> dict[str, str]:
    pairs = [
        pair.partition("=") for pair in env.get("OTEL_RESOURCE_ATTRIBUTES", "").split(",") if pair.strip()
    ]
    given = {unquote(key.strip()): unquote(value.strip()) for key, _, value in pairs}
    if not all(key.strip() and equals for key, equals, _ in pairs):
        given = {}  # The specification has one malformed pair discard them all.
    if name := env.get("OTEL_SERVICE_NAME", "").strip():
        given["service.name"] = name
    return given

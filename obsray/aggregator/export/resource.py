"""The OTLP resource of a component on a node."""

import contextlib
import functools
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from obsray.aggregator.export.fitting import with_usable_keys
from obsray.base.version import __version__
from obsray.telemetry import catalogue

Resources = Callable[[str, str | None], Mapping[str, str]]
"""From a component and a node id to attributes."""

VARIABLES = ("OTEL_SERVICE_NAME", "OTEL_RESOURCE_ATTRIBUTES", "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS")

_INSTANCE_NAMESPACE = uuid.UUID("4d63009a-8d0f-11ee-aad7-4c796ed8e320")
_OF_ONE_MACHINE = ("host.", "os.", "container.", "k8s.pod.", "k8s.node.", "k8s.container.")
_NOT_OURS = ("process.", "telemetry.sdk.")
_environment_lock = threading.Lock()


def attributes(
    cluster_id: str, component: str, node_id: str | None, env: Mapping[str, str] = os.environ
) -> dict[str, str]:
    given, detected = _from_the_sdk(tuple(env.get(name, "").strip() for name in VARIABLES))
    if component not in catalogue.listed("HEAD_SOURCES"):
        detected = {key: value for key, value in detected.items() if not key.startswith(_OF_ONE_MACHINE)}
    return {
        "service.name": f"obsray-{component}",
        "service.version": __version__,
        **detected,
        **given,
        # One for each node, since each value makes a stream in Loki and a target in Prometheus.
        "service.instance.id": str(uuid.uuid5(_INSTANCE_NAMESPACE, f"{cluster_id}/{node_id or ''}")),
        "obsray.cluster_id": cluster_id,
    }


def cached_attributes(cluster_id: str, env: Mapping[str, str]) -> Resources:
    """`attributes` for one sink, which asks about the same few processes in every batch."""
    return functools.lru_cache(4096)(functools.partial(attributes, cluster_id, env=env))


@functools.lru_cache(16)
def _from_the_sdk(values: tuple[str, ...]) -> tuple[dict[str, str], dict[str, str]]:
    """What the variables say, and what the detectors that they name find."""
    if not any(values):
        return {}, {}
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    with _environment(dict(zip(VARIABLES, values, strict=True))):
        given = _texts(OTELResourceDetector().detect().attributes)
        found = _texts(Resource.create().attributes)
    if found["service.name"].startswith("unknown_service"):
        del found["service.name"]
    return given, {key: value for key, value in found.items() if not key.startswith(_NOT_OURS)}


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    def text(value: object) -> str:
        return str(value).encode(errors="backslashreplace").decode()

    return with_usable_keys({text(key): text(value) for key, value in values.items()})


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """The SDK reads only this process's variables, and a later `obsray export` needs the cluster's."""
    with _environment_lock:
        before = {name: os.environ.get(name) for name in values if os.environ.get(name, "") != values[name]}
        os.environ.update({name: values[name] for name in before})
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value

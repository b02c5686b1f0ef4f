"""Serve's tracer and instruments. They are declared in the catalogue's `serve` area."""

from obsray.serve import context
from obsray.serve.context import DeploymentID
from obsray.util.metrics import instrument
from obsray.util.tracing import get_tracer

tracer = get_tracer("obsray.serve")

http_duration = instrument("http_server_request_duration_seconds", buffered=True)
http_active = instrument("http_server_active_requests", buffered=True)
request_duration = instrument("obsray_serve_request_duration_seconds", buffered=True)
own_duration = instrument("obsray_serve_own_duration_seconds", buffered=True)
downstream_wait = instrument("obsray_serve_downstream_wait_seconds", buffered=True)
ongoing = instrument("obsray_serve_ongoing_requests", buffered=True)
queued = instrument("obsray_serve_queued_requests", buffered=True)
refused = instrument("obsray_serve_refused_requests_total", buffered=True)
replicas = instrument("obsray_serve_replicas", buffered=True)
target_replicas = instrument("obsray_serve_target_replicas", buffered=True)
replica_failures = instrument("obsray_serve_replica_failures_total", buffered=True)
batch_size = instrument("obsray_serve_batch_size", buffered=True)
model_loads = instrument("obsray_serve_model_loads_total", buffered=True)


def labels(key: DeploymentID, **more: str) -> dict[str, str]:
    return {"application": key.app_name, "deployment": key.name, **more}


def own_labels(**more: str) -> dict[str, str]:
    """This replica's labels; empty ones for code that runs outside Serve."""
    replica = context.replica
    return labels(replica.replica_id.deployment_id if replica else DeploymentID("", ""), **more)

"""Model serving, with Ray Serve's API."""

from obsray.serve.api import (
    RunTarget,
    _run,
    delete,
    get_app_handle,
    get_deployment_handle,
    proxy_urls,
    run,
    run_many,
    shutdown,
    shutdown_async,
    start,
    status,
)
from obsray.serve.batching import batch
from obsray.serve.config import HTTPOptions
from obsray.serve.context import get_multiplexed_model_id, get_replica_context
from obsray.serve.deployments import Application, Deployment, deployment
from obsray.serve.ingress_app import ingress
from obsray.serve.multiplex import multiplexed

__all__ = [
    "Application", "Deployment", "HTTPOptions", "RunTarget", "_run", "batch", "delete", "deployment",
    "get_app_handle", "get_deployment_handle", "get_multiplexed_model_id", "get_replica_context", "ingress",
    "multiplexed", "proxy_urls", "run", "run_many", "shutdown", "shutdown_async", "start", "status",
]  # fmt: skip

from obsray.serve import (
    config as config,
    context as context,
    exceptions as exceptions,
    handle as handle,
    metrics as metrics,
    schema as schema,
)
from obsray.serve.api import (
    RunTarget as RunTarget,
    _run as _run,
    delete as delete,
    get_app_handle as get_app_handle,
    get_deployment_handle as get_deployment_handle,
    proxy_urls as proxy_urls,
    rollback as rollback,
    run as run,
    run_many as run_many,
    shutdown as shutdown,
    shutdown_async as shutdown_async,
    start as start,
    status as status,
    versions as versions,
)
from obsray.serve.batching import batch as batch
from obsray.serve.config import Canary as Canary, HTTPOptions as HTTPOptions
from obsray.serve.context import (
    get_multiplexed_model_id as get_multiplexed_model_id,
    get_replica_context as get_replica_context,
)
from obsray.serve.deployments import (
    Application as Application,
    Deployment as Deployment,
    deployment as deployment,
)
from obsray.serve.ingress_app import ingress as ingress
from obsray.serve.multiplex import multiplexed as multiplexed

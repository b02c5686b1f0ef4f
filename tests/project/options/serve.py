from obsray import serve

_OF_A_DEPLOYMENT = (
    "version num_replicas ray_actor_options placement_group_bundles placement_group_strategy max_replicas_per_node "
    "user_config max_ongoing_requests max_queued_requests backpressure_config autoscaling_config logging_config "
    "graceful_shutdown_wait_loop_s graceful_shutdown_timeout_s health_check_period_s health_check_timeout_s "
    "max_constructor_retry_count rolling_update_percentage max_surge_percent"
)
INTERNAL = {
    "serve.start": "detached",
    # Ray only prints it.
    "serve.HTTPOptions": "root_url",
    # These are facts that obsray gives, and users read.
    "serve.config.AutoscalingContext": "aggregated_metrics capacity_adjusted_max_replicas raw_metrics "
    "capacity_adjusted_min_replicas last_scale_down_time last_scale_up_time",
    "serve.schema.Application*": "last_deployed_time_s",
    "serve.schema.Deployment*": "status_trigger",
    # They choose how Ray's router finds a replica and encodes a call.
    "serve.handle.DeploymentHandle.options": "_prefer_local_routing _by_reference request_serialization "
    "response_serialization",
}
WORKS = {
    "serve.deployment": _OF_A_DEPLOYMENT,
    "serve.Deployment.options": _OF_A_DEPLOYMENT,
    "serve.schema.RayActorOptionsSchema": "fallback_strategy",
}
REFUSED = {
    "serve.deployment": "*",
    "serve.Deployment.options": "*",
    "serve.handle.DeploymentHandle.options": "*",
    "serve.schema.*Schema": "*",
    "serve.start": "grpc_options tracing_config controller_options",
}


def _deployed(part):
    """A part of a config is checked with the whole."""
    return lambda kind, **options: serve.schema.ServeDeploySchema(applications=[], **{part: kind(**options)})


CALLS = {
    "serve.start": lambda start, **options: start(**options),
    "serve.deployment": lambda decorate, **options: decorate(**options)(lambda: None),
    "serve.Deployment.options": lambda method, **options: method(
        serve.deployment(name="a")(lambda: None), **options
    ),
    "serve.handle.DeploymentHandle.options": lambda method, **options: method(None, **options),
    "serve.schema.DeploymentSchema": lambda kind, **options: kind(name="a", **options),
    "serve.schema.RayActorOptionsSchema": lambda kind, **options: serve.schema.DeploymentSchema(
        name="a", ray_actor_options=kind(**options)
    ),
    "serve.schema.HTTPOptionsSchema": _deployed("http_options"),
    "serve.schema.gRPCOptionsSchema": _deployed("grpc_options"),
    "serve.schema.ServeApplicationSchema": lambda kind, **options: kind(import_path="a:b", **options),
    "serve.schema.ServeDeploySchema": lambda kind, **options: kind(applications=[], **options),
}

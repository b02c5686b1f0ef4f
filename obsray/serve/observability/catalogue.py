"""Serve: applications, deployments, replicas and proxies. Requests give spans and metrics."""

from obsray.base.settings import Setting, duration, flag
from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, ReasonSpec, Subject

LASTING_ENTITIES = ("application", "deployment", "replica", "proxy")

PACK = Setting(
    "SERVE_PACK",
    "false",
    flag,
    "Pack replicas onto as few nodes as possible, instead of spreading them. Read when Serve starts.",
)
PROXY_DRAIN = Setting(
    "SERVE_PROXY_DRAIN",
    "5s",
    duration,
    "How long a draining node's proxy fails `/-/healthz`, and still serves, before it closes its port.",
)

_CHANGE = {"change": "Identifies the event, so that a restarted controller does not write it again."}
_VERSION = {"version": "Rises with each change of this entity.", **_CHANGE}
_APPLICATION = {
    **_VERSION,
    "route_prefix": "Where it is served.",
    "ingress": "The name of the deployment that gets its requests.",
    "deployment": "The deployment that is the cause of this state.",
    "current_version": "The last version that was deployed in full.",
}
_OF_VERSION = {**_CHANGE, "application_version": "The version's number."}
_FIGURES = {
    "seconds": "How long the canary ran.",
    "share": "Its share of the requests.",
    **{
        f"{prefix}{name}": text.format(whose)
        for prefix, whose in (("", "The canary's"), ("old_", "The old version's"))
        for name, text in (
            ("requests", "{} requests."),
            ("errors", "{} failed requests."),
            ("error_rate", "{} failed requests, as a share of all."),
            ("p50_s", "{} median latency."),
            ("p95_s", "{} latency at the 95th percentile."),
        )
    },
}
_FAILURE = {
    "lived_s": "How long the replica that failed had existed.",
    "failures_in_a_row": "How many of the deployment's replicas have failed, each within a minute of its start.",
    "error_type": "The type of the exception, if its code raised one.",
    "exit_code": "Its process's exit code, if it exited.",
    "signal": "The signal that killed its process, if one did.",
}
_OF_APPLICATION = {
    **_CHANGE,
    "application": "Its application.",
    "application_name": "That application's name.",
}
_DEPLOYMENT = {
    **_VERSION,
    **_OF_APPLICATION,
    "trigger": "What led to this state.",
    "code_version": "The version that it aims for.",
    "target": "How many replicas it should have.",
    "bounds": "`min_replicas` and `max_replicas`, if it autoscales.",
    "replica": "The replica that last failed.",
}
_REPLICA = {
    **_VERSION,
    "deployment": "Its deployment.",
    "application": "Its application.",
    "code_version": "The version that it runs.",
    "actor": "Its actor.",
    "node": "Its node.",
    "pid": "Its process.",
}
_PROXY = {**_VERSION, "url": "Where it listens.", "actor": "Its actor."}

EVENTS = (
    EventSpec(
        "application.deploying", "DEPLOYING", "info", "It was deployed, or deployed again.", _APPLICATION
    ),
    EventSpec("application.running", "RUNNING", "info", "All its deployments are up.", _APPLICATION),
    EventSpec(
        "application.unhealthy", "UNHEALTHY", "warning", "A deployment has lost replicas.", _APPLICATION
    ),
    EventSpec(
        "application.deploy_failed", "DEPLOY_FAILED", "error", "A new version did not come up.", _APPLICATION
    ),
    EventSpec(
        "application.version_created",
        None,
        "info",
        "A deploy or a rollback made a new version.",
        {**_OF_VERSION, "changes": "What differs from the current version."},
    ),
    EventSpec(
        "application.canary_started",
        None,
        "info",
        "A new version got its share of the requests.",
        {
            **_OF_VERSION,
            "share": "That share.",
            "seconds": "How long the trial is to last.",
            "max_error_rate": "How far its error rate may exceed the old version's.",
            "max_latency_ratio": "How many times the old version's latency its own may be.",
            "min_requests": "How many requests each version needs for a verdict.",
        },
    ),
    EventSpec(
        "application.canary_passed",
        None,
        "info",
        "A canary did well, and is rolled out in full.",
        {**_OF_VERSION, **_FIGURES},
    ),
    EventSpec("application.promoted", None, "info", "A new version became the current one.", _OF_VERSION),
    EventSpec(
        "application.rolled_back",
        None,
        "warning",
        "A new version failed, and the deploy is undone.",
        {
            **_OF_VERSION,
            **_FIGURES,
            "restored": "The version that serves on, if there is one.",
            "deployment": "The deployment that failed to start, if that was the cause.",
        },
    ),
    EventSpec(
        "application.version_abandoned",
        None,
        "info",
        "Another deploy began before this one was complete.",
        _OF_VERSION,
    ),
    EventSpec(
        "application.version_cut_short",
        None,
        "warning",
        "An old version was ended while requests still ran in it.",
        _OF_VERSION,
    ),
    EventSpec("application.deleting", "DELETING", "info", "Its replicas are being drained.", _APPLICATION),
    EventSpec("application.stopped", "STOPPED", "info", "It was deleted.", _APPLICATION, final=True),
    EventSpec(
        "deployment.updating", "UPDATING", "info", "A version is rolled out, or it is deleted.", _DEPLOYMENT
    ),
    EventSpec("deployment.healthy", "HEALTHY", "info", "Its replicas match its target.", _DEPLOYMENT),
    EventSpec("deployment.upscaling", "UPSCALING", "info", "Replicas are being added.", _DEPLOYMENT),
    EventSpec("deployment.downscaling", "DOWNSCALING", "info", "Replicas are being removed.", _DEPLOYMENT),
    EventSpec(
        "deployment.unhealthy", "UNHEALTHY", "warning", "A replica failed, and is replaced.", _DEPLOYMENT
    ),
    EventSpec(
        "deployment.deploy_failed", "DEPLOY_FAILED", "error", "A new version did not come up.", _DEPLOYMENT
    ),
    EventSpec(
        "deployment.scaled",
        None,
        "info",
        "Its target changed. With AUTOSCALED, the figures that decided.",
        {
            **_OF_APPLICATION,
            "from": "The target before.",
            "to": "The target now.",
            "policy": "`default`, or the policy's name.",
            "desired": "What the policy asked for.",
            "ongoing_requests": "Running and queued requests, aggregated over the look-back period.",
            "queued_requests": "How many of those were queued.",
            "target_ongoing_requests": "The target for a replica.",
            "aggregation": "`mean`, `max` or `min`.",
            "look_back_s": "The look-back period.",
            "running_replicas": "How many were up.",
            "min_replicas": "The lower bound.",
            "max_replicas": "The upper bound.",
            "factor": "The scaling factor.",
            "held_s": "How long the load had pointed this way.",
        },
    ),
    EventSpec(
        "deployment.policy_failed",
        None,
        "error",
        "Its autoscaling policy raised. The target stays.",
        {
            **_OF_APPLICATION,
            "traceback": "The traceback.",
        },
    ),
    EventSpec(
        "deployment.crash_looping",
        None,
        "warning",
        "Its replicas keep failing. Written at every third failure.",
        {**_OF_APPLICATION, **_FAILURE, "replica": "The replica that failed last."},
    ),
    EventSpec(
        "deployment.stopped",
        "STOPPED",
        "info",
        "It was deleted.",
        {**_VERSION, **_OF_APPLICATION},
        final=True,
    ),
    EventSpec("replica.starting", "STARTING", "info", "A replica is wanted.", _REPLICA),
    EventSpec("replica.launched", None, "debug", "Its actor was asked for.", _REPLICA),
    EventSpec("replica.placed", None, "debug", "It has a process, and its constructor begins.", _REPLICA),
    EventSpec("replica.running", "RUNNING", "info", "It takes requests.", _REPLICA),
    EventSpec("replica.updating", "UPDATING", "info", "Its config is being changed in place.", _REPLICA),
    EventSpec(
        "replica.recovering", "RECOVERING", "info", "A restarted controller is contacting it.", _REPLICA
    ),
    EventSpec("replica.pending_migration", "PENDING_MIGRATION", "info", "Its node is draining.", _REPLICA),
    EventSpec(
        "replica.stopping",
        "STOPPING",
        "info",
        "It gets no more requests. An error, if it failed.",
        {**_REPLICA, **_FAILURE, "came_up": "Whether the replica that failed had been running."},
    ),
    EventSpec(
        "replica.request_failed",
        None,
        "warning",
        "An example of a failed request: at most one a minute for each replica, version and type of error.",
        {
            "application_name": "Its application's name.",
            "deployment_name": "Its deployment's name.",
            "application_version": "The version that served the request.",
            "method": "The method that was called.",
            "error_type": "The exception's type, or an HTTP status of 500 or more.",
            "request_id": "The request's id.",
            "traceback": "The traceback.",
        },
    ),
    EventSpec(
        "replica.stopped",
        "STOPPED",
        "info",
        "It has gone. A warning, if that cut requests short.",
        _REPLICA,
        final=True,
    ),
    EventSpec("proxy.starting", "STARTING", "debug", "A node is to get an HTTP proxy.", _PROXY),
    EventSpec("proxy.healthy", "HEALTHY", "info", "It listens, and knows the routes.", _PROXY),
    EventSpec(
        "proxy.unhealthy", "UNHEALTHY", "error", "It cannot listen, or died. It is started again.", _PROXY
    ),
    EventSpec(
        "proxy.draining", "DRAINING", "info", "Its node is draining: `/-/healthz` answers 503.", _PROXY
    ),
    EventSpec("proxy.stopped", "STOPPED", "info", "It has gone.", _PROXY, final=True),
)

REASONS = (
    ReasonSpec("CONFIGURED", "waiting", "A deployment's target was set by deploying it."),
    ReasonSpec("AUTOSCALED", "waiting", "A deployment's target was set by its autoscaling policy."),
    ReasonSpec("EXTERNALLY_SCALED", "waiting", "A deployment's target was set through the scale route."),
    ReasonSpec("REPLICA_STARTUP_FAILED", "ending", "A replica's constructor or `reconfigure` failed."),
    ReasonSpec("HEALTH_CHECK_FAILED", "ending", "A replica failed its health checks, or died."),
    ReasonSpec("CANARY_ERRORS", "ending", "Too many of a canary's requests failed."),
    ReasonSpec("CANARY_LATENCY", "ending", "A canary answered too slowly."),
    ReasonSpec(
        "TOO_FEW_REQUESTS", "ending", "A canary's time ran out before there were enough requests to judge it."
    ),
    ReasonSpec("NO_ROOM", "ending", "A new version did not fit, and kept the old one from serving."),
    ReasonSpec("REPLACED", "ending", "A replica of another version took its place."),
    ReasonSpec("SCALED_DOWN", "ending", "Its deployment needs fewer replicas."),
    ReasonSpec("DELETED", "ending", "Its application or deployment was deleted."),
)

_WHO = ("application", "deployment")
_IN_SERVICE = (Subject(("application",), {"application": "label", "version": "current_version"}),)
# The buckets of the HTTP conventions, and two below them: an echo is answered in well under 5 ms.
_LATENCY = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)

METRICS = (
    MetricSpec(
        "http_server_request_duration_seconds",
        "histogram",
        "s",
        "HTTP requests at Serve's proxies. The route is a template; status 499 is a client that hung up.",
        (
            "application",
            "http_request_method",
            "http_route",
            "http_response_status_code",
            "url_scheme",
            "error_type",
        ),
        buckets=_LATENCY,
        stored=True,
    ),
    MetricSpec(
        "http_server_active_requests",
        "gauge",
        "",
        "HTTP requests in progress at Serve's proxies.",
        ("application", "http_request_method", "url_scheme"),
    ),
    MetricSpec(
        "obsray_serve_request_duration_seconds",
        "histogram",
        "s",
        "Time in a replica, for HTTP requests and handle calls. The outcome is ok, error or cancelled. The "
        "version is the application's. The error's type is an exception's, or an HTTP status of 500 or more.",
        (*_WHO, "version", "outcome", "error_type"),
        buckets=_LATENCY,
        stored=True,
        about=_IN_SERVICE,
    ),
    MetricSpec(
        "obsray_serve_own_duration_seconds",
        "histogram",
        "s",
        "The part of a request's time in a replica in which none of its handle calls was unfinished.",
        (*_WHO, "version"),
        buckets=_LATENCY,
        stored=True,
        about=_IN_SERVICE,
    ),
    MetricSpec(
        "obsray_serve_downstream_wait_seconds",
        "histogram",
        "s",
        "The rest of that time, for the requests that made handle calls.",
        (*_WHO, "version"),
        buckets=_LATENCY,
        stored=True,
        about=_IN_SERVICE,
    ),
    MetricSpec(
        "obsray_serve_ongoing_requests", "gauge", "", "Requests that replicas are running.", _WHO, stored=True
    ),
    MetricSpec(
        "obsray_serve_queued_requests", "gauge", "", "Requests that wait at their callers.", _WHO, stored=True
    ),
    MetricSpec(
        "obsray_serve_refused_requests_total",
        "counter",
        "",
        "Requests past `max_queued_requests`.",
        _WHO,
        stored=True,
    ),
    MetricSpec("obsray_serve_replicas", "gauge", "", "Replicas, by state.", (*_WHO, "state"), stored=True),
    MetricSpec(
        "obsray_serve_target_replicas", "gauge", "", "How many replicas there should be.", _WHO, stored=True
    ),
    MetricSpec(
        "obsray_serve_replica_failures_total",
        "counter",
        "",
        "Replicas that failed to start, or later.",
        _WHO,
        stored=True,
    ),
    MetricSpec(
        "obsray_serve_batch_size",
        "histogram",
        "",
        "Requests in each call of a `@serve.batch` function.",
        (*_WHO, "function"),
        buckets=(1, 2, 4, 8, 16, 32, 64, 128, 256),
    ),
    MetricSpec(
        "obsray_serve_model_loads_total", "counter", "", "Models loaded by `@serve.multiplexed`.", _WHO
    ),
)

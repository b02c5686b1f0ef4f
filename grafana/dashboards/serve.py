from grafana.kit import Dashboard, Logs, Row, Series, Stat, Traces, quantiles

APP = 'application=~"$application"'
WHO = f'{APP}, deployment=~"$deployment"'
HTTP = "http_server_request_duration_seconds"
FAILURES = "obsray_serve_replica_failures_total"
REPLICA = "obsray_serve_request_duration_seconds"


def rate(metric: str, by: str = "") -> str:
    return f"sum{f' by ({by})' if by else ''} (rate({metric}[$__rate_interval]))"


def by_deployment(metric: str, *more: str) -> str:
    return f"sum by ({', '.join(['deployment', *more])}) ({metric}{{{WHO}}})"


DASHBOARD = Dashboard(
    "Serve",
    "Traffic, latency and errors of Serve's applications, and how their deployments scale.",
    variables={"application": "obsray_serve_target_replicas", "deployment": "obsray_serve_target_replicas"},
    rows=[
        Row(
            "Now",
            [
                Stat("HTTP requests", rate(f"{HTTP}_count{{{APP}}}"), unit="reqps", doc="At the proxies."),
                Stat(
                    "Server errors",
                    rate(f'{HTTP}_count{{{APP}, http_response_status_code=~"5.."}}'),
                    unit="reqps",
                    doc="Responses with a status of 500 or more.",
                ),
                Stat(
                    "In progress",
                    f"sum(http_server_active_requests{{{APP}}})",
                    unit="short",
                    doc="At the proxies.",
                ),
                Stat(
                    "Replicas up",
                    f'sum(obsray_serve_replicas{{{WHO}, state="RUNNING"}})',
                    unit="short",
                    doc="Replicas that are RUNNING.",
                ),
            ],
        ),
        Row(
            "HTTP",
            [
                Series(
                    "Requests by route",
                    {"{{http_route}}": rate(f"{HTTP}_count{{{APP}}}", "http_route")},
                    unit="reqps",
                    stacked=True,
                    doc="Routes are templates, not paths.",
                ),
                Series(
                    "Requests by status",
                    {
                        "{{http_response_status_code}}": rate(
                            f"{HTTP}_count{{{APP}}}", "http_response_status_code"
                        )
                    },
                    unit="reqps",
                    stacked=True,
                    doc="499 is a client that hung up; 408 is request_timeout_s.",
                ),
                Series(
                    "Latency",
                    quantiles(f"{HTTP}{{{APP}}}"),
                    unit="s",
                    exemplars=True,
                    doc="From the request's headers to its last byte, queueing included.",
                ),
            ],
        ),
        Row(
            "Deployments",
            [
                Series(
                    "Calls",
                    {"{{deployment}} {{outcome}}": rate(f"{REPLICA}_count{{{WHO}}}", "deployment, outcome")},
                    unit="reqps",
                    doc="HTTP requests and handle calls that reached a replica.",
                ),
                Series(
                    "Time in a replica",
                    quantiles(f"{REPLICA}{{{WHO}}}"),
                    unit="s",
                    exemplars=True,
                    doc="Without the time spent queued.",
                ),
                Series(
                    "Running and queued",
                    {
                        "{{deployment}} running": by_deployment("obsray_serve_ongoing_requests"),
                        "{{deployment}} queued": by_deployment("obsray_serve_queued_requests"),
                    },
                    unit="short",
                    doc="Their sum is what autoscaling goes by.",
                ),
                Series(
                    "Refused",
                    {"{{deployment}}": rate(f"obsray_serve_refused_requests_total{{{WHO}}}", "deployment")},
                    unit="reqps",
                    doc="Requests past max_queued_requests.",
                ),
                Series(
                    "Batch size",
                    {
                        "{{deployment}}": " / ".join(
                            rate(f"obsray_serve_batch_size_{part}{{{WHO}}}", "deployment")
                            for part in ("sum", "count")
                        )
                    },
                    unit="short",
                    doc="The mean number of requests in a batch.",
                ),
                Series(
                    "Model loads",
                    {"{{deployment}}": rate(f"obsray_serve_model_loads_total{{{WHO}}}", "deployment")},
                    unit="ops",
                    doc="A steady rate means that max_num_models_per_replica is too low.",
                ),
            ],
        ),
        Row(
            "Scaling",
            [
                Series(
                    "Replicas",
                    {
                        "{{deployment}} target": by_deployment("obsray_serve_target_replicas"),
                        "{{deployment}} {{state}}": by_deployment("obsray_serve_replicas", "state"),
                    },
                    unit="short",
                    doc="The target, and the replicas in each state.",
                ),
                Series(
                    "Replica failures",
                    {
                        "{{deployment}}": (
                            f"sum by (deployment) (increase({FAILURES}{{{WHO}}}[$__rate_interval]))"
                        )
                    },
                    unit="short",
                    doc="Failed constructors, failed health checks and deaths.",
                ),
                Logs("Scaling decisions", '{service_name=~".+"} | event_name = "obsray.deployment.scaled"'),
                Traces("Slow requests", "{ span.http.route != nil && duration > 100ms }"),
            ],
        ),
    ],
)

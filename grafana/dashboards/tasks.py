from grafana.kit import (
    LOGS,
    Dashboard,
    Logs,
    Row,
    Series,
    Table,
    Traces,
    event_lines,
    quantile,
    quantiles,
    rate,
)

_CHOSEN = '{label=~"$label"}'
_ATTEMPTS = f"obsray_task_attempts_total{_CHOSEN}"
_FAILED = 'obsray_task_attempts_total{label=~"$label", state="FAILED"}'
_RUN = f"obsray_task_duration_seconds{_CHOSEN}"
_WAIT = f"obsray_task_wait_seconds{_CHOSEN}"

DASHBOARD = Dashboard(
    "Tasks and actors",
    "Which tasks run, how long they wait and take, and why they fail.",
    variables={"label": "obsray_task_attempts_total"},
    rows=[
        Row(
            "Tasks",
            [
                Series(
                    "Open tasks",
                    {"{{state}}": 'sum by (state) (obsray_tasks{state=~"PENDING|RUNNING"})'},
                    stacked=True,
                    doc="Of every label.",
                ),
                Series("Attempts ended", {"{{label}}": f"topk(10, {rate(_ATTEMPTS, 'label')})"}, unit="ops"),
                Series(
                    "Time spent running",
                    {"{{label}}": f"topk(10, {rate(f'obsray_task_duration_seconds_sum{_CHOSEN}', 'label')})"},
                    stacked=True,
                    doc="Seconds of running for each second: how many workers a label keeps busy.",
                ),
                Series(
                    "Run time",
                    quantiles(_RUN),
                    unit="s",
                    exemplars=True,
                    doc="Each dot is a task: click it for its trace.",
                ),
                Series(
                    "Wait before running",
                    quantiles(_WAIT),
                    unit="s",
                    exemplars=True,
                    doc="For arguments, resources, a worker, or the actor's earlier calls.",
                ),
                Table(
                    "Slowest, at the 95th percentile",
                    {
                        "Run": quantile(0.95, _RUN, "label") + " > 0",
                        "Wait": quantile(0.95, _WAIT, "label") + " > 0",
                    },
                    unit="s",
                ),
                Traces("Tasks that ran for over a second", "{ span.obsray.run_seconds > 1.0 }"),
            ],
        ),
        Row(
            "Failures",
            [
                Series(
                    "Share that fails",
                    {"{{label}}": f"{rate(_FAILED, 'label')} / ({rate(_ATTEMPTS, 'label')} > 0)"},
                    unit="percentunit",
                ),
                Series(
                    "Causes",
                    {
                        "{{reason}}, retried: {{will_retry}}": rate(
                            "obsray_task_failures_total", "reason, will_retry"
                        )
                        + " > 0"
                    },
                    unit="ops",
                    stacked=True,
                    doc="Of every label.",
                ),
                Table("Failed since the cluster started", {"Attempts": f"sum by (label) ({_FAILED}) > 0"}),
                Logs(
                    "Failed attempts",
                    event_lines('event_name = "obsray.task.failed" | obsray_label =~ "$label"'),
                ),
                Traces("Their traces", "{ span.obsray.task_id != nil && status = error }"),
            ],
        ),
        Row(
            "Actors",
            [
                Series(
                    "Actors", {"{{state}}": 'sum by (state) (obsray_actors{state!="DEAD"})'}, stacked=True
                ),
                Series(
                    "Restarts",
                    {"{{label}}": "sum by (label) (increase(obsray_actor_restarts_total[$__rate_interval]))"},
                ),
                Logs(
                    "Restarts and deaths", event_lines('event_name =~ "obsray[.]actor[.](restarting|dead)"')
                ),
            ],
        ),
        Row(
            "Output",
            [
                Logs("What tasks print and log", f'{LOGS} | obsray_stream != "" | obsray_task_id != ""'),
            ],
        ),
    ],
)

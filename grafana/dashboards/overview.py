from grafana.kit import Dashboard, Logs, Row, Series, Stat, event_lines, quantiles, rate

_USED = 'sum by (resource) (obsray_resources{state="used"})'
_TOTAL = 'sum by (resource) (obsray_resources{state="total"})'

DASHBOARD = Dashboard(
    "Overview",
    "Whether the cluster is healthy and busy, and what has gone wrong.",
    rows=[
        Row(
            "Now",
            [
                Stat("Nodes", 'sum(obsray_nodes{state=~"ALIVE|DRAINING"})'),
                Stat("Running tasks", 'sum(obsray_tasks{state="RUNNING"})'),
                Stat("Waiting tasks", 'sum(obsray_tasks{state="PENDING"})'),
                Stat("Actors", 'sum(obsray_actors{state="ALIVE"})'),
                Stat(
                    "Infeasible",
                    'sum(obsray_waiting{reason="INFEASIBLE"})',
                    bad_from=1,
                    doc="Task queues, actors and placement groups that no node could run.",
                ),
                Stat(
                    "Events lost",
                    "sum(obsray_events_lost_total)",
                    bad_from=1,
                    doc="Since the cluster started. `obsray audit` says more.",
                ),
            ],
        ),
        Row(
            "Work",
            [
                Series(
                    "Attempts ended",
                    {"{{state}}": rate("obsray_task_attempts_total", "state")},
                    unit="ops",
                    stacked=True,
                ),
                Series(
                    "Run time",
                    quantiles("obsray_task_duration_seconds"),
                    unit="s",
                    exemplars=True,
                    doc="Each dot is a task: click it for its trace.",
                ),
                Series(
                    "Wait before running", quantiles("obsray_task_wait_seconds"), unit="s", exemplars=True
                ),
                Series("Resources in use", {"{{resource}}": f"{_USED} / ({_TOTAL} > 0)"}, unit="percentunit"),
                Series(
                    "Why work waits",
                    {"{{reason}}": "sum by (reason) (obsray_waiting)"},
                    stacked=True,
                    doc="Task queues, actors and placement groups, by the reason that each has given.",
                ),
                Series("Jobs", {"{{state}}": "sum by (state) (obsray_jobs)"}),
            ],
        ),
        Row(
            "Trouble",
            [
                Logs(
                    "Warnings and errors",
                    event_lines('obsray_severity =~ "warning|error"'),
                    doc="Open a line for its ids and its trace. `obsray why ID` explains it.",
                ),
            ],
        ),
    ],
)

from grafana.kit import Dashboard, Logs, Row, Series, Stat, Traces, quantiles

CHOSEN = '{operator=~"$operator"}'


def rate(metric: str) -> dict[str, str]:
    return {"{{operator}}": f"sum by (operator) (rate({metric}{CHOSEN}[$__rate_interval]))"}


def level(metric: str) -> dict[str, str]:
    return {"{{operator}}": f"sum by (operator) ({metric}{CHOSEN})"}


DASHBOARD = Dashboard(
    "Data",
    "What datasets' operators produce, and which of them holds the others back.",
    variables={"operator": "obsray_data_output_rows_total"},
    rows=[
        Row(
            "Now",
            [
                Stat(
                    "Running tasks",
                    f"sum(obsray_data_running_tasks{CHOSEN})",
                    unit="short",
                    doc="Of all operators.",
                ),
                Stat(
                    "Queued",
                    f"sum(obsray_data_queued_bytes{CHOSEN})",
                    unit="bytes",
                    doc="Output not yet taken.",
                ),
                Stat(
                    "Finished",
                    'sum(obsray_data_executions_total{state="FINISHED"})',
                    unit="short",
                    doc="Executions since the cluster started.",
                ),
                Stat(
                    "Failed",
                    'sum(obsray_data_executions_total{state="FAILED"})',
                    unit="short",
                    doc="Executions since the cluster started.",
                ),
            ],
        ),
        Row(
            "Throughput",
            [
                Series(
                    "Rows",
                    rate("obsray_data_output_rows_total"),
                    unit="rowsps",
                    doc="What each operator gives.",
                ),
                Series(
                    "Bytes", rate("obsray_data_output_bytes_total"), unit="Bps", doc="Their size in memory."
                ),
            ],
        ),
        Row(
            "Bottleneck",
            [
                Series(
                    "Task time",
                    rate("obsray_data_task_seconds_total")
                    | {"consumer": "sum(rate(obsray_data_consumer_seconds_total[$__rate_interval]))"},
                    unit="short",
                    stacked=True,
                    doc="Seconds of work each second. The widest band is where the cluster's time goes.",
                ),
                Series(
                    "Held back",
                    rate("obsray_data_held_back_seconds_total"),
                    unit="percentunit",
                    doc="Time paused by back-pressure. The bottleneck comes after these operators.",
                ),
                Series(
                    "Tasks", level("obsray_data_running_tasks"), unit="short", doc="Running, by operator."
                ),
                Series(
                    "Queued output",
                    level("obsray_data_queued_bytes"),
                    unit="bytes",
                    doc="Blocks that wait for the next operator or the consumer.",
                ),
            ],
        ),
        Row(
            "Setbacks",
            [
                Series(title, rate(f"obsray_data_{name}_total"), unit="ops", doc=doc)
                for title, name, doc in (
                    ("Retries", "retries", "Tasks that were started again after a failure."),
                    ("Rebuilds", "rebuilds", "Tasks that ran again because their blocks were lost."),
                    ("Bad rows", "bad_rows", "Rows that were set aside."),
                    ("Errored blocks", "errored_blocks", "Tasks whose rows were dropped."),
                )
            ],
        ),
        Row(
            "Executions",
            [
                Series(
                    "Duration",
                    quantiles("obsray_data_execution_duration_seconds"),
                    unit="s",
                    doc="From the first task to the last block.",
                ),
                Logs(
                    "Endings and waits",
                    '{service_name=~".+"} | event_name =~ '
                    '"obsray.(dataset.(finished|failed|borrowing)|operator.waiting)"',
                ),
                Traces("Datasets", '{ name =~ "dataset .*" }'),
            ],
        ),
    ],
)

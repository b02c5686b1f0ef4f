from grafana.kit import Dashboard, Logs, Row, Series, Stat, event_lines, quantiles, rate

DASHBOARD = Dashboard(
    "Pipeline health",
    "Whether what the other dashboards show is complete and current.",
    rows=[
        Row(
            "Now",
            [
                Stat(
                    "Events lost",
                    "sum(obsray_events_lost_total)",
                    bad_from=1,
                    doc="Written and never stored, since the cluster started.",
                ),
                Stat(
                    "Not delivered",
                    'sum(obsray_sink_records_total{outcome=~"rejected|expired"})',
                    bad_from=1,
                    doc="Refused by a sink, or gone from the history before it took them.",
                ),
                Stat("Sinks down", "sum(1 - obsray_sink_up)", bad_from=1),
                Stat("Slowest sink", "max(obsray_sink_lag_seconds)", unit="s", bad_from=120),
                Stat("History", "sum(obsray_history_bytes)", unit="bytes"),
            ],
        ),
        Row(
            "Storing",
            [
                Series(
                    "Events",
                    {"stored": rate("obsray_events_total"), "lost": rate("obsray_events_lost_total")},
                    unit="ops",
                ),
                Series(
                    "From writing to storing",
                    quantiles("obsray_event_lag_seconds"),
                    unit="s",
                    doc="For the oldest event of each batch.",
                ),
                Series("History", {"bytes": "sum(obsray_history_bytes)"}, unit="bytes"),
            ],
        ),
        Row(
            "Sinks",
            [
                Series(
                    "Backlog",
                    {"{{sink}}": "sum by (sink) (obsray_sink_backlog)"},
                    doc="Events, log lines and spans that wait in the history.",
                ),
                Series("Lag", {"{{sink}}": "max by (sink) (obsray_sink_lag_seconds)"}, unit="s"),
                Series(
                    "Outcomes",
                    {"{{sink}} {{outcome}}": rate("obsray_sink_records_total", "sink, outcome")},
                    unit="ops",
                ),
            ],
        ),
        Row(
            "Archive",
            [
                Series(
                    "Archive answers",
                    {"up": "min(obsray_archive_up)"},
                    doc="1 while it answers. Empty if the cluster has no archive.",
                ),
                Series(
                    "Owed to the archive",
                    {"records": "sum(obsray_archive_backlog)"},
                    doc="Stored records that the archive does not have yet.",
                ),
            ],
        ),
        Row(
            "Metrics",
            [
                Series("Series", {"series": "sum(obsray_metric_series)"}),
                Series(
                    "Points left out",
                    {"{{reason}}": rate("obsray_metric_points_dropped_total", "reason")},
                    unit="ops",
                ),
                Logs("Gaps, outages and warnings", event_lines('obsray_entity = "telemetry"')),
            ],
        ),
    ],
)

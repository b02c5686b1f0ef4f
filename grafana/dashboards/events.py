from grafana.kit import EVENTS, LOGS, Dashboard, Logs, Row, Series, event_lines, rate

_CHOSEN = 'obsray_events_total{entity=~"$entity", severity=~"$severity"}'
_FILTER = 'obsray_entity =~ "$entity" | obsray_severity =~ "$severity" | obsray_entity_id =~ "${id}.*"'
_OWNER = " or ".join(
    f'obsray_{kind}_id =~ "${{id}}.*"' for kind in ("task", "actor", "worker", "node", "job")
)
_TROUBLE = f'{EVENTS} | obsray_severity =~ "warning|error" | keep event_name, obsray_reason'
_TROUBLE_COUNTS = f"sum by (event_name, obsray_reason) (count_over_time({_TROUBLE} [$__interval]))"

DASHBOARD = Dashboard(
    "Events",
    "Every change of state, with its cause; and the output that goes with it.",
    variables={"entity": "obsray_events_total", "severity": "obsray_events_total"},
    searches={"id": "The id of a task, actor, worker, node or job, or its first characters."},
    rows=[
        Row(
            "Volume",
            [
                Series(
                    "By entity",
                    {"{{entity}}": rate(_CHOSEN, "entity")},
                    unit="ops",
                    stacked=True,
                    doc="As stored. By default, a task's three events are exported as one.",
                ),
                Series("By severity", {"{{severity}}": rate(_CHOSEN, "severity")}, unit="ops", stacked=True),
                Series(
                    "Warnings and errors",
                    {"{{event_name}} {{obsray_reason}}": _TROUBLE_COUNTS},
                    stacked=True,
                ),
            ],
        ),
        Row(
            "Lines",
            [
                Logs("Events", event_lines(_FILTER), doc="Open a line for its attributes and its trace."),
                Logs("Output and logs", f'{LOGS} | obsray_stream != "" | {_OWNER}'),
            ],
        ),
    ],
)

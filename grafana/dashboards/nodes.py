from grafana.kit import Dashboard, Logs, Row, Series, Traces, event_lines, quantile, quantiles, rate


def _chosen(metric: str, *conditions: str) -> str:
    return metric + "{" + ", ".join(['node_id=~"$node_id"', *conditions]) + "}"


def _share(metric: str, part: str, whole: str, by: str) -> str:
    used, total = (_chosen(metric, f'state="{state}"') for state in (part, whole))
    return f"sum by ({by}) ({used}) / (sum by ({by}) ({total}) > 0)"


_SPILLED = _chosen("obsray_object_store_bytes", 'state="spilled"')

DASHBOARD = Dashboard(
    "Nodes and scheduling",
    "What each node holds, what waits for it, and how its store and workers fare.",
    variables={"node_id": "obsray_resources"},
    rows=[
        Row(
            "Nodes",
            [
                Series("Nodes", {"{{state}}": "sum by (state) (obsray_nodes)"}, stacked=True),
                Series(
                    "CPU",
                    {"{{node_id}}": f"max by (node_id) ({_chosen('obsray_node_cpu_utilization_ratio')})"},
                    unit="percentunit",
                    doc="As measured, whatever tasks have reserved.",
                ),
                Series(
                    "Memory",
                    {"{{node_id}}": _share("obsray_node_memory_bytes", "used", "limit", "node_id")},
                    unit="percentunit",
                ),
                Logs("Joins, drains and deaths", event_lines('obsray_entity = "node"')),
            ],
        ),
        Row(
            "Scheduling",
            [
                Series(
                    "Resources reserved",
                    {
                        "{{resource}} on {{node_id}}": _share(
                            "obsray_resources", "used", "total", "node_id, resource"
                        )
                    },
                    unit="percentunit",
                ),
                Series(
                    "Requests for workers",
                    {"{{reason}}": f"sum by (reason) ({_chosen('obsray_demand')})"},
                    stacked=True,
                    doc="Those that wait at the chosen nodes, by reason.",
                ),
                Series(
                    "Waiting work",
                    {"{{entity}}: {{reason}}": "sum by (entity, reason) (obsray_waiting) > 0"},
                    stacked=True,
                ),
                Series(
                    "Placement groups",
                    {"{{state}}": 'sum by (state) (obsray_placement_groups{state!="REMOVED"})'},
                    stacked=True,
                ),
                Series(
                    "Calls to the GCS, at the 95th percentile",
                    {
                        "{{service}} {{method}}": quantile(
                            0.95, "obsray_rpc_duration_seconds", "service, method"
                        )
                    },
                    unit="s",
                ),
                Logs(
                    "Why work waits",
                    event_lines('event_name =~ "obsray[.](queue|actor|placement_group)[.]waiting"'),
                ),
            ],
        ),
        Row(
            "Workers",
            [
                Series(
                    "Workers", {"{{state}}": f"sum by (state) ({_chosen('obsray_workers')})"}, stacked=True
                ),
                Series("Time to start", quantiles(_chosen("obsray_worker_start_seconds")), unit="s"),
                Series(
                    "Workers ended",
                    {"{{reason}}": rate("obsray_worker_deaths_total", "reason")},
                    unit="ops",
                    stacked=True,
                    doc="On every node.",
                ),
                Traces(
                    "Slow starts, placements and transfers",
                    '{ name =~ "start worker|create actor|place group|transfer object|drain node" '
                    "&& duration > 500ms }",
                ),
            ],
        ),
        Row(
            "Object store",
            [
                Series(
                    "In use",
                    {"{{node_id}}": _share("obsray_object_store_bytes", "used", "capacity", "node_id")},
                    unit="percentunit",
                ),
                Series(
                    "Objects",
                    {"{{node_id}}": f"sum by (node_id) ({_chosen('obsray_objects')})"},
                    stacked=True,
                ),
                Series(
                    "On disk", {"{{node_id}}": f"sum by (node_id) ({_SPILLED})"}, unit="bytes", stacked=True
                ),
                Series(
                    "Traffic",
                    {
                        kind: rate(_chosen(f"obsray_object_{kind}_bytes_total"))
                        for kind in ("spilled", "restored", "transferred")
                    },
                    unit="Bps",
                ),
            ],
        ),
    ],
)

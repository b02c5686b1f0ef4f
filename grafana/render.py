"""From a `kit.Dashboard` to Grafana's JSON, through Grafana's own SDK."""

import itertools
import json
import string
from collections.abc import Iterator, Sequence
from typing import Any

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    logs,
    loki,
    prometheus,
    stat,
    table,
    tempo,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options, dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.tempo import SearchTableType

from grafana import kit

# Data sources are variables, so that a dashboard works wherever it is imported, whatever they are called.
_SOURCES = {"prometheus": "Metrics", "loki": "Logs", "tempo": "Traces"}
_WIDTH = 24
_PER_LINE: dict[type[kit.Panel], int] = {kit.Stat: 6, kit.Series: 3, kit.Table: 3, kit.Logs: 1, kit.Traces: 1}
_HEIGHT: dict[type[kit.Panel], int] = {kit.Stat: 4, kit.Series: 8, kit.Table: 8, kit.Logs: 10, kit.Traces: 10}
_ANNOTATIONS = (
    ("Drains", "orange", 'event_name = "obsray.node.draining"'),
    ("Deaths", "red", 'event_name =~ "obsray[.](node[.]dead|actor[.]dead)" | obsray_severity = "error"'),
    ("Scaling", "blue", 'event_name =~ "obsray[.](autoscaler[.]scaled_(up|down)|deployment[.]scaled)"'),
)


def to_json(name: str, made: kit.Dashboard) -> str:
    encoded = JSONEncoder().encode(_dashboard(name, made).build())
    return json.dumps(json.loads(encoded), indent=1, sort_keys=True) + "\n"


def _dashboard(name: str, made: kit.Dashboard) -> dashboard.Dashboard:
    board = (
        dashboard.Dashboard(f"obsray: {made.title}")
        .uid(f"obsray-{name.replace('_', '-')}")
        .description(made.doc)
        .tags(["obsray"])
        .refresh("10s")
        .time("now-15m", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .variables(list(_variables(made)))
        .annotations([_annotation(*annotation) for annotation in _ANNOTATIONS])
        .link(
            dashboard.DashboardLink("obsray")
            .type(models.DashboardLinkType.DASHBOARDS)
            .tags(["obsray"])
            .keep_time(True)
        )
    )
    ids = itertools.count(1)
    for row in made.rows:
        board.with_row(dashboard.Row(row.title).id(next(ids)))
        for panel, width in _laid_out(row.panels):
            board.with_panel(_panel(panel).id(next(ids)).span(width).height(_HEIGHT[type(panel)]))
    return board


def _source(kind: str) -> options.DataSourceRef:
    return options.DataSourceRef(kind, f"${{{kind}}}")


def _variables(made: kit.Dashboard) -> Iterator[Any]:
    for kind, label in _SOURCES.items():
        yield dashboard.DatasourceVariable(kind).label(label).type(kind)
    for label, metric in made.variables.items():
        yield (
            dashboard.QueryVariable(label)
            .datasource(_source("prometheus"))
            .query(f"label_values({metric}, {label})")
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(models.VariableSort.ALPHABETICAL_ASC)
            .multi(True)
            .include_all(True)
            .all_value(".*")
            .current(models.VariableOption(True, ["All"], ["$__all"]))
        )
    for name, doc in made.searches.items():
        yield dashboard.TextBoxVariable(name).description(doc).default_value("")


def _annotation(name: str, colour: str, condition: str) -> dashboard.AnnotationQuery:
    return (
        dashboard.AnnotationQuery()
        .name(name)
        .datasource(_source("loki"))
        .enable(True)
        .icon_color(colour)
        .expr(f"{kit.LOGS} | {condition}")
        .title_format("{{event_name}} {{obsray_label}}")
        .tag_keys("obsray_reason")
    )


def _laid_out(panels: Sequence[kit.Panel]) -> Iterator[tuple[kit.Panel, int]]:
    """Neighbours of one height share lines evenly, and every line is full."""
    for (per_line, _), run in itertools.groupby(panels, lambda it: (_PER_LINE[type(it)], _HEIGHT[type(it)])):
        left = list(run)
        for lines in range(-(-len(left) // per_line), 0, -1):
            count = -(-len(left) // lines)
            line, left = left[:count], left[count:]
            for index, panel in enumerate(line):
                yield panel, _WIDTH // count + (index < _WIDTH % count)


def _language(panel: kit.Panel) -> str:
    if isinstance(panel, kit.Traces):
        return "tempo"
    is_logql = any(it.startswith("{") or "count_over_time({" in it for it in panel.by_legend.values())
    return "loki" if is_logql else "prometheus"


def _panel(panel: kit.Panel) -> Any:
    language = _language(panel)
    made = _visualisation(panel).title(panel.title).description(panel.doc).datasource(_source(language))
    for letter, (legend, query) in zip(string.ascii_uppercase, panel.by_legend.items(), strict=False):
        made.with_target(_target(panel, language, legend, query).ref_id(letter).datasource(_source(language)))
    return made


def _visualisation(panel: kit.Panel) -> Any:
    if isinstance(panel, kit.Stat):
        steps = [models.Threshold(None, "text" if panel.bad_from is None else "green")]
        steps += [] if panel.bad_from is None else [models.Threshold(panel.bad_from, "red")]
        return (
            stat.Panel()
            .unit(panel.unit)
            .graph_mode(options.BigValueGraphMode.NONE)
            .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
            .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        )
    if isinstance(panel, kit.Series):
        stacking = options.StackingMode.NORMAL if panel.stacked else options.StackingMode.NONE
        return (
            timeseries.Panel()
            .unit(panel.unit)
            .axis_soft_min(0)
            .fill_opacity(40 if panel.stacked else 8)
            .stacking(common.StackingConfig().mode(stacking).group("A"))
            .legend(common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM))
            .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI))
        )
    if isinstance(panel, kit.Logs):
        return logs.Panel().show_time(True).wrap_log_message(True).enable_log_details(True)
    if isinstance(panel, kit.Traces):
        return table.Panel()
    return (
        table.Panel()
        .unit(panel.unit)
        .with_transformation(models.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(models.DataTransformerConfig(id_val="organize", options=_columns(panel)))
    )


def _columns(panel: kit.Panel) -> dict[str, object]:
    legends = list(panel.by_legend)
    names = ["Value"] if len(legends) == 1 else [f"Value #{letter}" for letter in string.ascii_uppercase]
    return {"excludeByName": {"Time": True}, "renameByName": dict(zip(names, legends, strict=False))}


def _target(panel: kit.Panel, language: str, legend: str, query: str) -> Any:
    if language == "tempo":
        return (
            tempo.Dataquery().query_type("traceql").query(query).limit(50).table_type(SearchTableType.SPANS)
        )
    if language == "loki":
        is_instant = isinstance(panel, kit.Stat | kit.Table)
        return (
            loki.Dataquery()
            .expr(query)
            .legend_format(legend)
            .query_type("instant" if is_instant else "range")
        )
    target = prometheus.Dataquery().expr(query).legend_format(legend)
    if isinstance(panel, kit.Series):
        return target.range().exemplar(panel.exemplars)
    return (
        target.instant().format(PromQueryFormat.TABLE) if isinstance(panel, kit.Table) else target.instant()
    )

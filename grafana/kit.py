"""What a dashboard is made of. `grafana.render` turns these into Grafana's JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

LOGS = '{service_name=~".+"}'
"""Every service, since `OTEL_SERVICE_NAME` can give obsray's components any name."""

EVENTS = f'{LOGS} | event_name =~ "obsray[.].+"'


@dataclass(frozen=True)
class Panel:
    title: str
    queries: str | Mapping[str, str]
    """One query, or several by legend. One that starts with `{` or has `count_over_time({` is LogQL."""
    _: KW_ONLY
    unit: str = "short"
    doc: str = ""

    @property
    def by_legend(self) -> Mapping[str, str]:
        return {self.title: self.queries} if isinstance(self.queries, str) else self.queries


@dataclass(frozen=True, kw_only=True)
class Stat(Panel):
    """The latest value."""

    bad_from: float | None = None
    """From this value up, it is red."""


@dataclass(frozen=True, kw_only=True)
class Series(Panel):
    """Values over time."""

    stacked: bool = False
    exemplars: bool = False


class Table(Panel):
    """One row for each series of an instant query."""


class Logs(Panel):
    """Lines that a LogQL query finds."""


class Traces(Panel):
    """Spans that a TraceQL query finds."""


@dataclass(frozen=True)
class Row:
    title: str
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Dashboard:
    title: str
    doc: str
    rows: Sequence[Row] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    """For each label that can be chosen at the top, a metric that has it. Match it as `label=~"$label"`."""
    searches: Mapping[str, str] = field(default_factory=dict)
    """Text boxes, each with what it is for. They start empty."""


def rate(selector: str, by: str = "") -> str:
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate({selector}[$__rate_interval]))"


def quantile(share: float, histogram: str, by: str = "") -> str:
    """`histogram` is a metric's name without `_bucket`, with or without a selector."""
    name, brace, selector = histogram.partition("{")
    return (
        f"histogram_quantile({share}, {rate(f'{name}_bucket{brace}{selector}', f'le, {by}' if by else 'le')})"
    )


def quantiles(histogram: str, by: str = "") -> dict[str, str]:
    prefix = "".join(f"{{{{{label.strip()}}}}} " for label in by.split(",") if label.strip())
    return {f"{prefix}p{round(share * 100)}": quantile(share, histogram, by) for share in (0.5, 0.95, 0.99)}


def event_lines(condition: str) -> str:
    """Events that meet a LogQL label filter, each shown with its name, label and reason."""
    line = "{{.event_name}} {{.obsray_label}} {{.obsray_reason}}: {{__line__}}"
    return f'{EVENTS} | {condition} | line_format "{line}"'

"""What can be said of the dashboards without a cluster."""

import itertools
import re

import pytest
import yaml

from grafana import build
from obsray.aggregator.metrics.names import label_name, metric_name, sample_names
from obsray.telemetry import catalogue
from tests.stack.queries import GRAFANA, NAMES, load, parse, queries

every_dashboard = pytest.mark.parametrize("name", NAMES)

_PROMQL_WORDS = {
    "by",
    "without",
    "on",
    "ignoring",
    "group_left",
    "group_right",
    "and",
    "or",
    "unless",
    "bool",
}


def check_promql(text):
    """Only declared metrics, and nothing that differs between a scrape and a push."""
    specs = {it: spec for spec in catalogue.metrics().values() for it in sample_names(spec.name, spec.kind)}
    bare = re.sub(r'"(?:[^"\\]|\\.)*"|\[\w+\]', "", text)
    groups = r"\b(?:by|without|on|ignoring|group_left|group_right)\s*\(([^)]*)\)|\{([^}]*)\}"
    labels = {label for found in re.findall(groups, bare) for label in re.findall(r"\w+", " ".join(found))}
    words = set(re.findall(r"\b[a-zA-Z_]\w*\b(?!\s*\()", re.sub(groups, " ", bare))) - _PROMQL_WORDS
    assert words, text
    assert words <= specs.keys(), text
    assert labels <= {"le", *(label for word in words for label in specs[word].labels)}, text
    assert not re.search(r"\ble\s*(=|!)|\bvector\s*\(", bare), text


def test_each_json_file_has_its_module():
    assert sorted(path.stem for path in build.JSON_FOLDER.iterdir()) == NAMES == build.names()
    assert {"overview", "tasks", "nodes", "events", "pipeline"} <= set(NAMES)


@every_dashboard
def test_the_json_is_current(name):
    committed = (build.JSON_FOLDER / f"{name}.json").read_text()
    assert committed == build.built(name), f"run: python -m grafana.build {name}"


@every_dashboard
def test_data_sources_are_variables_so_that_their_names_do_not_matter(name):
    board = load(name)
    variables = [it for it in board["templating"]["list"] if it["type"] == "datasource"]
    assert not any("current" in variable or "regex" in variable for variable in variables)
    allowed = [{"type": it["query"], "uid": f"${{{it['name']}}}"} for it in variables]
    panels = [panel for panel in board["panels"] if panel["type"] != "row"]
    users = [
        *panels,
        *(target for panel in panels for target in panel["targets"]),
        *board["annotations"]["list"],
        *(it for it in board["templating"]["list"] if it["type"] == "query"),
    ]
    assert [user for user in users if user["datasource"] not in allowed] == []


@every_dashboard
def test_panels_fill_the_grid_without_overlapping(name):
    panels = load(name)["panels"]
    cells = [
        cell
        for at in (panel["gridPos"] for panel in panels)
        for cell in itertools.product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(max(y for _, y in cells) + 1)))
    assert len({panel["id"] for panel in panels}) == len(panels)


@every_dashboard
def test_promql_uses_the_catalogue(name):
    for query in queries(name, "prometheus"):
        check_promql(query.text)


def test_alerts_use_the_catalogue():
    (group,) = yaml.safe_load((GRAFANA / "stack" / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        check_promql(rule["expr"])


@pytest.mark.parametrize(
    "text",
    [
        "obsray_no_such_metric",
        'obsray_tasks{job="obsray"}',
        "sum by (instance) (obsray_tasks)",
        'obsray_task_wait_seconds_bucket{le="1"}',
        "obsray_tasks or vector(0)",
    ],
)
def test_the_promql_check_refuses(text):
    with pytest.raises(AssertionError):
        check_promql(text)


@every_dashboard
def test_logql_names_events_of_the_catalogue(name):
    events = [f"obsray.{event}" for event in catalogue.events()]
    for query in queries(name, "loki"):
        for operator, value in re.findall(r'\bevent_name\s*(=~?)\s*"([^"]*)"', query.text):
            pattern = value.replace("\\\\", "\\") if operator == "=~" else re.escape(value)
            assert any(re.fullmatch(pattern, event) for event in events), query


def test_logql_and_traceql_parse_with_grafanas_grammars():
    sources = yaml.safe_load((GRAFANA / "provisioning" / "datasources" / "obsray.yaml").read_text())
    link = next(it for it in sources["datasources"] if it["type"] == "tempo")["jsonData"]["tracesToLogsV2"]
    good = [(it.language, it.text) for name in NAMES for it in queries(name, "loki", "tempo")]
    good.append(("loki", link["query"]))
    bad = [("loki", '{a="b"} | c == "d" |'), ("tempo", "{ span.a = }")]
    results = parse(good + bad)
    assert [query for query, result in zip(good + bad, results, strict=True) if result["errors"]] == bad


@pytest.mark.parametrize("spec", catalogue.metrics().values(), ids=lambda spec: spec.name)
def test_a_declared_metric_keeps_its_name_when_pushed(spec):
    assert metric_name(spec.name, spec.kind, spec.unit) == spec.name
    assert [label_name(label) for label in spec.labels] == list(spec.labels)
    assert not {"task_id", "worker_id", "object_id", "dataset_id"} & set(spec.labels)
    assert list(spec.buckets) == sorted(set(spec.buckets))
    assert bool(spec.buckets) == (spec.kind == "histogram")


def test_the_grammars_find_the_names_that_a_query_uses():
    results = parse(
        [("loki", '{a="b"} | c =~ "d" | keep e'), ("tempo", "{ span.a.b > 1 && status = error }")]
    )
    assert [result["names"] for result in results] == [["a", "c", "e"], ["span.a.b"]]

"""The shipped stack keeps a backlog, and records of any shape."""

import json
import time
from functools import partial

import pytest
import yaml
from hypothesis import given, settings, strategies as st

from obsray.aggregator.export import fitting, log_records, resource
from tests.aggregator.export.rows import event, resources, table
from tests.support.loki import HOUR, Loki
from tests.support.otlp import MESSAGES, items_of
from tests.support.programs import ROOT


def config(name):
    return yaml.safe_load((ROOT / "grafana" / "stack" / f"{name}.yaml").read_text())


def pushed(kind, rows, loki_config, described=resources):
    encode = log_records.encode_events if kind == "events" else log_records.encode_lines
    loki = Loki(loki_config)
    loki.push(items_of(MESSAGES["logs"].FromString(encode(table(kind, rows), described))))
    return loki


def row(kind, attributes):
    fields = event("user.x") if kind == "events" else {"body": "x", "stream": "logging", "severity": "info"}
    return {**fields, "time": time.time_ns(), "attributes": attributes}


def test_a_backlog_that_comes_after_newer_records_is_kept():
    rows = [event("user.x", time=time.time_ns() - step * HOUR // 4) for step in range(0, 14 * 24 * 4, 3)]
    assert "too far behind" in pushed("events", rows, {}).discarded
    assert len(pushed("events", rows, config("loki")).lines) == len(rows)
    assert config("loki")["querier"]["query_ingesters_within"] == "0s"


def test_late_spans_and_samples_are_taken_for_as_long_as_they_would_be_kept():
    assert config("tempo")["live_store"]["wal"]["ingestion_time_range_slack"] == f"{14 * 24}h"
    assert config("prometheus")["storage"]["tsdb"]["out_of_order_time_window"] == "15d"


@pytest.mark.parametrize("kind", ["events", "logs"])
def test_keys_in_any_script_keep_their_own_values(kind):
    attributes = {"名前": "a", "住所": "b", "größe": "c", "": "d", "?": "e", "map": {"да": "f", "не": "g"}}
    described = partial(resource.attributes, "c1", env={"OTEL_RESOURCE_ATTRIBUTES": "地域=h"})
    (line,) = pushed(kind, [row(kind, attributes)], {}, described).lines
    assert set("abcdefgh") <= set(line.values())


@pytest.mark.parametrize("kind", ["events", "logs"])
@pytest.mark.parametrize(
    "attributes",
    [
        {f"key{n}": f"<{n}>" for n in range(600)},
        {"step": "<0>", "scores": {f"class{n}": {"f1": f"<{n}>"} for n in range(1, 600)}},
    ],
    ids=["flat", "nested"],
)
def test_a_record_with_600_attributes_arrives_whole_even_with_lokis_default_limits(kind, attributes):
    (line,) = pushed(kind, [row(kind, attributes)], {}).lines
    text = "".join(line.values())
    assert all(f"<{n}>" in text for n in range(600))


def test_the_largest_line_that_can_be_logged_is_kept():
    attributes = {f"key{n}": "\x01" * 600 for n in range(100)} | {"wide": {"a": "𝄞" * 60_000}}
    assert len(pushed("logs", [row("logs", attributes)], config("loki")).lines) == 1


keys = st.sampled_from(["", "_", "é", "è", "u00e9", "a", fitting.OVERFLOW]) | st.text(max_size=3)
values = st.recursive(st.integers(0, 9), lambda inner: st.dictionaries(keys, inner), max_leaves=30)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.dictionaries(keys, values), st.integers(0, 120))
def test_fitting_loses_no_value(attributes, more):
    def leaves(value):
        if isinstance(value, str):
            return leaves(json.loads(value))
        return (
            [leaf for item in value.values() for leaf in leaves(item)] if isinstance(value, dict) else [value]
        )

    attributes |= {f"more{n}": n for n in range(more)}
    assert sorted(leaves(fitting.with_usable_keys(fitting.fitted(attributes)))) == sorted(leaves(attributes))


def test_no_query_depends_on_a_services_name():
    """`OTEL_SERVICE_NAME` replaces all of them."""
    files = [*(ROOT / "grafana" / "json").iterdir(), *(ROOT / "grafana" / "provisioning").glob("*/*")]
    for path in files:
        text = path.read_text().replace("\\", "").replace('service_name=~".+"', "")
        assert "service_name" not in text and "service.name" not in text, path

"""Each dashboard against a real cluster, a real Prometheus and a real OTLP export.

A dashboard's workload is `run` in `workloads/<name>.py`, else in `workloads/core.py`. It may take the
`Cluster`, and may yield once, before its clean-up. `REQUIRES` lists the modules that it needs.
"""

import contextlib
import importlib
import inspect
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

import obsray
from tests.stack.prometheus import Prometheus
from tests.stack.queries import NAMES, parse, queries, template_labels
from tests.stack.translation import pushed_series
from tests.support.metrics import OPENMETRICS, Scrape, fetch, metrics_url
from tests.support.otlp import Receiver
from tests.support.programs import require_module, require_program
from tests.support.waiting import wait_until

# A rate needs a change between two scrapes, so a workload that has just created its series runs again.
ROUNDS = 4

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def stack(module_home, tmp_path_factory):
    from obsray.cluster_utils import Cluster

    require_program("prometheus")
    with contextlib.ExitStack() as ending:
        receiver = ending.enter_context(Receiver())
        patch = ending.enter_context(pytest.MonkeyPatch.context())
        for name, value in {**receiver.env(), "OTEL_METRIC_EXPORT_INTERVAL": "2000"}.items():
            patch.setenv(name, value)
        patch.setenv("OBSRAY_ARCHIVE", str(tmp_path_factory.mktemp("archive")))
        cluster = Cluster()
        ending.callback(cluster.shutdown)
        cluster.add_node(num_cpus=4)
        obsray.init(address=cluster.address)
        ending.callback(obsray.shutdown)
        prometheus = Prometheus(tmp_path_factory.mktemp("prometheus"), metrics_url())
        ending.callback(prometheus.close)
        prometheus.wait_for_scrapes(1)
        yield SimpleNamespace(cluster=cluster, receiver=receiver, prometheus=prometheus, ran=set())


@contextlib.contextmanager
def running(stack, workload):
    module = importlib.import_module(f"tests.stack.workloads.{workload}")
    for name in getattr(module, "REQUIRES", ()):
        require_module(name)
    steps = module.run(stack.cluster) if inspect.signature(module.run).parameters else module.run()
    if steps is not None:
        next(steps)
    try:
        yield
    finally:
        if steps is not None:
            next(steps, None)
    stack.ran.add(workload)


def exercise(stack, name):
    """Run a dashboard's workload until its PromQL is answered. Returns the queries that never were."""
    workload = name if Path(__file__).with_name("workloads").joinpath(f"{name}.py").exists() else "core"

    def unanswered(candidates):
        return [
            query
            for query in candidates
            if not any(
                template_labels(query.template) <= it.keys() for it in stack.prometheus.answers(query.text)
            )
        ]

    left = queries(name, "prometheus")
    for _ in range(ROUNDS):
        if workload in stack.ran and not (left := unanswered(left)):
            break
        with running(stack, workload):
            stack.prometheus.wait_for_scrapes(3)
    return unanswered(left)


def loki_labels(items):
    """Labels and structured metadata as Loki names them."""

    def flattened(values, prefix=""):
        for key, value in values.items():
            name = prefix + re.sub(r"\W", "_", key)
            yield from flattened(value, f"{name}_") if isinstance(value, dict) else [name]

    names = {name for item in items for name in (*flattened(item.resource), *flattened(item.attributes))}
    return names | ({"trace_id", "span_id"} if any(item.trace_id for item in items) else set())


def tempo_attributes(items):
    scoped = {
        (scope, key)
        for item in items
        for scope, values in (("resource", item.resource), ("span", item.attributes))
        for key in values
    }
    return {name for scope, key in scoped for name in (f"{scope}.{key}", f".{key}")}


@pytest.mark.parametrize("name", NAMES)
def test_every_promql_query_returns_data_with_the_labels_of_its_legend(stack, name):
    assert [f"{query.place}: {query.text}" for query in exercise(stack, name)] == []


@pytest.mark.parametrize("name", NAMES)
def test_logql_and_traceql_use_only_what_was_exported(stack, name):
    exercise(stack, "overview")
    exercise(stack, name)
    asked = queries(name, "loki", "tempo")
    used = {
        (query.language, label)
        for query, parsed in zip(asked, parse([(it.language, it.text) for it in asked]), strict=True)
        for label in {*parsed["names"], *template_labels(query.text), *template_labels(query.template)}
    }

    def absent():
        receiver = stack.receiver
        exported = {
            "loki": loki_labels(receiver.events() + receiver.logs()),
            "tempo": tempo_attributes(receiver.spans()),
        }
        return sorted((language, label) for language, label in used if label not in exported[language])

    with contextlib.suppress(AssertionError):
        wait_until(lambda: not absent(), 20)
    assert used
    assert absent() == []


def test_pushed_metrics_translate_to_the_scraped_names_and_labels(stack):
    exercise(stack, "overview")
    views = {}

    def agree():
        views["pushed"] = pushed_series(stack.receiver)
        views["scraped"] = {
            (it.name, frozenset((k, float(v) if k == "le" else v) for k, v in it.labels.items()))
            for it in Scrape().samples
        }
        return views["pushed"] == views["scraped"]

    with contextlib.suppress(AssertionError):
        wait_until(agree, 45)
    assert views["pushed"] == views["scraped"]
    assert {
        "obsray_task_attempts_total", "obsray_task_duration_seconds_bucket", "obsray_events_lost_total",
        "rows_total", "batch_size_count", "db_query_duration_seconds_sum", "read_bytes_total",
    } <= {name for name, _ in views["scraped"]}  # fmt: skip


def test_promtool_and_an_openmetrics_parser_accept_the_metrics(stack):
    exercise(stack, "overview")
    command = [require_program("promtool"), "check", "metrics"]
    done = subprocess.run(command, input=fetch(metrics_url()), capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    families = list(text_string_to_metric_families(fetch(metrics_url(), OPENMETRICS)))
    assert "obsray_task_attempts" in [family.name for family in families]


def test_a_metric_leads_to_a_trace_and_the_trace_to_its_lines(stack):
    exercise(stack, "overview")
    exemplars = stack.prometheus.exemplars('obsray_task_duration_seconds_bucket{label="work"}')
    assert exemplars
    for exemplar in exemplars:
        ids = (exemplar["trace_id"], exemplar["span_id"])
        wait_until(lambda ids=ids: ids in {(it.trace_id, it.span_id) for it in stack.receiver.spans("work")})
        wait_until(
            lambda ids=ids: (
                {"stdout", "logging"}
                == {it.attributes["obsray.stream"] for it in stack.receiver.logs() if it.trace_id == ids[0]}
            )
        )

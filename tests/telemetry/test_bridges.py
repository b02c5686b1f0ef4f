"""OpenTelemetry's API, `logging` and structlog reach the journal. Each test needs a fresh interpreter."""

import ast
import re
import textwrap

from tests.support.programs import ROOT, run_script

PRELUDE = """
import os, pathlib, sys
from obsray.telemetry import context, journal, logs, metrics, recorder, setup, tracing
from obsray.telemetry.records import Writer

records = []
journal.Journal.append = lambda self, record: records.append(record)

def connect():
    recorder.open_journal(pathlib.Path(sys.argv[1]), Writer(os.urandom(8).hex(), "worker", "n", 1))
    setup.install("worker")

def start_task(digit="1", baggage=None):
    task = context.TaskContext(digit * 32, 2, "f", "a" * 32, "b" * 32, digit * 16, True, baggage)
    context.on_main_thread = task
    tracing.enter(task)
    return task

def total(name):
    metrics.flush()
    return sum(p.value for r in records for p in getattr(r, "points", ()) if p.name == name)
"""


def check(source, folder, **options):
    return run_script(PRELUDE + textwrap.dedent(source), folder, folder, **options)


def test_a_task_that_uses_none_of_them_imports_none_of_them(tmp_path):
    check(
        """
        connect()
        task = start_task()
        assert tracing.outgoing("c" * 32, task).span_id == task.span_id
        tracing.leave(None)
        logs.get_logger("raylet").debug("starting")
        assert not {"opentelemetry", "structlog"} & sys.modules.keys()
        """,
        tmp_path,
    )


def test_the_task_that_first_imports_opentelemetry_is_in_its_own_span(tmp_path):
    check(
        """
        connect()
        task = start_task("1", {"tenant": "a"})
        import random, threading
        from opentelemetry import baggage, context as otel, propagate, trace

        assert baggage.get_all() == {"tenant": "a"}
        propagate.inject(headers := {})
        assert headers == {"traceparent": f"00-{'b' * 32}-{'1' * 16}-01", "baggage": "tenant=a"}

        @trace.get_tracer("mine").start_as_current_span("step")
        def step():
            random.seed(0)

        step(), step()
        (thread := threading.Thread(target=step)).start(), thread.join()
        assert {(it.trace_id, it.parent_span_id) for it in records} == {("b" * 32, "1" * 16)}
        assert records[0].scope == "mine"
        assert len({it.span_id for it in records}) == 3

        otel.attach(baggage.set_baggage("left", "behind"))
        assert tracing.outgoing("c" * 32, task).baggage == {"tenant": "a", "left": "behind"}
        start_task("2")
        assert not baggage.get_all()
        assert trace.get_current_span().get_span_context().span_id == int("2" * 16, 16)
        assert "opentelemetry.sdk" not in sys.modules
        """,
        tmp_path,
    )


def test_spans_keep_their_details_and_stay_within_a_record(tmp_path):
    check(
        """
        from opentelemetry import trace
        tracer = trace.get_tracer("early")
        connect()
        other = tracer.start_span("other")
        try:
            with tracer.start_as_current_span(
                "read", kind=trace.SpanKind.CLIENT, attributes={"rows": 3, "odd": {object, }},
                links=[trace.Link(other.get_span_context())], start_time=5,
            ) as span:
                span.update_name("load")
                raise KeyError("shard")
        except KeyError:
            pass
        (record,) = records
        assert (record.name, record.kind, record.started, record.status) == ("load", 3, 5, 2)
        assert record.status_message == "KeyError: 'shard'"
        assert record.attributes == {"rows": 3, "odd": "{<class 'object'>}"}
        assert record.links == [(other.trace_id, other.span_id)]
        assert "raise KeyError" in record.events[0][2]["exception.stacktrace"]

        for number in range(200):
            other.set_attribute(f"key{number}", "𝄞" * 50_000)
            other.add_event("big", {f"key{key}": "𝄞" * 50_000 for key in range(3)})
        other.end(), other.end()
        assert len(records) == 2 and records[1].attributes["obsray.dropped"] == 144
        assert len(journal.framed(records[1])) < journal.MAX_RECORD
        """,
        tmp_path,
    )


def test_providers_set_later_take_over_and_still_get_the_tasks_span_as_parent(tmp_path):
    done = check(
        """
        connect()
        task = start_task()
        from opentelemetry import metrics as otel_metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider

        tracer, counter = trace.get_tracer("mine"), otel_metrics.get_meter("mine").create_counter("rows")
        tracer.start_span("before").end()
        counter.add(1)
        trace.set_tracer_provider(provider := TracerProvider())
        otel_metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
        assert trace.get_tracer_provider() is provider
        counter.add(10)
        with tracer.start_as_current_span("after") as span:
            assert span.parent.span_id == int(task.span_id, 16)
            assert tracing.outgoing("c" * 32, task).span_id == f"{span.context.span_id:016x}"
        assert [it.name for it in records if hasattr(it, "name")] == ["before"]
        (theirs,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        assert (total("rows"), theirs.data.data_points[0].value) == (1, 10)
        """,
        tmp_path,
    )
    assert done.stderr == ""


def test_every_kind_of_instrument_records_and_a_forked_child_repeats_nothing(tmp_path):
    check(
        """
        from opentelemetry import metrics as api
        meter, readings = api.get_meter("mine"), [5]
        meter.create_observable_counter("seen", [lambda options: [api.Observation(readings[-1])]])
        connect()

        def depths():
            while True:
                yield [api.Observation(7, {"queue": "a"})]

        meter.create_observable_gauge("depth", [depths()])
        meter.create_observable_up_down_counter("broken", [lambda options: 1 / 0])
        level = meter.create_up_down_counter("level")
        level.add(3), level.add(-1)
        meter.create_gauge("heat").set(2.5)
        meter.create_histogram("size", explicit_bucket_boundaries_advisory=[1, 2]).record(2, {"ok": True})
        rows = meter.create_counter("rows")
        for _ in range(1000):
            rows.add(1)
        if not (child := os.fork()):
            records.clear()
            rows.add(1)
            recorder.close_journal()
            os._exit(0 if (total("rows"), total("seen")) == (1, 0) else 1)
        assert os.waitpid(child, 0)[1] == 0
        recorder.close_journal()
        readings.append(8)
        connect()
        recorder.close_journal()

        last = {p.name: p for r in records for p in getattr(r, "points", ())}
        assert (total("rows"), total("seen")) == (1000, 8)
        assert [last[name].value for name in ("level", "heat", "depth")] == [2, 2.5, 7]
        assert (last["size"].labels, last["size"].counts) == ((("ok", "true"),), {1: 1})
        (complaint,) = (it for it in records if hasattr(it, "body"))
        assert complaint.attributes["metric"] == "broken"
        """,
        tmp_path,
    )


def test_log_lines_are_recorded_once_as_the_programs_own_settings_leave_them(tmp_path):
    done = check(
        """
        connect()
        task = start_task()
        import logging, structlog

        logging.basicConfig(level=logging.INFO, format="shown %(message)s")
        logging.debug("too low")
        logging.getLogger("app").info("read %d rows", 3, extra={"shard": 7})
        try:
            1 / 0
        except ZeroDivisionError:
            structlog.get_logger().bind(step=1).exception("failed")

        def redact(logger, method, fields):
            if fields["event"] == "noise":
                raise structlog.DropEvent
            return fields | {"password": "***"}

        structlog.configure(
            [redact, structlog.processors.JSONRenderer()], logger_factory=structlog.stdlib.LoggerFactory()
        )
        log = structlog.get_logger()
        log.warning("signed in", password="secret"), log.info("noise"), log.debug("too low")
        logs.get_logger("raylet").bind(node="n").info("own line")

        assert [(it.stream, it.severity, it.body) for it in records] == [
            ("logging", "info", "read 3 rows"),
            ("structlog", "error", "failed"),
            ("structlog", "warning", "signed in"),
            ("structlog", "info", "own line"),
        ]
        assert {(it.task_id, it.attempt, it.actor_id, it.trace_id, it.span_id) for it in records} == {
            (task.task_id, 2, task.actor_id, task.trace_id, task.span_id)
        }
        assert (records[0].attributes["logger"], records[0].attributes["shard"]) == ("app", 7)
        assert records[1].attributes.items() >= {("step", 1), ("exception.type", "ZeroDivisionError")}
        assert records[2].attributes == {"password": "***"}
        assert records[3].attributes == {"logger": "raylet", "node": "n"}
        """,
        tmp_path,
    )
    assert done.stderr.splitlines() == [
        "shown read 3 rows",
        'shown {"password": "***", "event": "signed in"}',
    ]
    assert "failed" in done.stdout


def test_what_was_made_before_obsray_was_imported_records_pickles_and_gives_way(tmp_path):
    before = """
from opentelemetry import metrics as api, trace
tracer, meter = trace.get_tracer("early"), api.get_meter("early")
counter = meter.create_counter("rows")
meter.create_observable_gauge("first", [lambda options: [api.Observation(1)]])
"""
    after = """
        import pickle
        from opentelemetry.sdk.metrics import MeterProvider, export

        connect()
        later = api.get_meter("later").create_histogram("size", explicit_bucket_boundaries_advisory=[5])
        meter.create_observable_gauge("second", [lambda options: [api.Observation(2)]])
        copies = pickle.loads(pickle.dumps((tracer, meter, counter, later)))
        copies[0].start_span("step").end()
        copies[1].create_counter("rows").add(1), copies[2].add(2), copies[3].record(4)
        recorder.close_journal()
        assert [total(name) for name in ("rows", "size", "first", "second")] == [3, 4, 1, 2]
        assert [it.name for it in records if hasattr(it, "name")] == ["step"]

        api.set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
        counter.add(1), later.record(1)
        scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
        theirs = {it.name: it.data.data_points for scope in scopes for it in scope.metrics}
        assert {name: len(points) for name, points in theirs.items()} == dict(rows=1, size=1, first=1, second=1)
        assert list(theirs["size"][0].explicit_bounds) == [5] and not metrics.pollers
    """
    assert run_script(before + PRELUDE + textwrap.dedent(after), tmp_path, tmp_path).stderr == ""


def test_structlogs_own_settings_and_test_helpers_work_as_without_obsray(tmp_path):
    done = check(
        """
        import structlog
        early = structlog.get_logger().bind(step=1)
        connect()
        assert not structlog.is_configured()
        early.info("bound before init")
        structlog.wrap_logger(structlog.PrintLogger(), [structlog.processors.KeyValueRenderer()]).info("own")
        with structlog.testing.capture_logs() as captured:
            early.info("captured")
        assert [it["event"] for it in captured] == ["captured"]
        assert structlog.wrap_logger(structlog.ReturnLogger(), [lambda *_: "text"]).info("x") == "text"
        assert [it.body for it in records] == ["bound before init", "own"]
        """,
        tmp_path,
    )
    assert len(done.stdout.splitlines()) == 2


def test_no_private_name_of_another_library_is_used():
    folder = ROOT / "obsray" / "telemetry"
    used = {
        (path.name, ast.unparse(node))
        for path in (*folder.glob("bridges/*.py"), *folder.glob("otel/*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and re.fullmatch(r"_[A-Za-z]\w*", node.attr)
        if ast.unparse(node.value) != "self"
    }
    assert used == set()

"""Real clusters, each started by a script, and real sinks."""

import json
import re
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.otlp import Receiver, Reply
from tests.support.ports import free_port
from tests.support.programs import ROOT, cli_json, missing, require_module, run_cli, run_script
from tests.support.waiting import wait_until

HUNDRED = """
    import obsray

    @obsray.remote
    def work(number):
        return number

    obsray.init(num_cpus=2)
    obsray.get([work.remote(number) for number in range(100)])
"""
STORY = """
    import pathlib, sys
    import obsray

    @obsray.remote
    def load():
        print("loading")
        return 1

    @obsray.remote(max_retries=1, retry_exceptions=True)
    def flaky(value, mark):
        if not mark.exists():
            mark.touch()
            raise ValueError("try again")
        return value

    @obsray.remote
    def pipeline(mark):
        return obsray.get(flaky.remote(load.remote(), mark))

    obsray.init(num_cpus=2)
    obsray.get(pipeline.remote(pathlib.Path(sys.argv[0] + ".mark")))
"""
FOLDED = ("task.submitted", "task.running")


def uids(receiver):
    return Counter(record.attributes["log.record.uid"] for record in receiver.events())


def stored(detail="merged"):
    return [event for event in cli_json("events") if detail == "all" or event["name"] not in FOLDED]


def sink_report(check=True):
    (report,) = cli_json("audit", check=check)
    for sink in report["sinks"]:
        parts = (sink[key] for key in ("delivered", "folded", "waiting", "rejected", "expired"))
        assert sum(parts) == sink["stored"] == report["stored"]
    return report["sinks"]


@pytest.mark.parametrize(("protocol", "detail"), [("http/protobuf", "merged"), ("grpc", "all")])
def test_a_program_that_exits_at_once_has_exported_everything(protocol, detail, tmp_path):
    with Receiver(protocol) as receiver:
        done = run_script(HUNDRED, tmp_path, env=receiver.env() | {"OBSRAY_EXPORT_DETAIL": detail})
    assert done.stderr == ""
    counts = receiver.counts()
    assert (counts["task.finished"], counts["job.succeeded"], len(receiver.spans("work"))) == (100, 1, 100)
    assert counts["task.running"] == (100 if detail == "all" else 0)
    assert uids(receiver) == Counter(event["id"] for event in stored(detail))
    (sink,) = sink_report()
    assert (sink["name"], sink["waiting"], sink["delivered"]) == ("otlp", 0, len(receiver.events()))
    points = next(m for name, m in receiver.metrics().items() if name.startswith("obsray_task_attempts")).sum
    assert sum(point.as_double or point.as_int for point in points.data_points) == 100


@pytest.fixture
def rotel(tmp_path):
    """A real collector, with the test's receiver behind it."""
    require_module("rotel")
    agent = next(
        (path for folder in sys.path if (path := Path(folder, "rotel", "rotel-agent")).exists()), None
    )
    ports, log = {"grpc": free_port(), "http": free_port()}, tmp_path / "rotel.log"
    with Receiver() as receiver, log.open("w") as output:
        command = [
            agent or missing("rotel-agent"), "start", "--otlp-grpc-endpoint", f"127.0.0.1:{ports['grpc']}",
            "--otlp-http-endpoint", f"127.0.0.1:{ports['http']}", "--otlp-exporter-endpoint", receiver.url,
            "--otlp-exporter-protocol", "http",
        ]  # fmt: skip
        with subprocess.Popen(command, env={}, stdout=output, stderr=output) as process:
            try:
                yield receiver, ports
            finally:
                process.kill()


def test_traces_logs_and_events_pass_through_a_real_collector(rotel, tmp_path):
    receiver, ports = rotel
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{ports['http']}",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OBSRAY_EXPORTERS": f"otlp+grpc://127.0.0.1:{ports['grpc']}", "OTEL_RESOURCE_ATTRIBUTES": "team=blue",
    }  # fmt: skip
    run_script(STORY, tmp_path, env=env)
    wanted = {event["id"]: 2 for event in stored()}
    wait_until(
        lambda: uids(receiver) == wanted and len(receiver.spans("pipeline")) == 2 and receiver.metrics()
    )
    wait_until(lambda: len(receiver.spans("flaky")) == 4 and len(receiver.spans("load")) == 2)
    assert [sink["rejected"] + sink["waiting"] for sink in sink_report()] == [0, 0]
    parent, load = receiver.spans("pipeline")[0], receiver.spans("load")[0]
    tries = {span.attributes["obsray.attempt"]: span for span in receiver.spans("flaky")}
    family = {(span.trace_id, span.parent_span_id) for span in (load, *tries.values())}
    assert family == {(parent.trace_id, parent.span_id)}
    assert (tries[0].status.code, tries[1].status.code, tries[0].attributes["error.type"]) == (
        2,
        0,
        "ValueError",
    )
    assert [link.span_id.hex() for link in tries[0].links] == [load.span_id]
    assert parent.attributes["obsray.run_seconds"] > 0
    assert parent.resource["team"] == "blue"
    failure = receiver.events("task.failed")[0]
    assert failure.span_id == tries[0].span_id
    assert "try again" in failure.attributes["exception.stacktrace"]
    line = wait_until(lambda: next((line for line in receiver.logs() if line.body == "loading"), None))
    assert (line.span_id, line.attributes["obsray.task_id"]) == (
        load.span_id,
        load.attributes["obsray.task_id"],
    )


def test_sampling_drops_spans_and_no_event(tmp_path):
    with Receiver() as receiver:
        run_script(HUNDRED, tmp_path, env=receiver.env() | {"OTEL_TRACES_SAMPLER": "always_off"})
    assert (receiver.counts()["task.finished"], receiver.spans()) == (100, [])


def test_a_file_a_webhook_and_the_documented_plug_in(tmp_path):
    page = (ROOT / "docs" / "export.md").read_text()
    (tmp_path / "sqlite_sink.py").write_text(
        re.search(r"```py\n(# sqlite_sink.py.*?)```", page, re.DOTALL)[1]
    )
    (info := tmp_path / "sqlite_sink-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: sqlite-sink\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[obsray.exporters]\nsqlite = sqlite_sink:SqliteExporter\n")
    with Receiver() as hook:
        urls = f"file://{tmp_path}/e.jsonl?signals=events+logs, webhook+{hook.url}/hook, sqlite://{tmp_path}/e.db"
        run_script(STORY, tmp_path, env={"OBSRAY_EXPORTERS": urls, "PYTHONPATH": str(tmp_path)})
    wanted = stored()
    assert list(map(json.loads, (tmp_path / "e.jsonl").read_text().splitlines())) == wanted
    assert '"body":"loading"' in (tmp_path / "e.logs.jsonl").read_text()
    assert [event for request in hook.requests for event in json.loads(request.body)] == wanted
    with closing(sqlite3.connect(tmp_path / "e.db")) as db:
        assert [json.loads(text) for (text,) in db.execute("select json from events")] == wanted
    assert [sink["delivered"] for sink in sink_report()] == [len(wanted)] * 3


def files_holding(secret, folder):
    return [
        path.name for path in folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]


def test_what_a_cluster_owes_is_said_at_exit_and_delivered_later(home, tmp_path):
    with Receiver() as receiver:
        receiver.respond = lambda request: Reply(503, body=f"down, {request.headers['api-key']}".encode())
        env = receiver.env() | {"OTEL_EXPORTER_OTLP_HEADERS": "api-key=hunter2"}
        note = run_script(HUNDRED, tmp_path, env=env).stderr
        assert re.search(r"waiting for the sink otlp: [\d,]+ events.*503.*obsray export", note)
        (sink,) = sink_report()
        assert (sink["up"], sink["delivered"]) == (False, 0)
        assert "hunter2" not in note + json.dumps([sink, stored()])
        assert files_holding("hunter2", home) == ["sinks.json"]
        assert (next(home.glob(".private/*/sinks.json")).stat().st_mode & 0o777) == 0o600

        receiver.respond = None
        assert re.match(r"otlp: delivered [\d,]+ events.* and 1 metrics report", run_cli("export").stdout)
        assert uids(receiver) == Counter(event["id"] for event in stored())
        assert (len(receiver.spans("work")), receiver.counts()["telemetry.sink_down"]) == (100, 1)
        assert receiver.requests[-1].headers["api-key"] == "hunter2"
        assert files_holding("hunter2", home) == []
        assert "owes nothing" in run_cli("export").stderr
    assert sink_report()[0]["waiting"] == 0


def test_a_history_is_replayed_to_a_new_sink(tmp_path):
    run_script(HUNDRED, tmp_path)
    path, count = tmp_path / "events.jsonl", len(stored())
    for options, lines in (([], count), ([], count), (["--from-start"], 2 * count)):
        run_cli("export", "--to", path.as_uri(), *options)
        assert len(path.read_text().splitlines()) == lines
    wrong = run_cli("export", "--to", "ftp://nowhere", check=False)
    assert (wrong.returncode, len(wrong.stderr.splitlines())) == (2, 1)
    with Receiver() as receiver:
        receiver.respond = lambda request: Reply(401)
        refused = run_cli("export", "--to", f"otlp+{receiver.url}", check=False)
    assert refused.returncode == 1
    assert "401" in refused.stdout
    assert [sink["name"] for sink in sink_report()] == [path.as_uri()]


def test_a_refusal_is_counted_and_reported(tmp_path):
    refused = []

    def refuse_once(request):
        if b"obsray.task.finished" in request.body and not refused:
            refused.append(request.message())
            return Reply(400, body=b"bad batch")

    with Receiver() as receiver:
        receiver.respond = refuse_once
        note = run_script(HUNDRED, tmp_path, env=receiver.env()).stderr
    count = sum(len(scope.log_records) for group in refused[0].resource_logs for scope in group.scope_logs)
    assert f"rejected {count} event" in note
    assert run_cli("audit", check=False).returncode == 1
    (sink,) = sink_report(check=False)
    assert (sink["rejected"], sink["waiting"], sink["delivered"]) == (count, 0, len(receiver.events()))
    (gap,) = receiver.events("telemetry.gap")
    assert gap.attributes["obsray.attributes"]["count"] == count


def test_a_wrong_setting_stops_init(tmp_path):
    done = run_script(HUNDRED, tmp_path, env={"OBSRAY_EXPORTERS": "kafka://broker"}, check=False)
    assert done.returncode == 1
    assert "OBSRAY_EXPORTERS: no exporter takes kafka://broker" in done.stderr

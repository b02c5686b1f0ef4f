"""Settings, and the file and webhook sinks."""

import json
import subprocess
import sys

import pytest

from obsray.aggregator.export import batches, sinks
from obsray.base.settings import SettingError
from obsray.events.exporter import Refused, TooLarge, Unavailable
from tests.aggregator.export.rows import ending, resources, table
from tests.support.otlp import Receiver, Reply

ROUTES = {route.name: route for route in batches.routes("merged")}
P = "OTEL_EXPORTER_OTLP_"


def batch(first=1, count=1, route="events"):
    rows = table("events", [ending(number, label="é\n") for number in range(count)], first)
    return batches.RowBatch(ROUTES[route], rows, resources)


def cursors(path):
    return [json.loads(line)["cursor"] for line in path.read_text().splitlines()]


def set_all(monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)


def test_nothing_is_exported_unless_asked_for(monkeypatch):
    set_all(monkeypatch, {P + "PROTOCOL": "grpc", P + "ENDPOINT": "", "OTEL_TRACES_EXPORTER": "otlp"})
    assert sinks.configured() == []
    set_all(monkeypatch, {P + "ENDPOINT": "http://a:1", "OTEL_SDK_DISABLED": "True"})
    assert sinks.configured() == []


@pytest.mark.parametrize(
    ("env", "says"),
    [
        ({"OBSRAY_EXPORTERS": "kafka://me:hunter2@broker"}, "kafka://broker.*file, otlp, webhook"),
        ({"OBSRAY_EXPORTERS": "hunter2"}, "OBSRAY_EXPORTERS: no exporter takes"),
        ({"OBSRAY_EXPORTERS": "file://events.jsonl"}, "absolute path"),
        ({"OBSRAY_EXPORTERS": "file:///x?keep=many"}, "keep must be a whole number"),
        ({"OBSRAY_EXPORTERS": "file:///x?rotate=1"}, "the only options are"),
        ({"OBSRAY_EXPORTERS": "file:///x,file:///x?keep=1"}, "given twice"),
        ({"OBSRAY_EXPORTERS": "webhook+ftp://a/hunter2"}, "expected a URL"),
        ({"OBSRAY_EXPORTERS": "webhook+https://me:hunter2/x@a/"}, "expected a URL"),
        ({"OBSRAY_EXPORTERS": "webhook+https://[hunter2"}, "no exporter takes"),
        ({"OBSRAY_EXPORTERS": "otlp://a:1"}, "otlp\\+http, otlp\\+https"),
        ({"OBSRAY_EXPORT_DETAIL": "some"}, "OBSRAY_EXPORT_DETAIL"),
        ({P + "ENDPOINT": "localhost:4318"}, P + "ENDPOINT: expected a URL"),
        ({P + "LOGS_ENDPOINT": "http://me:hunter2@a:port"}, P + "LOGS_ENDPOINT"),
        ({P + "ENDPOINT": "http://a", P + "PROTOCOL": "udp"}, P + "PROTOCOL: 'udp'"),
        ({P + "ENDPOINT": "http://a", P + "HEADERS": "a=b,Bearer hunter2"}, "pair 2"),
        ({P + "ENDPOINT": "http://a", P + "HEADERS": "a=hunter2%0D%0Aevil: 1"}, "pair 1"),
        ({P + "ENDPOINT": "http://a", P + "TIMEOUT": "10s"}, P + "TIMEOUT"),
        ({P + "ENDPOINT": "http://a", P + "CERTIFICATE": "/no/such.pem"}, "/no/such.pem is not a file"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is(monkeypatch, env, says):
    set_all(monkeypatch, env)
    with pytest.raises(SettingError, match=says) as caught:
        sinks.check()
    assert "hunter2" not in str(caught.value)


def test_names_hide_credentials_and_still_tell_sinks_apart():
    urls = [
        "webhook+https://me:hunter2@hooks.test/T1/hunter2",
        "webhook+https://hooks.test/T2/hunter2",
        "webhook+https://hooks.test/T2/hunter2?key=hunter2",
        "otlp+grpc://collector:4317?headers=key%3Dhunter2",
    ]
    names = [sinks.at(url).name for url in urls]
    assert len(set(names)) == 4
    assert names[3] == "otlp+grpc://collector:4317"
    assert "hunter2" not in repr([sinks.at(url) for url in urls])


def test_checking_settings_loads_nothing_heavy(monkeypatch):
    set_all(
        monkeypatch, {P + "ENDPOINT": "http://a", P + "PROTOCOL": "grpc", "OBSRAY_EXPORTERS": "file:///x"}
    )
    program = "import sys; from obsray.aggregator.export import sinks; sinks.check(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert not {"grpc", "pyarrow", "urllib3", "google.protobuf", "duckdb"} & set(loaded.split())


def test_files_rotate_and_the_oldest_goes(tmp_path):
    path = tmp_path / "new folder" / "events.jsonl"
    sink = sinks.at(f"{path.as_uri()}?max_bytes=1300&keep=2").create()
    for cursor in range(1, 8):
        sink.export(batch(cursor))
    assert {file.name: cursors(file) for file in path.parent.iterdir()} == {
        "events.jsonl": [7], "events.jsonl.1": [5, 6], "events.jsonl.2": [3, 4],
    }  # fmt: skip
    with pytest.raises(TooLarge):
        sink.export(batch(8, count=3))


def test_a_line_cut_by_a_kill_is_replaced_and_other_text_is_kept(tmp_path):
    path = tmp_path / "events.jsonl"
    sink = sinks.at(path.as_uri()).create()
    sink.export(batch(1, count=2))
    path.write_bytes(path.read_bytes()[:-30])
    sink.export(batch(2))
    assert cursors(path) == [1, 2]
    path.write_text('{"cursor": 0}')
    sink.export(batch(1))
    assert cursors(path) == [0, 1]


def test_a_file_that_cannot_be_written_is_an_outage(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(Unavailable, match="taken"):
        sinks.at(f"{tmp_path.as_uri()}/taken/events.jsonl").create().export(batch())


def test_other_signals_get_files_of_their_own(tmp_path):
    sinks.at(f"{tmp_path.as_uri()}/run.jsonl?signals=events+spans").create().export(batch(route="task_spans"))
    span = json.loads((tmp_path / "run.spans.jsonl").read_text())
    assert (span["name"], span["attributes"]["obsray.run_seconds"]) == ("é\n", 0.5)


def test_a_webhook_gets_an_array_with_its_query_and_login():
    with Receiver() as receiver:
        sink = sinks.at(f"webhook+http://me:p%40@127.0.0.1:{receiver.port}/hook?key=1#timeout=30").create()
        sink.export(batch(count=2))
        for status, error in ((500, Unavailable), (429, Unavailable), (302, Unavailable), (400, Refused)):
            receiver.respond = lambda request, status=status: Reply(status)
            with pytest.raises(error, match=str(status)):
                sink.export(batch())
        sink.close()
    (request,) = receiver.requests
    assert (request.path, request.headers["authorization"]) == ("/hook?key=1", "Basic bWU6cEA=")
    assert [(event["cursor"], event["name"]) for event in json.loads(request.body)] == [
        (1, "task.finished"),
        (2, "task.finished"),
    ]

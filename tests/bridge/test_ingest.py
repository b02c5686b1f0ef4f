"""`obsray import`, and an ingest-only head that is sent a recorded export."""

import gzip
import json
import os
import signal
import urllib.error
import urllib.request

import pytest

from obsray.base import layout
from obsray.bridge import address, ray_variables
from obsray.history.readers.history import History
from obsray.runtime.node import launch
from tests.bridge.exports import BODIES, RECORDED, TRUTH, assert_true_counts, body, defined, moved, raw
from tests.support.otlp import Receiver
from tests.support.programs import cli_json, run_cli
from tests.support.waiting import wait_until

ENVELOPES = [item for line in BODIES for item in json.loads(line)]


def history():
    return History.open(layout.clusters()[-1])


def listed(entity):
    return [record.to_dict() for record in history().records(entity)]


def test_a_saved_export_becomes_a_history():
    assert "104 of Ray's events" in run_cli("import", RECORDED).stdout
    assert_true_counts(cli_json("list", "tasks"))
    (actor,), (job,) = listed("actor"), listed("job")
    assert actor["entity_id"] == TRUTH["actors"]["counter"]["actor_id"]
    assert [step["state"] for step in actor["transitions"]] == [
        "PENDING",
        "ALIVE",
        "RESTARTING",
        "ALIVE",
        "DEAD",
    ]
    assert (actor["reason"], job["entity_id"], job["label"]) == ("KILLED", "01000000", "sample_app.py")
    assert {
        node["entity_id"]: [step["state"] for step in node["transitions"]] for node in listed("node")
    } == {
        TRUTH["nodes"]["head"]["node_id"]: ["ALIVE"],
        TRUTH["nodes"]["second"]["node_id"]: ["ALIVE", "DRAINING", "DEAD"],
    }
    (why,) = cli_json("why", "Counter.crash")
    assert (why["reason"], why["chain"][1]["label"]) == ("ACTOR_DIED", "counter")
    assert history().sql("select count(*) as n from tasks where state = 'FAILED'")["n"].to_pylist() == [4]
    assert cli_json("audit")[0]["lost"] == 0
    with Receiver() as receiver:
        run_cli("export", "--to", f"otlp+{receiver.url}")
    assert len({span.span_id for span in receiver.spans()}) == TRUTH["totals"]["attempts"]


FORMS = {
    "gzip": gzip.compress(RECORDED.read_bytes()),
    "one event a line, CRLF and a BOM": "\r\n\r\n".join(map(json.dumps, ENVELOPES)).encode("utf-8-sig"),
    "one indented array in UTF-16": ("\n" + json.dumps(ENVELOPES, indent=2)).encode("utf-16"),
    "twice": RECORDED.read_bytes() * 2,
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_the_file(form, tmp_path):
    from obsray.bridge.importing import import_export

    (tmp_path / "export").write_bytes(FORMS[form])
    with open(tmp_path / "export", "rb") as file:
        assert import_export(file).bad == 0
    assert_true_counts(listed("task"))


def test_damage_is_counted_and_the_rest_is_kept(tmp_path):
    (tmp_path / "cut.jsonl").write_bytes(b"\n".join([b"[{}]", *BODIES, BODIES[0][:100]]))
    assert "Could not read 2. The first: line 1" in run_cli("import", tmp_path / "cut.jsonl").stdout
    assert_true_counts(listed("task"))
    assert history().audit()["lost"] == 2


def test_a_file_that_is_no_export_leaves_no_history(home, tmp_path):
    (tmp_path / "notes.txt").write_text("hello\n")
    for name, says in (("notes.txt", "holds no Ray events"), ("absent", "No such file")):
        done = run_cli("import", tmp_path / name, check=False)
        assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
        assert says in done.stderr
    assert list(home.iterdir()) == []


def post(url, data):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, data, 60) as response:
        return response.read().decode()


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as running:
        for name, value in running.env().items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture
def head(receiver):
    node = launch.start_node(launch.NodeOptions(ingest_only=True, dashboard_port=0, parent_pid=os.getpid()))
    yield node
    launch.stop_node(node)


def url_of(head):
    return ray_variables(head.head, launch.folder_of(head).token())[address.URL_VARIABLE]


def test_a_live_export_outlives_the_aggregator(head, receiver):
    for number, data in enumerate(BODIES):
        post(url_of(head), data)
        if number in (12, 20):
            (node,) = layout.running_nodes()
            os.kill(next(each.pid for each in node.processes if each.role == "aggregator"), signal.SIGKILL)
            post(url_of(head), data)
    wait_until(lambda: not any(task["open"] for task in listed("task")))
    assert_true_counts(listed("task"))
    assert 'obsray_task_attempts_total{label="square",state="FINISHED"} 5' in post(
        head.head.metrics_url, None
    )
    # An ending that is still held back when the head stops is not lost.
    post(url_of(head), body(defined("late"), moved("late", "FAILED", workerId=raw("w"))))
    launch.stop_node(head)
    counts = history().name_counts()
    assert (counts["task.finished"], counts["task.failed"], counts["actor.alive"]) == (15, 5, 2)
    assert len({span.span_id for span in receiver.spans()}) == 20
    assert history().audit()["sinks"][0]["waiting"] == 0


def test_the_secret_adds_events_and_does_nothing_else(head):
    url, base = url_of(head), head.head.dashboard_url
    secret, token = url.rpartition("/")[2], launch.folder_of(head).token()
    for refused, data in (
        (url[:-1], b"[]"),
        (url.replace(secret, token), b"[]"),
        (f"{base}/?token={secret}", None),
    ):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            post(refused, data)
    assert json.loads(post(url, body(7, defined("a")))) == {"accepted": 1, "skipped": 0, "bad": 1}
    assert json.loads(post(url, b"\xff not JSON"))["bad"] == 1
    report = history().audit()
    assert (report["lost"], report["written"]) == (2, report["stored"] + 2)
    assert [task["label"] for task in listed("task")] == ["a"]

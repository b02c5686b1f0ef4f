import csv
import io
import json
import os
import subprocess
import sys

import pytest

from obsray.cli import describe
from obsray.cli.commands import events as events_command, list_ as list_command
from obsray.cli.main import run
from obsray.history.times import iso
from tests.aggregator.histories import Paper
from tests.explain.story import Story
from tests.support.programs import run_cli

HOSTILE = "=1+1 <b>'; drop\x1b[2J\x9b\u202e\r\"日本"
EVENT_KEYS = [
    "cursor", "id", "time", "name", "severity", "source", "inferred", "entity", "entity_id", "label",
    "attempt", "state", "reason", "message", "caused_by", "job_id", "node_id", "worker_id", "trace_id",
    "span_id", "attributes",
]  # fmt: skip


@pytest.fixture
def obsray(capsys):
    def call(*arguments, status=0):
        found = run([str(argument) for argument in arguments])
        call.out, call.err = capsys.readouterr()
        assert found == status, call.err
        return call.out

    call.json = lambda *args, **kw: list(map(json.loads, call(*args, "--format", "json", **kw).splitlines()))
    return call


@pytest.fixture
def paper(home):
    paper = Paper(home)
    paper.good = paper.task("load")
    paper.between = paper.now()
    paper.bad = paper.task(HOSTILE, "task.failed", reason="EXCEPTION", message=HOSTILE)
    paper.raylet.log("plain line", task_id=paper.good)
    paper.raylet.log(HOSTILE, "stderr", task_id=paper.bad)
    for _ in range(3):
        paper.raylet.event("node.warning", paper.node_id, message="small /dev/shm")
    return paper.shut_down()


def test_json_has_every_key_in_every_event(obsray, paper):
    events = obsray.json("events")
    assert all(list(event) == EVENT_KEYS for event in events)
    assert [event["name"] for event in obsray.json("events", "--for", paper.bad[:6].upper())] == [
        "task.submitted", "task.running", "task.failed",
    ]  # fmt: skip
    assert obsray.json("events", "--since", events[4]["time"], "--until", events[5]["time"]) == [events[4]]
    assert obsray.json("events", "--after", 2, "--limit", 2) == events[2:4]


def test_the_table_is_aligned_with_short_ids_causes_and_counted_repeats(obsray, paper, monkeypatch):
    header, *lines = obsray("events").splitlines()
    assert header.split() == list(describe.EVENT_HEADERS)
    (finished,) = [line for line in lines if "task.finished" in line]
    assert finished[header.index(" ID ") + 1 :].startswith(f"{paper.good[:8]}  load")
    assert sum("small /dev/shm (3 times" in line for line in lines) == 1
    assert lines[-1].endswith("SHUTDOWN: its node or cluster was shut down")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert obsray("events", "--name", "task.failed").splitlines()[1].startswith("\x1b[31m")


@pytest.mark.parametrize(
    "command",
    [["events"], ["events", "--merged"], ["list", "tasks"], ["logs"], ["sql", "select label from tasks"]],
)
def test_users_text_stays_text(obsray, paper, command):
    for format in ("table", "csv", "json"):
        assert not set(obsray(*command, "--format", format)) & set("\x1b\x9b\u202e\r")
    assert HOSTILE in [value for row in obsray.json(*command) for value in row.values()]
    cells = [cell for row in csv.reader(io.StringIO(obsray(*command, "--format", "csv"))) for cell in row]
    assert any(cell.startswith("'=1+1") for cell in cells) and not any(cell.startswith("=") for cell in cells)


def test_list_filters_and_goes_back_in_time(obsray, paper):
    def listed(*arguments):
        return [(record["entity_id"], record["state"]) for record in obsray.json("list", *arguments)]

    assert listed("tasks", "--filter", "state=failed") == [(paper.bad, "FAILED")]
    assert listed("tasks", "--filter", f"label={HOSTILE}") == [(paper.bad, "FAILED")]
    assert listed("tasks", "--filter", "state!=FAILED", "--filter", "label=load") == [
        (paper.good, "FINISHED")
    ]
    assert listed("tasks", "--limit", 1) == [(paper.bad, "FAILED")]
    assert listed("nodes") == [(paper.node_id, "DEAD")]
    assert listed("nodes", "--at", iso(paper.between)) == [(paper.node_id, "ALIVE")]
    assert listed("tasks", "--at", iso(paper.between)) == [(paper.good, "FINISHED")]
    assert listed("placement-groups") == []


def test_a_table_that_is_cut_says_so_and_json_never_is(obsray, paper, monkeypatch):
    monkeypatch.setattr(events_command, "TABLE_ROWS", 4)
    monkeypatch.setattr(list_command, "TABLE_ROWS", 1)
    total = len(obsray.json("events"))
    assert total > 4 and f"Cut to the last 4 of {total} events" in obsray("events")
    assert "Cut to the last 1 of 2 tasks" in obsray("list", "tasks")
    assert "Cut to the first 1000 rows" in obsray("sql", "from range(1001)")
    assert len(obsray.json("sql", "from range(1001)")) == 1001


def test_the_newest_cluster_is_read_unless_another_is_named(obsray, paper, home):
    newer = Paper(home).shut_down()
    assert obsray.json("list", "tasks") == []
    for name in (paper.id[:10].upper(), paper.folder.history):
        assert len(obsray.json("list", "tasks", "--cluster", name)) == 2
    clusters = obsray.json("list", "clusters")
    assert [(c["entity_id"], c["state"], c["reason"]) for c in clusters] == [
        (paper.id, "ENDED", "SHUTDOWN"), (newer.id, "ENDED", "SHUTDOWN"),
    ]  # fmt: skip


def test_logs_are_found_by_task(obsray, paper):
    assert obsray("logs", "--for", paper.good[:8]).split()[1:] == [paper.good[:8], "stdout", "plain", "line"]
    assert [line["task_id"] for line in obsray.json("logs", "--stream", "stderr", "--follow")] == [paper.bad]


def test_sql_prints_numbers_times_and_repeated_names(obsray, paper):
    (row,) = obsray.json(
        "sql", "select sum(attempt) a, 1.5 a, max(ended - started) d, min(started) t from tasks"
    )
    assert (row["a"], row["a_1"], type(row["d"])) == (0, 1.5, float) and row["t"].endswith("Z")


def test_audit_passes_when_the_books_balance(obsray, paper):
    (report,) = obsray.json("audit")
    assert report["written"] == report["stored"] == len(obsray.json("events"))
    assert (report["pending"], report["lost"], report["unsealed"], report["sinks"]) == (0, 0, 0, [])
    assert "Nothing is lost" in obsray("audit")


def test_a_cut_record_fails_the_audit_and_marks_the_history_incomplete(obsray, home):
    paper = Paper(home)
    paper.task()
    (segment,) = paper.crash().driver.segments()
    os.truncate(segment, len(segment.read_bytes().rstrip(b"\0")) - 40)
    assert "task.running" in obsray("events") and "incomplete" in obsray.err
    (report,) = obsray.json("audit", status=1)
    assert (report["lost"], report["unsealed"], report["written"] - report["stored"]) == (1, 1, 1)
    assert f"Unknown tail: driver {paper.driver.id[:8]}" in obsray("audit", status=1)


@pytest.mark.parametrize(
    ("arguments", "status", "remedy"),
    [
        (["evnts"], 2, "obsray events"),
        (["events", "--bogus"], 2, "--help"),
        (["events", "--format", "xml"], 2, "json"),
        (["events", "--limit", "x"], 2, "--limit"),
        (["events", "--since", "soon"], 2, "10m"),
        (["events", "--follow", "--merged"], 2, "one of them"),
        (["events", "--cluster", "zz"], 1, "obsray list clusters"),
        (["events", "--address", "nowhere"], 2, "HOST:PORT"),
        (["list", "things"], 2, "tasks, actors"),
        (["list", "tasks", "--filter", "state"], 2, "KEY=VALUE"),
        (["list", "tasks", "--filter", "stat=FAILED"], 2, "Did you mean state"),
        (["list", "tasks", "--filter", "state=DONE"], 2, "FINISHED"),
        (["sql", "select 'infinity'::timestamp"], 2, "Cast it to varchar"),
        (["sql", "delete from events"], 2, "SELECT"),
        (["sql", "select * from evnts"], 2, "The tables are"),
    ],
)
def test_a_mistake_gets_one_line_with_a_remedy(obsray, paper, arguments, status, remedy):
    assert obsray(*arguments, status=status) == ""
    assert obsray.err.count("\n") == 1 and remedy in obsray.err


def test_no_history_yet_is_a_failure_that_says_what_to_do():
    done = run_cli("events", check=False)
    assert (done.returncode, done.stdout) == (1, "") and "obsray demo" in done.stderr


def test_help_lists_every_command_and_a_closed_pipe_is_no_error(obsray, home):
    assert {"events", "list", "audit", "sql", "logs"} <= set(obsray("--help").split())
    Paper(home).shut_down()
    command = [sys.executable, "-m", "obsray", "sql", "from range(1000000)", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"range\n"
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_a_queued_task_is_listed_with_its_queues_reason(obsray, home):
    paper = Paper(home)
    paper.task(until="task.submitted")
    paper.driver.event("queue.waiting", "q1", reason="RESOURCES_BUSY", message="needs CPU: 1")
    waiting = iso(paper.now())
    paper.shut_down()
    assert "RESOURCES_BUSY: needs CPU: 1" in obsray("list", "tasks", "--at", waiting)


def test_a_command_of_its_own_prints_times_although_it_keeps_pandas_out(paper):
    done = run_cli("sql", "select * from events", "--format", "json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[0])["time"].endswith("Z")


def test_a_list_shows_the_time_in_the_queue_apart_from_the_time_run():
    story = Story()
    story.finish("load", 2)
    (record,) = story.evidence().records("task")
    record.attributes["submitted"] = record.attributes["started"] - 30 * 10**9
    row = dict(zip(describe.RECORD_HEADERS, describe.record_row(record, story.now, False), strict=True))
    assert (row["WAITED"], row["RAN"]) == ("30 s", "2.0 s")

"""Queries against a plain merge of every event, on a history with every kind of segment."""

import datetime as dt
import itertools
import json
import random
import select
import socket
import time
from collections import Counter

import pytest

from obsray.events import HistoryError, QueryError
from obsray.history import merge
from obsray.history.journals import JournalReader
from obsray.history.readers import task_table
from obsray.history.readers.history import History
from obsray.history.store import parquet
from obsray.history.store.files import Folder
from obsray.history.times import iso, parse_time
from obsray.history.writing import recovery
from obsray.history.writing.pipeline import Pipeline
from tests.aggregator.histories import Paper

STAGES = ["task.submitted", "task.running", "task.failed", "task.cancelled", *["task.finished"] * 6]


def play(paper, chance, workers, running):
    task, label, until = None, chance.choice(["load", "train", "it's"]), chance.choice(STAGES)
    worker, attempt = chance.choice(workers), int(chance.random() < 0.1)
    if attempt:
        task = paper.driver.task(
            worker, label, "task.failed", reason="WORKER_DIED", attributes={"will_retry": True}
        )
    extra = (
        {"reason": "EXCEPTION", "attributes": {"error_type": "KeyError"}} if until == "task.failed" else {}
    )
    task = paper.driver.task(worker, label, until, task, attempt, queue=f"queue{label[0]}", **extra)
    if until == "task.submitted":
        paper.driver.event("task.waiting", task, attempt=attempt, reason="DEPENDENCY")
    if until == "task.running":
        running.append((task, label, attempt, worker))
        for name in ["task.blocked", "task.unblocked", "task.blocked"][: chance.randrange(4)]:
            worker.event(name, task, attempt=attempt)
    if running and chance.random() < 0.05:
        task, label, attempt, worker = running.pop(0)
        paper.driver.event("task.finished", task, label, attempt=attempt, worker_id=worker.id)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    ticks, chance = itertools.count(1_800_000_000 * 10**9, 1000), random.Random(7)
    paper, running = Paper(tmp_path_factory.mktemp("history"), now=lambda: next(ticks)), []
    pipeline = Pipeline(Folder(paper.folder.history), paper.id)
    reader, workers = JournalReader(paper.folder.journals(paper.node_id)), [paper.worker, paper.add_worker()]
    paper.driver.event("queue.waiting", "queuel", reason="RESOURCES_BUSY", attributes={"version": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "_OWN_GROUP", 40)
        for batch in range(8):
            for _ in range(50):
                play(paper, chance, workers, running)
            paper.driver.event("user.slow", None, severity="warning", message="again")
            recovery.drain(pipeline, [reader])
            pipeline.commit(finish=batch in (1, 3, 5))
    reader.close()
    paper.crash()
    return History(pipeline.store.snapshot)


@pytest.fixture(scope="module")
def events(history):
    events = list(history.events())
    assert [event.cursor for event in events] == list(range(1, history.cursor + 1))
    assert [len(segment.groups) > 0 for segment in history.snapshot.segments("events")] == [True] * 3 + [
        False
    ]
    return events


def tasks_of(events):
    return [record for record in merge.merge_all(events) if record.entity == "task"]


def by_cursor(records):
    return sorted(records, key=lambda record: record.cursor)


def test_each_filter_selects_what_it_says(history, events):
    middle, worker = events[500], events[500].worker_id or events[501].worker_id
    cases = [
        ({"entity": "tasks"}, lambda e: e.entity == "task"),
        ({"name": "task.*ed", "label": "it's"}, lambda e: e.name.endswith("ed") and e.label == "it's"),
        ({"name": ["node.*", "job.*"]}, lambda e: e.entity in ("node", "job")),
        ({"severity": "WARNING"}, lambda e: e.severity in ("warning", "error")),
        ({"reason": "worker_died"}, lambda e: e.reason == "WORKER_DIED"),
        ({"worker": worker[:7].upper()}, lambda e: e.worker_id == worker),
        ({"job": middle.job_id[:3]}, lambda e: e.job_id == middle.job_id),
        ({"since": iso(middle.time)}, lambda e: e.time >= middle.time),
        ({"until": iso(middle.time)}, lambda e: e.time < middle.time),
        ({"after": 300, "before": 900}, lambda e: 300 < e.cursor < 900),
    ]
    for filters, wanted in cases:
        assert list(history.events(**filters)) == list(filter(wanted, events)) != [], filters


@pytest.mark.parametrize("limit", [0, 1, 70, 10_000])
def test_limit_is_the_last_or_after_a_cursor_the_first(history, events, limit):
    finished = [event for event in events if event.name == "task.finished"]
    assert list(history.events(name="task.finished", limit=limit)) == finished[::-1][:limit][::-1]
    later = [event for event in finished if event.cursor > 200]
    assert list(history.events(name="task.finished", limit=limit, after=200)) == later[:limit]


def test_for_gives_a_task_and_its_queue(history, events):
    task = next(event.entity_id for event in events if event.label == "load")
    assert list(history.events(for_id=task[:9].upper())) == [
        e for e in events if e.entity_id in (task, "queuel")
    ]
    assert list(history.events(for_id="nothing")) == []
    with pytest.raises(QueryError, match="starts several ids"):
        history.events(for_id=task[0])


def test_a_tasks_id_is_not_ambiguous_because_its_objects_start_with_it(home):
    paper = Paper(home)
    task = paper.task()
    paper.raylet.event("object.created", f"{task}00000001")
    history = paper.shut_down().history()
    assert (history.resolve(task[:12]), history.resolve(f"{task}0")) == (task, f"{task}00000001")
    with pytest.raises(HistoryError, match="nothing in cluster"):
        history.resolve("zz")


@pytest.mark.parametrize("moment", [None, 100, 700])
def test_listing_and_counting_tasks_agree_with_merging_every_event(history, events, moment):
    at = moment and events[moment].time
    expected = tasks_of([event for event in events if at is None or event.time <= at])
    worker = next(record.worker_id for record in expected if record.worker_id)
    cases = [
        ({}, lambda r: True),
        ({"state": "running"}, lambda r: r.state == "RUNNING"),
        ({"state!": ["FINISHED", "PENDING"]}, lambda r: r.state not in ("FINISHED", "PENDING")),
        ({"label": "train", "open": True}, lambda r: r.label == "train" and r.open),
        ({"reason": "DEPENDENCY"}, lambda r: r.reason == "DEPENDENCY"),
        ({"attempt": 1}, lambda r: r.attempt == 1),
        ({"worker": worker[:6]}, lambda r: r.worker_id == worker),
        ({"queue": "queuet"}, lambda r: r.attributes["queue"] == "queuet"),
        ({"will_retry": "True"}, lambda r: r.attributes.get("will_retry")),
        ({"resources.CPU": "1", "last": "task.blocked"}, lambda r: r.last == "task.blocked"),
    ]
    for where, wanted in cases:
        matching = list(filter(wanted, expected))
        assert by_cursor(history.records("task", where=where, at=at)) == matching, where
        fields = ("state", "label", "node_id")
        tally = Counter((record.state, record.label, record.node_id) for record in matching)
        assert history.count("task", fields, where=where, at=at) == tally, where


@pytest.mark.parametrize("where", [{}, {"queue": "queuet"}])
def test_pages_cover_every_record_once_in_either_direction(history, where):
    whole = list(history.records("task", where=where))
    for newest_first in (False, True):
        pages = [
            history.records("task", where=where, limit=90, offset=offset, newest_first=newest_first)
            for offset in range(0, len(whole), 90)
        ]
        assert list(itertools.chain(*pages)) == (whole[::-1] if newest_first else whole)


def test_merged_gives_whole_records_and_folds_repeated_warnings(history, events):
    assert list(history.merged()) == merge.merge_all(events)
    failed = [record for record in tasks_of(events) if record.state == "FAILED"]
    assert by_cursor(history.merged(name="task.failed")) == failed
    assert list(history.merged(name="task.failed", limit=3)) == failed[-3:]
    (warning,) = history.merged(entity="user")
    assert warning.repeats[0].count == 8


def test_find_takes_a_prefix_or_a_label(history, events):
    last = next(event for event in reversed(events) if event.label == "train")
    assert last.entity_id in {record.entity_id for record in history.find("train", 5)}
    assert {record.entity_id for record in history.find(last.entity_id[:10])} == {last.entity_id}
    assert history.find("no such thing") == []


def test_the_tasks_table_in_sql_holds_the_same_records(history, events):
    def micros(time):
        return time and (time - dt.datetime.fromtimestamp(0, dt.UTC)) // dt.timedelta(microseconds=1)

    rows = {(row["entity_id"], row["attempt"]): row for row in history.sql("from tasks").to_pylist()}
    assert len(rows) == len(tasks_of(events))
    for record in tasks_of(events):
        row = rows[record.entity_id, record.attempt]
        for key in (
            "label",
            "state",
            "reason",
            "message",
            "inferred",
            "job_id",
            "node_id",
            "worker_id",
            "span_id",
        ):
            assert row[key] == getattr(record, key), key
        assert json.loads(row["attributes"]) == record.attributes
        assert micros(row["ended"]) == (record.ended and record.ended // 1000)
        steps = [(step["state"], micros(step["time"]), step["reason"]) for step in row["transitions"]]
        assert steps == [(step.state, step.time // 1000, step.reason) for step in record.transitions]


def test_tasks_in_sql_are_the_same_whichever_columns_rows_and_parts_are_read(history, monkeypatch):
    def rows(statement):
        return sorted(history.sql(statement).to_pylist(), key=repr)

    whole = history.sql("from tasks")
    monkeypatch.setattr(task_table, "_EVENTS_AT_ONCE", 150)
    for name in whole.column_names:
        assert rows(f"select {name} from tasks") == sorted(whole.select([name]).to_pylist(), key=repr), name
    middle = sorted(whole["started"].to_pylist())[len(whole) // 2]
    for condition, holds in [
        ("label = 'it''s' and attempt = 1", lambda row: row["label"] == "it's" and row["attempt"] == 1),
        ("entity_id > '8'", lambda row: row["entity_id"] > "8"),
        ("ended is null", lambda row: row["ended"] is None),
        (f"started > '{middle}'", lambda row: row["started"] > middle),
        ("attributes > '{\"w'", lambda row: row["attributes"] > '{"w'),
        (
            "entity_id in (select entity_id from tasks where attempt = 1) and attempt = 1",
            lambda row: row["attempt"],
        ),
    ]:
        assert rows(f"from tasks where {condition}") == sorted(filter(holds, whole.to_pylist()), key=repr)
    assert rows("select count(*) as n from tasks") == [{"n": len(whole)}]
    assert len(rows("from tasks limit 3")) == 3
    assert len(rows("summarize tasks")) == len(rows("describe tasks")) == whole.num_columns


def test_a_file_that_sql_cannot_read_for_tasks_is_named(history, monkeypatch):
    def view(name):
        raise FileNotFoundError(2, "No such file", name)

    monkeypatch.setattr(history.snapshot.files, "view", view)
    with pytest.raises(HistoryError, match=r"^events/\d+.parquet has expired"):
        history.sql("select state from tasks")


def test_sql_takes_parameters_and_json_paths(history, events):
    statement = (
        "select count(*) as n from events where label = ? and (attributes ->> 'error_type') = 'KeyError'"
    )
    expected = sum(event.label == "it's" and event.reason == "EXCEPTION" for event in events)
    assert history.sql(statement, ["it's"])["n"].to_pylist() == [expected]
    assert history.sql("select id from events order by cursor")["id"].to_pylist() == [e.id for e in events]
    assert history.sql("select label from nodes")["label"].to_pylist() == ["head"]


@pytest.mark.parametrize(
    "statement",
    [
        "select * from read_text('{secret}')",
        "select * from '{secret}'",
        "select * from glob('{folder}/*')",
        "select * from read_parquet('{history}/events/*.parquet')",
        "copy (select 1) to '{secret}'",
        "select 1; copy (select 1) to '{secret}'",
        "attach '{folder}/new.db'",
        "export database '{folder}'",
        "set enable_external_access = true",
        "create table t as select 1",
        "drop view events",
        "select * from query('copy (select 1) to ''{secret}''')",
        "",
    ],
)
def test_sql_changes_nothing_and_reaches_no_file(history, tmp_path, statement):
    (secret := tmp_path / "secret.csv").write_text("a\n1\n")
    with pytest.raises(QueryError):
        history.sql(statement.format(secret=secret, folder=tmp_path, history=history.folder.history))
    assert (list(tmp_path.iterdir()), secret.read_text()) == ([secret], "a\n1\n")


def test_sql_reaches_no_address(history):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(QueryError):
            history.sql(f"select * from read_csv('http://127.0.0.1:{server.getsockname()[1]}/x.csv')")
        assert select.select([server], [], [], 0)[0] == []


def test_an_error_in_the_middle_of_a_result_is_a_query_error(history):
    with pytest.raises(QueryError, match="boom"):
        history.sql("select case when i > 900000 then error('boom') else i end from range(1000000) t(i)")


@pytest.mark.parametrize(
    ("filters", "complaint"),
    [
        ({"entitty": "task"}, "no filter 'entitty'"),
        ({"entity": "tsak"}, "Did you mean task"),
        ({"severity": "fatal"}, "debug, info, warning, error"),
        ({"since": "yesterday"}, "is not a time"),
        ({"limit": -1}, "0 or more"),
        ({"after": 10**9}, "past this cluster's last"),
        ({"for_id": 3}, "give an id"),
    ],
)
def test_a_filter_that_makes_no_sense_is_refused_at_once(history, filters, complaint):
    with pytest.raises(QueryError, match=complaint):
        history.events(**filters)


def test_times_are_relative_or_iso_and_local_without_a_zone(monkeypatch):
    second = 10**9
    assert [parse_time(text, now=10**6 * second) // second for text in ("90s", "10m", "2h", "1d")] == [
        999_910, 999_400, 992_800, 913_600,
    ]  # fmt: skip
    assert parse_time("1970-01-02T00:00:00.123456789Z") == 86400 * second + 123456789
    assert parse_time("1970-01-02T01:00:00+01:00") == parse_time(86400) == 86400 * second
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "AAA-2")
        time.tzset()
        assert parse_time("1970-01-02") == parse_time(dt.datetime(1970, 1, 2)) == (86400 - 7200) * second
    time.tzset()

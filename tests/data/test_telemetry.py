import os
import pty
import sys
import threading
import time

import pytest

import obsray
from obsray import data
from obsray.data.execution import progress
from tests.dashboard.rendering import render
from tests.explain.story import Story
from tests.support.metrics import Scrape
from tests.support.programs import run_cli
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


def slow(batch):
    time.sleep(0.1)
    return batch


def test_events_stats_and_why_name_the_bottleneck():
    runs = []

    def run_on_started_workers():
        """On a busy machine, the start of a worker is rightly named as the bottleneck."""
        runs.append(data.range(800).map_batches(slow, concurrency=1).map_batches(lambda batch: batch))
        runs[-1].set_name(f"nightly{len(runs)}")
        runs[-1].materialize()
        return "for its tasks to start" not in runs[-1].stats()

    wait_until(run_on_started_workers)
    dataset, name = runs[-1], f"nightly{len(runs)}"
    assert "Bottleneck: MapBatches(slow)" in dataset.stats() and "concurrency=1" in dataset.stats()

    (finished,) = [e for e in obsray.events.query(name="dataset.finished") if e.entity_id == dataset.id]
    assert (finished.label, finished.attributes["rows"], finished.attributes["bytes"]) == (name, 800, 6400)
    operators = [
        e for e in obsray.events.query(name="operator.finished") if e.attributes["dataset"] == dataset.id
    ]
    assert [e.label for e in operators] == ["ReadRange", "MapBatches(slow)", "MapBatches(<lambda>)"]
    assert operators[1].attributes["busy_seconds"] >= 0.8
    tasks = [e for e in obsray.events.query(name="task.finished") if e.label == "MapBatches(slow)"]
    assert [task.trace_id for task in tasks].count(finished.trace_id) == len(tasks) / len(runs) == 8

    answer = obsray.why(dataset)
    assert "bottleneck is MapBatches(slow)" in answer.summary and "concurrency=1" in answer.advice
    assert "MapBatches(slow)" in run_cli("why", name).stdout


def test_why_follows_a_failure_to_its_task():
    dataset = data.range(4).map(lambda row: row["missing"])
    with pytest.raises(obsray.exceptions.RayTaskError):
        dataset.take_all()
    answer = obsray.why(dataset)
    assert [link.entity for link in answer.chain] == ["dataset", "operator", "task"]
    assert answer.reason == "EXCEPTION" and "KeyError: 'missing'" in answer.chain[1].summary


def test_why_names_the_resource_that_a_dataset_waits_for():
    dataset = data.range(4).map_batches(slow, resources={"tpu": 1})
    with dataset._execute() as execution:
        executor = execution._executor
        wait_until(lambda: executor._step(0.1) or execution.stats.operators[-1].wait)
        answer = obsray.why(dataset)
        assert answer.reason == "INFEASIBLE" and "tpu" in answer.chain[1].summary
        assert "tpu" in str(obsray.why())
    assert obsray.why(dataset).state == "STOPPED"


def test_many_small_datasets_make_few_series():
    def run(numbers):
        for number in numbers:
            fn = type(f"step_{number}", (), {"__call__": lambda self, batch: batch})()
            dataset = data.range(1).map_batches(fn)
            dataset.set_name(f"dataset {number}")
            assert dataset.count() == 1
        return len([sample for sample in Scrape().samples if sample.name.startswith("obsray_data_")])

    before = Scrape().total("obsray_data_executions_total", state="FINISHED") or 0
    series = run(range(150))
    assert run(range(150, 200)) == series
    scrape = Scrape()
    assert scrape.total("obsray_data_executions_total", state="FINISHED") == before + 200
    assert not scrape.total("obsray_data_running_tasks") and not scrape.total("obsray_data_queued_bytes")


def test_progress_is_plain_lines_off_a_terminal_and_silent_when_quick(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LINES_AFTER", 60)
    data.range(4).count()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "_LINES_AFTER", 0.05)
    data.range(4).map_batches(slow).materialize()
    text = capsys.readouterr().err
    assert "ReadRange->MapBatches(slow): " in text and "finished in" in text
    assert "\x1b" not in text and "\r" not in text


def test_progress_is_bars_on_a_terminal(monkeypatch):
    reader, writer = pty.openpty()
    shown = bytearray()

    def watch():
        while b"finished in" not in shown:
            shown.extend(os.read(reader, 65536))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with open(writer, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(progress, "_BARS_AFTER", 0)
        patch.setattr(sys, "stderr", terminal)
        data.range(8).map_batches(slow).materialize()
        watcher.join(60)
    os.close(reader)
    assert "━" in shown.decode() and "MapBatches(slow)" in shown.decode()


def running_story():
    story = Story()
    dataset, operator = story.new_id()[:16], story.new_id()[:16]
    story.add(
        "dataset.running", dataset, label="<b>train</b>", attributes={"version": 0, "operators": [operator]}
    )
    story.add("operator.running", operator, label="ReadCSV", attributes={"version": 1, "dataset": dataset})
    facts = {
        "rows": 1234,
        "bottleneck": "ReadCSV",
        "bottleneck_operator": operator,
        "finding": "It took 9 s.",
    }
    story.add("dataset.progress", dataset, label="<b>train</b>", attributes={"version": 2, **facts})
    return story, dataset


def test_why_tells_a_slow_dataset_from_one_that_nobody_consumes():
    story, dataset = running_story()
    assert "bottleneck is ReadCSV" in story.why(dataset).summary
    story.wait(120)
    assert "has not asked for a block" in story.why(dataset).summary


def test_the_dashboard_shows_operators_and_the_bottleneck():
    story, dataset = running_story()
    for path in ("/data", f"/dataset/{dataset}"):
        html = render(story, path)
        assert "BOTTLENECK" in html and "ReadCSV" in html and "<b>train" not in html

"""Samples, usage and metrics in the store, on histories that are written by hand."""

import shutil
import sys
import time
from pathlib import Path

import obsray
from obsray.aggregator.metrics.registry import Registry
from obsray.aggregator.metrics.stored import StoredMetrics
from obsray.base.layout import ClusterFolder
from obsray.explain.evidence import Evidence
from obsray.explain.profiles import flame, usage
from obsray.history.readers import audit
from obsray.history.readers.history import History
from obsray.history.store.files import Folder
from obsray.history.writing.pipeline import Pipeline
from obsray.telemetry import catalogue
from obsray.telemetry.profiling.samples import Place, Samples
from obsray.telemetry.records import Frame, MetricPoint, MetricRecord, MetricRow, UsageRecord
from tests.aggregator.histories import Paper
from tests.support.programs import ROOT, require_module, require_program

SECOND = 10**9
LATENCY = "obsray_serve_request_duration_seconds"


def sample(author, functions, seconds, **who):
    """The functions are the user's, unless a name begins with its origin and a colon."""
    names = [name.rpartition(":")[::2] for name in functions]
    stack = [Frame(name, "/app/main.py", 7, 5, origin or "user") for origin, name in names]
    samples = Samples(author.journal.append, time.time_ns)
    samples.add(Place(samples.define(stack), "MainThread", **who), seconds, 0, 0, time.time() + 0.002)
    samples.flush()
    time.sleep(0.003)


def own_time(*subject, **options):
    return {
        row.function: row.self_seconds
        for row in obsray.profile(*subject, **options).functions()
        if row.self_seconds
    }


def write_format_2(home):
    paper = Paper(home)
    task = paper.task("load", attributes={"run_seconds": 2.5, "cpu_seconds": 2.0, "peak_memory_bytes": 1000})
    sample(paper.worker, ["obsray:run", "load", "parse"], 2.0, task_id=task, attempt=0, label="load")
    paper.raylet.journal.append(
        UsageRecord(paper.now(), 7, "worker", seconds=1.0, cpu_seconds=0.5, memory_bytes=900)
    )
    paper.raylet.journal.append(MetricRow(paper.now(), "obsray_task_attempts_total", '{"label":"load"}', 1.0))
    return paper.shut_down().history().folder.history


def test_a_history_of_format_2_opens_whole(tmp_path):
    history = History.open(
        ClusterFolder(shutil.copytree(ROOT / "tests/history/history-format-2", tmp_path / "c"))
    )
    query = """
        select tasks.cpu_seconds, function, memory_bytes, amount
        from tasks join profiles on task_id = entity_id, usage, metrics
    """
    assert [list(row.values()) for row in history.sql(query).to_pylist()] == [[2.0, "parse", 900, 1.0]]
    assert audit.is_clean(history.audit())


def test_a_history_of_format_1_has_nulls_and_no_samples(home):
    shutil.copytree(ROOT / "tests/history/history-format-1", home / "0bcfc32acfa8755b")
    figures = obsray.events.sql(
        "select distinct run_seconds, cpu_seconds, peak_memory_bytes from tasks"
    ).to_pylist()
    assert [list(row.values()) for row in figures] == [[None] * 3]
    assert len(obsray.events.sql("select * from profiles, usage, metrics")) == 0
    assert (obsray.profile().functions(), obsray.profile("in_parquet").seconds, obsray.memory()) == (
        [],
        0,
        [],
    )
    assert obsray.top() == []


def test_stacks_are_stored_once_and_read_without_our_frames(home):
    paper = Paper(home)
    for worker in (paper.worker, paper.add_worker()):
        sample(worker, ["python:_bootstrap", "obsray:run", "walk", "walk", "<listcomp>"], 1.0)
        sample(worker, ["obsray:run", "walk", "obsray:put", "python:dumps", "reduce"], 2.0)
        sample(worker, ["obsray:run", "python:dumps"], 0.5)
    history = paper.shut_down().history()
    assert history.snapshot.last("stacks") == 3 and audit.is_clean(history.audit())
    assert own_time() == {"reduce": 4.0, "walk": 2.0, "(obsray)": 1.0}
    assert [row.total_seconds for row in obsray.profile().functions() if row.function == "walk"] == [6.0]
    assert own_time(all_frames=True)["dumps"] == 1.0


def test_a_librarys_entity_has_its_members_actors_in_their_turns_or_its_labels_tasks(home):
    paper = Paper(home)
    event, worker = paper.driver.event, paper.worker
    event("deployment.healthy", "d" * 32, "Api")
    for actor in ("a1", "a2"):
        event("replica.running", actor * 16, "Api#1", attributes={"deployment": "d" * 32, "actor": actor})
        sample(worker, ["serve"], 1.0, actor_id=actor)
    for number in (1, 2):
        event("trial.starting", str(number) * 32, f"trial_{number}", attributes={"actor": "reused"})
        sample(worker, [f"train_{number}"], 1.0, actor_id="reused")
    for number in (3, 4):
        event("operator.running", str(number) * 32, "Map(f)")
        sample(worker, [f"map_{number}"], 1.0, label="Map(f)")
        event("operator.finished", str(number) * 32, "Map(f)")
    paper.shut_down()
    assert own_time("Api") == {"serve": 2.0}
    assert [own_time("trial_1"), own_time("trial_2")] == [{"train_1": 1.0}, {"train_2": 1.0}]
    assert [own_time("3" * 32), own_time("Map(f)")] == [{"map_3": 1.0}, {"map_3": 1.0, "map_4": 1.0}]


def test_old_usage_is_rolled_up_by_the_minute_with_its_totals_kept(home):
    paper, began = Paper(home), (time.time_ns() // (60 * SECOND) - 120) * 60 * SECOND
    for second in range(180):
        for pid in (1, 2):
            row = UsageRecord(
                began + second * SECOND, pid, "worker", seconds=1.0, cpu_seconds=0.5, memory_bytes=second
            )
            paper.raylet.journal.append(row)
        paper.raylet.journal.append(MetricRow(began + second * SECOND, "requests", "{}", 2.0))
    folder = paper.shut_down().history().folder
    pipeline = Pipeline(Folder(folder.history), paper.id)
    for _ in range(3):
        pipeline.maintain(time.monotonic())
    history = History.open(folder)
    first, _ = usage.processes(Evidence(history), 0)
    assert [(row.seconds, row.cpu_seconds, row.memory_bytes) for row in first.rows] == [
        (60, 30, 59), (60, 30, 119), (60, 30, 179),
    ]  # fmt: skip
    assert first.rate("read_bytes") is None
    assert [point.amount for point in usage.points(Evidence(history), "requests")] == [120] * 3
    assert audit.is_clean(history.audit()) and len(list((folder.history / "usage").iterdir())) == 1


def test_a_stored_metric_has_rows_for_what_it_gained():
    registry, who = Registry(catalogue.metrics(), 100, 100, print), (("deployment", "Api"),)
    stored = StoredMetrics([], 0)

    def rows_after(now, *points):
        registry.apply("writer", MetricRecord(now, list(points)), now)
        return [
            (row.name, row.amount, row.count, row.le, row.level)
            for row in stored.rows(registry.read(now), now)
        ]

    assert rows_after(1, MetricPoint(LATENCY, who, 99.0, {0: 3, 16: 1})) == [
        (LATENCY, 99.0, 4, None, None),
        (f"{LATENCY}_bucket", None, 3, 0.001, None),
        (f"{LATENCY}_bucket", None, 1, float("inf"), None),
    ]
    assert rows_after(2) == []
    assert rows_after(3, MetricPoint(LATENCY, who, 0.5, {0: 1}))[0] == (LATENCY, 0.5, 1, None, None)
    for now, level in ((4, 2.0), (5, None)):
        gauge = "obsray_serve_ongoing_requests"
        assert rows_after(now, MetricPoint(gauge, who, level)) == [(gauge, None, None, None, level)]
    buckets = [usage.Point(0, {}, None, count, bound, None) for count, bound in ((90, 0.01), (10, 1.0))]
    assert [usage.quantile(buckets, share) for share in (0.9, 0.95)] == [0.01, 1.0]


def test_the_flame_graph_draws_offline_and_keeps_users_text_as_text(home, tmp_path):
    require_module("playwright")
    from playwright.sync_api import expect, sync_playwright

    hostile, paper = '</script><img src=x onerror="document.title=1">', Paper(home)
    sample(paper.worker, ["main", hostile], 3.0)
    sample(paper.worker, ["main", "other"], 1.0)
    paper.shut_down()
    assert flame.tree(obsray.profile(output=tmp_path / "flame.html"))["value"] == 4.0
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=require_program("chromium")) as browser,
    ):
        page, trouble = browser.new_page(), []
        page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request.url))
        page.on("pageerror", trouble.append)
        page.goto((tmp_path / "flame.html").as_uri())
        expect(page.locator("g.frame")).to_have_count(4, timeout=60_000)
        page.locator("g.frame", has_text="onerror").hover()
        expect(page.locator(".flame-details")).to_contain_text(f"{hostile} (/app/main.py:7): 3.00 s, 75.0%")
        page.get_by_label("Find a function").fill("OTHER")
        expect(page.locator(".flame-details")).to_have_text("25.0% matches.")
        page.locator("g.frame", has_text="other").click()
        expect(page.locator("g.frame")).to_have_count(3)
        assert (trouble, page.locator("img").count()) == ([], 0)


if __name__ == "__main__":  # Writes the fixture of the present format.
    print(write_format_2(Path(sys.argv[1])))

import html
import re

import msgspec
import pyarrow as pa
import pytest

from obsray.dashboard import drawing, tables
from obsray.dashboard.pages import job, timeline
from obsray.explain.pages import periods
from obsray.explain.pages.blocks import Chart, Duration, Series, Table
from obsray.explain.pages.page import View
from obsray.explain.profiles.runs import Run
from tests.dashboard.rendering import area, link, plots, render, rows
from tests.explain.story import JOB, NODE, Story

HOSTILE = "<script>alert(1)</script>\"'><img src=x onerror=alert(2)>`<b>`{{7*7}}"


@pytest.fixture(scope="module")
def story():
    story = Story()
    story.node(CPU=4, **{HOSTILE: 1})
    story.add("job.running", JOB, label=HOSTILE)
    spot = story.node("5b" * 8, CPU=2)
    actor = story.actor(HOSTILE, {"CPU": 1}, node_id=spot)
    remaining = [{"entity": "actor", "entity_id": actor, "label": HOSTILE}]
    drain = {"drain_reason": HOSTILE, "deadline": story.now + 90 * 10**9, "remaining": remaining}
    story.add("node.draining", spot, attributes=drain)
    for _ in range(120):
        story.finish("score", 0.5)
    story.finish(HOSTILE, 1)
    story.queued(HOSTILE, "INFEASIBLE", {HOSTILE: 2}, ruled_out={HOSTILE: 2})
    failed = story.run(HOSTILE)
    story.print(HOSTILE, task_id=failed, attempt=0, attributes={"exception.stacktrace": HOSTILE})
    details = {"traceback": HOSTILE, "error_type": HOSTILE}
    story.add(
        "task.failed",
        failed,
        label=HOSTILE,
        attempt=0,
        reason="EXCEPTION",
        message=HOSTILE,
        attributes=details,
    )
    story.add("user.noted", failed, attributes={HOSTILE: HOSTILE})
    return story


def test_users_text_stays_text_on_every_page(story):
    paths = ["/", "/nodes", "/jobs", "/tasks", "/actors", "/events", "/logs", "/timeline", "/list/queue"]
    for entity in ("task", "actor", "node", "job", "queue"):
        paths += [f"/{entity}/{record.entity_id}" for record in story.evidence().records(entity, limit=3)]
    paths += [
        "/usage",
        "/profile",
        "/clusters",
        "/sql",
        f"/tasks?label={HOSTILE}",
        f"/events?label={HOSTILE}",
    ]
    paths += [f"{path}?q={HOSTILE}&sort={HOSTILE}" for path in ("/tasks", "/logs", "/events", "/actors")]
    pages = [render(story, path) for path in paths]
    for page in [
        *pages,
        render(story, f"/find?q={HOSTILE}x", 404),
        render(story, f"/tasks?page={HOSTILE}", 400),
    ]:
        assert not re.search("<script>|<img src=x|<b>", page)
    assert all(HOSTILE in html.unescape(page) for page in pages[1:9])


def test_paging_shows_each_task_once(story):
    seen, url = [], "/tasks?label=score"
    while url:
        page = render(story, url)
        seen += re.findall('href="/task/([0-9a-f]+)"', page)
        url = link(page, "Next")
    assert len(seen) == len(set(seen)) == 120
    assert "101 to 120 of 120" in page


def test_a_queued_task_is_listed_with_its_queues_reason(story):
    page = render(story, "/tasks?state=pending")
    assert "INFEASIBLE" in page
    assert "1 to 1 of 1" in page


def test_a_draining_node_lists_what_is_there_now_and_not_what_was_there_at_first():
    story = Story()
    story.node(CPU=4)
    left, stays = story.run("left"), story.run("stays")
    first = [{"entity": "task", "entity_id": left, "label": "left"}]
    story.add("node.draining", NODE, attributes={"deadline": story.now + 30 * 10**9, "remaining": first})
    story.add("task.finished", left, label="left", attempt=0)
    late = story.actor("Late")
    story.run("elsewhere", node_id=story.node("5b" * 8))
    (node,) = rows(render(story, "/nodes?state=DRAINING"))
    assert node["Drain"].endswith(f"Deadline in 30 s. Still there: Late {late[:8]} stays {stays[:8]}")
    assert [row[0] for row in story.why(NODE).sections[0].rows] == [late, stays]


def die(story, task, label, reason):
    """As an owner records it, which has had no reply and so knows no start."""
    ending = {"label": label, "attempt": 0, "worker_id": task[:16], "reason": reason}
    story.add("task.failed", task, **ending, attributes={"submitted": story.evidence().record(task).started})


def test_attempts_that_died_are_on_the_timeline_and_leave_the_count_of_running_tasks():
    story = Story()
    story.node(CPU=4)
    killed, preempted = story.run("killed"), story.run("preempted")
    story.wait(10)
    die(story, killed, "killed", "WORKER_DIED")
    die(story, preempted, "preempted", "PREEMPTED")
    story.finish("quick", 2, waited=8)
    story.run("slow")
    story.wait(5)
    bars = plots(render(story, "/timeline"))[None]["bars"]
    assert sorted((state, round(end - start)) for _, start, end, _, _, state, *_ in bars) == [
        ("FAILED PREEMPTED", 10), ("FAILED WORKER_DIED", 10), ("FINISHED", 2), ("RUNNING", 5),
    ]  # fmt: skip
    charts = plots(render(story, "/"))
    running, waiting = (charts[f"Tasks {state}"]["lines"][0] for state in ("running", "waiting"))
    assert (running["y"][-1], area(running), area(waiting)) == pytest.approx((1, 27, 8), abs=0.01)
    assert [(row["Waited"], row["Ran"]) for row in rows(render(story, "/tasks?label=quick"))] == [
        ("8.0 s", "2.0 s")
    ]
    assert [row["Ran"] for row in rows(render(story, "/tasks?sort=Ran"))] == [
        "2.0 s",
        "5.0 s",
        "10 s",
        "10 s",
    ]


def test_an_actors_wait_is_apart_from_its_life():
    story = Story()
    actor = story.actor("Cache", alive=False)
    story.wait(7)
    assert [(row["Waited"], row["Ran"]) for row in rows(render(story, "/actors"))] == [
        ("7.0 s", "\N{EN DASH}")
    ]
    story.add("actor.alive", actor, attributes={"version": 3})
    story.wait(3)
    assert [(row["Waited"], row["Ran"]) for row in rows(render(story, "/actors"))] == [("7.0 s", "3.0 s")]


def test_the_timeline_merges_what_it_cannot_tell_apart_and_loses_nothing(story, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_APART", 10)
    whole = plots(render(story, "/timeline?label=score"))[None]
    assert len(whole["bars"]) <= 21
    assert sum(bar[6] for bar in whole["bars"]) == 120
    start = int(whole["origin"]) + 10**8
    (bar,) = plots(render(story, f"/timeline?from={start}&to={start + 10**8}"))[None]["bars"]
    assert "task" in render(story, f"/task/{bar[7]}")


def test_the_timeline_pages_through_workers(monkeypatch):
    monkeypatch.setattr(timeline, "MOST_WORKERS", 2)
    story, url, seen = Story(), "/timeline", []
    tasks = [story.run("each") for _ in range(5)]
    while url:
        page = render(story, url)
        seen += [bar[7] for bar in plots(page)[None]["bars"]]
        url = link(page, "Next workers")
    assert sorted(seen) == sorted(tasks)


def test_logs_are_searched_with_their_tracebacks_and_shown_among_their_own_processs_lines():
    story = Story()
    for number in range(300):
        stack = {"exception.stacktrace": "Traceback\nKeyError: 'Price'"} if number == 10 else {}
        story.print(f"line {number}", "logging", worker_id="a" * 16, attributes=stack)
        story.print("noise", worker_id="b" * 16)
    found = [row["Line"] for row in rows(render(story, "/logs?q=keyerror+price"))]
    assert found == ["line 8", "line 9", "line 10 Traceback KeyError : ' Price '", "line 11", "line 12"]
    assert len(rows(render(story, '/logs?q="line 29"&context=0'))) == 11
    assert rows(render(story, "/logs?sort=Line"))[1]["Line"] == "line 1"
    older = link(render(story, "/logs"), "Older")
    story.print("later")
    assert rows(render(story, older))[1]["Line"] == "line 249"


def test_events_are_searched_and_sorted_over_all_rows(story):
    assert [row["Event"] for row in rows(render(story, "/events?q=user.+onerror"))] == ["user.noted"]
    assert rows(render(story, "/events?sort=Time"))[0]["Event"] == "node.alive"
    assert f"of {story.history().count_events(severity='info')}." in render(
        story, "/events?sort=Event&page=2"
    )


def test_any_table_is_sorted_by_value_and_searched_and_paged_by_its_own_parameters(story):
    cells = [["b", Duration(2e9), "9%"], ["a", None, "10%"], ["Cab", Duration(9e8), "1e-3"]]

    def first_cells(**query):
        view = View(story.evidence(), "/", {f"my-loaves.{name}": value for name, value in query.items()})
        return [
            row[0]
            for row in tables.show(
                Table("My loaves", ["Name", "Took", "Share"], cells, page_size=2), view
            ).rows
        ]

    assert first_cells(sort="Took") == ["Cab", "b"]
    assert first_cells(sort="-Took") == ["b", "Cab"]
    assert first_cells(sort="-Share") == ["a", "b"]
    assert first_cells(sort="Name", page="2") == ["Cab"]
    assert first_cells(q="C 900") == ["Cab"]


def test_a_jobs_work_is_what_the_diff_command_counts(story):
    evidence = story.evidence()
    counted, own = (kind(evidence.record(JOB), evidence).work["score"] for kind in (job.CountedRun, Run))
    assert msgspec.structs.asdict(counted) == pytest.approx(msgspec.structs.asdict(own))


@pytest.mark.parametrize(
    ("url", "status", "said"),
    [
        ("/task/ffff", 404, "has the id or label"),
        ("/nowhere", 404, "no such page"),
        ("/tasks?page=-1", 400, "whole number"),
        ("/tasks?page=99999999", 200, "No task matches"),
        ("/events?since=soon", 400, "soon"),
        ("/events?severity=loud", 400, "loud"),
        ("/?window=x", 400, "not a duration"),
        ("/tasks?q=a+b+c+d+e+f+g+h+i", 400, "at most 8 words"),
        ("/profile?of=nothing", 404, "has the id or label"),
        ("/?from=9&to=1", 200, "Overview"),
        ("/timeline?from=5&to=1", 200, "No task has run"),
    ],
)
def test_a_wrong_address_says_what_is_wrong(story, url, status, said):
    assert said in render(story, url, status)


def test_an_empty_history_has_every_page():
    for path in (
        "/",
        "/nodes",
        "/tasks",
        "/events",
        "/logs",
        "/timeline",
        "/usage",
        "/profile",
        "/logs?q=x",
        "/events?q=x",
    ):
        assert "<h1>" in render(Story(), path)


def test_rates_and_mean_levels_with_a_last_bucket_that_is_cut_short():
    second = 10**9
    period = periods.Period(10 * second, 2 * second, 3, 15 * second)
    opened, closed = (
        pa.array([t and t * second for t in times]) for times in ([1, 11, 12, None], [13, 14, None, 12])
    )
    (level := periods.Level(period)).add(opened, closed)
    (count := periods.Count(period)).add(closed)
    assert [value for _, value in level.points()] == [1.5, 2.5, 1, 1]
    assert [value for _, value in count.per_second()] == [0, 1, 1, 1]


def test_a_long_series_is_thinned_without_losing_a_spike_and_is_whole_when_zoomed(story):
    points = [(x, 1000 if x == 4321 else float("nan") if x == 7 else x % 3) for x in range(20_000)]
    chart = Chart("Loss", [Series("one", points)], x="number")
    (line,) = drawing.plot(chart, View(story.evidence(), "/", {}))["lines"]
    assert (max(line["y"]), line["x"][0], line["x"][-1]) == (1000, 0, 19_999)
    assert len(line["x"]) <= drawing.MOST_POINTS
    (line,) = drawing.plot(chart, View(story.evidence(), "/", {"loss.from": "5.5", "loss.to": "9"}))["lines"]
    assert line["x"] == [5, 6, 8, 9]


def test_an_open_finding_leads_the_overview_and_is_on_its_jobs_page():
    story = Story()
    story.node(CPU=1)
    story.add("job.running", JOB, label="etl.py", job_id=JOB)
    actor, finding_id = story.actor(HOSTILE), story.new_id()
    culprit = {"entity": "actor", "entity_id": actor, "label": HOSTILE}
    details = {"key": "leak", "advice": "Bound the cache.", "affected": [], "number": 1, "since": story.now}
    story.add(
        "finding.opened", finding_id, label=HOSTILE, reason="MEMORY_GROWTH", job_id=JOB, severity="warning",
        message=f"{HOSTILE} keeps growing.", attributes={**details, "culprit": culprit, "evidence": {}},
    )  # fmt: skip
    for path in ("/", f"/job/{JOB}", f"/actor/{actor}"):
        first = render(story, path).partition("<article")[2].partition("</article>")[0]
        assert f"{HOSTILE} keeps growing." in html.unescape(re.sub("</?code>", "`", first))
        assert (f'href="/actor/{actor}"' in first, "Bound the cache." in first, "<script>" in first) == (
            True,
            True,
            False,
        )
    assert "What was checked" in render(story, "/")
    assert "keeps growing" in render(story, f"/finding/{finding_id}")


def test_an_ended_job_is_compared_with_the_last_run_of_its_script():
    story = Story()
    for job_id, script, seconds in (
        ("0b000002", "etl.py", 1),
        ("0b000003", "other.py", 2),
        (JOB, "etl.py", 4),
    ):
        story.add("job.running", job_id, label=script, job_id=job_id, attributes={"pid": 1})
        times = {"submitted": story.now, "started": story.now, "ended": story.now + seconds * 10**9}
        story.wait(seconds)
        ending = {"label": "load", "attempt": 0, "job_id": job_id, "worker_id": "ab" * 8, "attributes": times}
        story.add("task.finished", story.new_id(), **ending)
        story.add("job.succeeded", job_id, label=script, job_id=job_id)
    page = render(story, f"/job/{JOB}")
    (load,) = rows(page, "Difference from the last run")
    assert (load["Ran then"], load["Ran now"], link(page, "The last run")) == (
        "1.0 s",
        "4.0 s",
        "/job/0b000002",
    )
    assert [step["Ran"] for step in rows(page, "Critical path")] == ["4.0 s"]
    assert "No earlier run" in render(story, "/job/0b000002")


def test_output_loses_its_colour_codes_and_shows_other_control_codes():
    story = Story()
    story.print("\x1b[1;31mred\x1b[0m\x07", task_id=story.run("paint"), attempt=0)
    assert [row["Line"] for row in rows(render(story, "/logs"))] == ["red\\x07"]


def test_the_timelines_legend_begins_with_the_label_that_ran_longest():
    story = Story()
    for number in range(20):
        story.finish(f"a{number}", 0.1)
    story.finish("z", 60)
    page = render(story, "/timeline")
    assert plots(page)[None]["legend"][0][0] == "z" and "and 5 more" in page

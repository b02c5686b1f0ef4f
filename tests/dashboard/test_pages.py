import html
import re

import pyarrow as pa
import pytest

from obsray.dashboard import drawing, usage
from obsray.explain.pages.blocks import Chart, Series
from tests.dashboard.rendering import render
from tests.explain.story import JOB, Story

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
    story.print(HOSTILE, task_id=failed, attempt=0)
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
    pages = [render(story, path) for path in [*paths, f"/tasks?label={HOSTILE}", f"/events?label={HOSTILE}"]]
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
        older = re.search('href="([^"]+)">Older<', page)
        url = older and html.unescape(older[1])
    assert len(seen) == len(set(seen)) == 120
    assert "101 to 120 of 120" in page


def test_a_queued_task_is_listed_with_its_queues_reason(story):
    page = render(story, "/tasks?state=pending")
    assert "INFEASIBLE" in page
    assert "1 to 1 of 1" in page


def test_a_draining_node_shows_its_deadline_and_what_holds_it(story):
    page = render(story, "/nodes?state=DRAINING")
    assert "Deadline in 29 s" in page
    assert 'href="/actor/' in page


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
        ("/timeline?from=5&to=1", 200, "No task has run"),
    ],
)
def test_a_wrong_address_says_what_is_wrong(story, url, status, said):
    assert said in render(story, url, status)


def test_an_empty_history_has_every_page():
    for path in ("/", "/nodes", "/tasks", "/events", "/logs", "/timeline"):
        assert "<h1>" in render(Story(), path)


def test_rates_and_mean_concurrency():
    second = 10**9
    buckets = usage.Buckets(10 * second, 2 * second, 3, 16 * second)
    opened, closed = (pa.chunked_array([[t * second for t in times]]) for times in ([1, 11, 12], [13, 14]))
    assert [value for _, value in buckets.mean_open(opened, closed)] == [1.5, 2.5, 1, 1]
    assert [value for _, value in buckets.per_second(opened)] == [0.5, 0.5, 0, 0]


@pytest.mark.parametrize(
    "points",
    [[(1, 5)], [(0, 0), (1, 0)], [(0, -3e-9), (1, float("nan")), (2, 1e-9)], [(0, 1e15), (1, 1e15 + 1)]],
)
def test_any_series_is_drawn_inside_its_frame(points):
    plot = drawing.plot(Chart("", [Series("one", points)], x="number"))
    assert all(0 <= float(number) <= 100 for number in re.findall(r"-?[\d.]+", plot.lines[0].path))
    assert 2 <= len(plot.up) <= 7


def test_a_long_series_is_thinned_without_losing_a_spike():
    points = [(x, 1000 if x == 4321 else x % 3) for x in range(20_000)]
    plot = drawing.plot(Chart("", [Series("one", points)], x="number"))
    assert plot.up[-1].text == "1k"
    assert plot.lines[0].path.count("L") <= drawing.MOST_POINTS

import pytest

from obsray import serve
from obsray.explain.profiles import usage
from tests.dashboard.rendering import area, plots, render, rows
from tests.explain.story import Story
from tests.serve.test_autoscaling import load
from tests.serve.world import World, model


def narrated(cpus=(100,)):
    """A simulated controller, whose real events make the story."""
    world, story = World(cpus), Story()
    clock = [world.now]

    def tell(event):
        story.wait(event.time - clock[0])
        clock[0] = event.time
        story.add(event.name, event.entity_id, **{k: v for k, v in event.fields.items() if v is not None})

    world.on_event = tell
    return world, story


def test_why_this_many_replicas_gives_the_figures_and_the_bound():
    world, story = narrated()
    world.deploy(model(autoscaling_config={"max_replicas": 3, "upscale_delay_s": 4}))
    world.run(2)
    load(world, 8, running=5, queued=6)
    why = story.why(world.state().stored.id)
    assert "Replicas: 3 RUNNING" in why.summary and "from 1 to 3" in why.summary
    assert "11 ongoing requests (6 of them queued" in why.summary and "max_replicas is 3" in why.summary
    assert (why.reason, why.advice) == ("AUTOSCALED", "Raise max_replicas if requests wait too long.")


def test_why_a_replica_is_not_up_tells_a_node_limit_from_a_slow_constructor():
    world, story = narrated()
    world.deploy(model(num_replicas=2, max_replicas_per_node=1))
    world.run(0.5)
    story.wait(90)
    placed, unplaced = sorted(
        (replica for _, replica in world.replicas()), key=lambda replica: not replica.launched
    )
    assert "in its constructor" in story.why(placed.id).summary
    assert "max_replicas_per_node" in story.why(unplaced.id).summary


def test_a_failed_deploy_leads_to_the_exception():
    world, story = narrated()
    world.deploy(model(version="broken"))
    world.run(10)
    why = story.why(world.app.stored.id)
    assert [link.reason for link in why.chain[1:]] == ["REPLICA_STARTUP_FAILED", "EXCEPTION"]
    assert "never came up. Its constructor raised OSError: no weights" in why.chain[-1].summary


def test_the_page_shows_deployments_and_decisions_and_names_stay_text():
    world, story = narrated()
    world.deploy(model(name="<b>Model", num_replicas=2))
    world.run(2)
    html = render(story, "/serve")
    assert "&lt;b&gt;Model" in html and "<b>Model" not in html
    assert "2 of 2" in html and "num_replicas is 2." in html


@pytest.mark.parametrize("canary", [None, serve.Canary(seconds=2)])
def test_a_failed_deploy_is_a_problem_until_a_good_one(canary):
    world, story = narrated()
    world.deploy(model(version="1"))
    world.run(3)
    world.deploy(model(version="2" if canary else "broken"), canary=canary)
    world.run(15)
    (problem, *_) = story.why().problems
    assert ("too few requests" if canary else "no weights") in problem.summary
    world.deploy(model(version="3"))
    world.run(5)
    assert story.why().problems == []
    assert "Version 3 is the current one" in story.why(world.app.stored.id).summary
    html = render(story, f"/application/{world.app.stored.id}")
    assert "version from 1 to 3" in html and "Version 2 was rolled back" in html


def test_a_crash_loop_is_named_even_while_a_replica_is_up():
    world, story = narrated()
    world.deploy(model())
    for _ in range(3):
        world.run(3)
        world.kill(*world.replicas()[0])
    world.run(3)
    (loop,) = world.named("deployment.crash_looping")
    assert {"failures_in_a_row": 3, "signal": "SIGKILL"}.items() <= loop.fields["attributes"].items()
    assert "is healthy" in (summary := story.why(world.state().stored.id).summary) and "crash loop" in summary


def test_the_page_shows_requests_errors_and_latency_by_version(monkeypatch):
    world, story = narrated()
    world.deploy(model())
    world.run(2)
    story.wait(30)

    def point(version, outcome, requests, le=None):
        labels = {"application": "shop", "deployment": "Model", "version": version, "outcome": outcome}
        return usage.Point(story.now - 10**10, labels, requests * 0.02, requests, le, None)

    totals = [point("1", "ok", 100), point("2", "ok", 30), point("2", "error", 10)]
    buckets = [point("1", "ok", 100, 0.025), point("2", "ok", 30, 0.025), point("2", "error", 10, 0.5)]
    monkeypatch.setattr(
        usage, "points", lambda _, name, since: buckets if name.endswith("_bucket") else totals
    )
    page = render(story, "/serve")
    shown = [
        [row[name] for name in ("Version", "Requests", "Error rate", "95% within")]
        for row in rows(page, "Requests")
    ]
    assert shown == [["1", "100", "0.00%", "25 ms"], ["2", "40", "25.00%", "500 ms"]]
    assert list(map(area, plots(page)["Requests a second"]["lines"])) == pytest.approx([100, 40], abs=0.01)

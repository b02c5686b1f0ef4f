"""What `why` and the dashboard make of the reconciler's own reports."""

import pytest

from tests.autoscaler.test_reconciler import World
from tests.dashboard.rendering import render
from tests.explain.story import Story

AUTOSCALER = "a5ca1e0000000001"


@pytest.fixture
def story():
    made = Story()
    kinds = {"cpu": {"resources": {"CPU": 1}, "min_workers": 0, "max_workers": 1}}
    made.add(
        "autoscaler.running",
        AUTOSCALER,
        label="autoscaler",
        attributes={"max_workers": 1, "node_types": kinds},
    )
    return made


def step(world, story):
    before = len(world.reports)
    world.step()
    for report in world.reports[before:]:
        fields = {"reason": report.reason, "message": report.message, "attributes": report.attributes}
        story.add(report.name, AUTOSCALER, label="autoscaler", **fields)
    story.wait(3)


def waiting_task(story, **resources):
    queue = story.new_id()
    task = story.submit("crunch", queue=queue, resources=resources)
    placement = {"version": 1, "resources": resources, "ruled_out": {"no CPU": 1}}
    story.add("queue.waiting", queue, reason="INFEASIBLE", attributes=placement)
    return task


def test_a_waiting_task_follows_the_launch_from_start_to_failure_to_the_limit(story):
    world, task, other = World(most=1), waiting_task(story, CPU=1), waiting_task(story, TPU=1)
    world.want(1)
    step(world, story)
    assert "A node of type cpu has been launching for 3.0 s." in story.why(task).summary
    assert "launching" not in story.why(other).summary

    world.end("m0", note="quota exceeded")
    step(world, story)
    assert "been launching" not in story.why(task).summary
    assert "quota exceeded" in story.why(task).summary
    assert any(problem.root.entity == "autoscaler" for problem in story.why().problems)

    world.now += 10
    step(world, story)
    world.join("m1")
    world.want(2)
    step(world, story)
    answer = story.why(task)
    assert "max_workers is reached" in answer.summary and "Raise max_workers" in answer.advice

    world.want(0)
    step(world, story)
    assert (
        story.why("autoscaler").summary
        == "The autoscaler may run up to 1 worker node. No work is waiting for a new node."
    )


def test_the_page_shows_types_workers_and_decisions(story):
    world = World(most=1)
    world.want(1)
    step(world, story)
    story.add("node.alive", "40de000000000002", attributes={"labels": {"obsray.io/node-type": "cpu"}})
    page = render(story, "/autoscaler")
    assert "1 of 1" in page and "launching 1 node of type cpu for 1 x crunch" in page

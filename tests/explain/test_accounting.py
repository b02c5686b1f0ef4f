"""The sums of `obsray usage`, on made-up histories whose answers are exact."""

import pytest

from obsray.explain.accounting.totals import FIGURES, Totals
from tests.explain.story import JOB, NODE, Story


@pytest.fixture
def story():
    made = Story()
    made.add("job.running", JOB, label="train.py", attributes={"user": "ada"})
    return made


def usage(story, by="label", since=0):
    """Reserved CPU, used CPU and reserved GPU, by key."""
    (totals := Totals(by, since)).add(story.evidence())
    return {row[by]: tuple(row[name] and round(row[name], 2) for name in FIGURES) for row in totals.rows()}


def work(story, task, seconds, cores, calls=1, **more):
    """The raylet's rows while a task runs."""
    for second in range(seconds):
        story.wait(1)
        story.use(
            role="worker", worker_id=task[:16], task_id=task, attempt=0, running=1, calls=calls * (not second),
            seconds=1.0, cpu_seconds=cores, **more,
        )  # fmt: skip


def end(story, task, label, started, name="task.finished", **attributes):
    times = {"submitted": started, "started": started, "ended": story.now}
    story.add(name, task, label=label, attempt=0, worker_id=task[:16], attributes=times | attributes)


def test_tasks_are_charged_for_running_and_each_with_what_it_asked_for(story):
    story.finish("greedy", 10, waited=99, resources={"CPU": 8}, cpu_seconds=10)
    story.finish("mixed", 4, resources={"CPU": 0.25, "GPU": 0.5}, cpu_seconds=1)
    story.finish("mixed", 3, resources={"CPU": 2}, cpu_seconds=2)
    story.finish("parent", 10, resources={"CPU": 1, "GPU": 1}, cpu_seconds=1, blocked_seconds=8)
    story.submit("queued", resources={"CPU": 1})
    story.wait(5)
    assert usage(story) == {"greedy": (80, 10, 0), "mixed": (7, 3, 2), "parent": (2, 1, 10)}
    assert usage(story, "user") == {"ada": (89, 14, 12)}
    assert usage(story, "job") == {JOB: (89, 14, 12)}


def test_an_actor_holds_its_resources_in_each_life_and_its_calls_add_nothing(story):
    actor = story.actor("Model", {"CPU": 2, "GPU": 1}, alive=False)
    story.wait(50)
    story.run("Model.__init__", actor=actor)
    story.wait(3)
    story.add("actor.alive", actor, label="Model", attributes={"version": 2})
    story.add("worker.alive", "aa" * 8)
    story.finish("Model.predict", 7, actor=actor, queue="q", cpu_seconds=6)
    story.use(role="actor", worker_id="aa" * 8, actor_id=actor, seconds=10.0, cpu_seconds=8.0)
    story.add("worker.dead", "aa" * 8, attributes={"actor": actor, "cpu_seconds": 8.5})
    story.add("actor.restarting", actor, label="Model", attributes={"version": 3})
    story.wait(50)
    story.add("actor.alive", actor, label="Model", attributes={"version": 4})
    story.run("Model.predict", actor=actor, queue="q")
    story.wait(5)
    assert usage(story) == {"Model": (30, 8.5, 15)}
    assert usage(story, since=story.now - 2 * 10**9) == {"Model": (4, 0, 2)}


def test_a_group_is_charged_with_what_its_work_leaves_idle_until_a_bundle_is_lost(story):
    group, other = story.new_id(), story.node("40de000000000002")
    story.add(
        "placement_group.pending", group, label="gang", attributes={"bundles": [{"CPU": 4}, {"CPU": 4}]}
    )
    story.wait(50)
    story.add("placement_group.created", group, label="gang", attributes={"bundle_nodes": [NODE, other]})
    story.finish("inside", 10, resources={"CPU": 1}, placement_group=group, cpu_seconds=9)
    story.add("node.dead", other, reason="NODE_DIED")
    story.wait(5)
    story.add("placement_group.removed", group, label="gang")
    story.wait(50)
    assert usage(story) == {"gang": (90, 0, 0), "inside": (10, 9, 0)}
    assert usage(story, "user") == {"ada": (100, 9, 0)}


def test_attempts_that_died_or_still_run_are_measured_by_their_processes(story):
    died = story.run("died", resources={"CPU": 2})
    story.add("worker.alive", died[:16])
    work(story, died, 4, 1.0)
    story.wait(0.5)
    story.add("worker.dead", died[:16], attributes={"task": died, "cpu_seconds": 4.5})
    story.add("task.failed", died, label="died", attempt=0, worker_id=died[:16], reason="WORKER_DIED")
    running = story.run("running", resources={"CPU": 1})
    work(story, running, 6, 0.5)
    story.wait(1)
    story.block(running)
    story.wait(9)
    assert usage(story) == {"died": (9, 4.5, 0), "running": (6, 3, 0)}


def test_children_that_outlive_a_task_are_counted_for_as_long_as_it_ran(story):
    started, task = story.now, story.run("pool", resources={"CPU": 1})
    work(story, task, 5, 3.0, children=3)
    story.wait(0.5)
    end(story, task, "pool", started, cpu_seconds=0.1)
    story.wait(0.5)
    story.use(
        role="worker", worker_id=task[:16], running=0, calls=0, seconds=1.0, cpu_seconds=1.5, children=3
    )
    assert usage(story) == {"pool": (5.5, 16.5, 0)}


def test_work_that_straddles_since_is_charged_with_what_came_after(story):
    story.finish("earlier", 5, resources={"CPU": 1}, cpu_seconds=5)
    started, task = story.now, story.run("slowing", resources={"CPU": 2})
    work(story, task, 10, 2.0)
    since = story.now
    work(story, task, 10, 0.1, calls=0)
    end(story, task, "slowing", started, cpu_seconds=21)
    assert usage(story, since=since) == {"slowing": (20, 1, 0)}
    assert usage(story, since=story.now + 1) == {}


def test_tasks_without_events_are_estimated_and_others_are_not_counted_twice(story):
    for label in ("silent", "x" * 200):
        work(story, story.new_id(), 3, 1.0, label=label[:128], cpus_reserved=2.0)
    story.finish("x" * 200, 3, resources={"CPU": 2}, cpu_seconds=3)
    assert usage(story) == {"silent": (6, 3, 0), "x" * 200: (6, 3, 0)}


def test_a_history_without_measurements_has_reservations_and_nulls():
    story = Story()
    story.add("job.running", JOB, label="old.py")
    started, task = story.now, story.run("parent", resources={"CPU": 1})
    story.wait(3)
    story.block(task)
    story.wait(4)
    story.add("task.unblocked", task, attempt=0)
    story.wait(1)
    end(story, task, "parent", started)
    story.actor("Old", {"CPU": 1})
    story.finish("plain", 2, resources={"CPU": 1})
    assert usage(story) == {"parent": (3, None, 0), "Old": (2, None, 0), "plain": (2, None, 0)}
    assert usage(story, "user") == {None: (7, None, 0)}

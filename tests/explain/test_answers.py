"""Answers for written histories, which a real cluster could not be made to give at will."""

import pytest

from obsray.events import HistoryError
from obsray.explain import wording
from tests.explain.story import JOB, NODE, Story


def links(answer):
    return [(link.entity, link.reason) for link in answer.chain]


def fail(story, task, label, reason, message=None, attempt=0, **fields):
    return story.add(
        "task.failed", task, label=label, attempt=attempt, reason=reason, message=message, **fields
    )


def test_a_wait_for_resources_counts_the_nodes_and_names_the_holders():
    story = Story()
    cache, scorers = (
        story.actor("features", {"CPU": 4}),
        [story.actor("Scorer", {"CPU": 1}) for _ in range(4)],
    )
    holders = [
        {"entity": "actor", "entity_id": each, "label": "Scorer", "resources": {"CPU": 1}} for each in scorers
    ]
    holders.append({"entity": "actor", "entity_id": cache, "label": "features", "resources": {"CPU": 4}})
    task = story.queued(
        "train_fold", "RESOURCES_BUSY", {"CPU": 2}, ruled_out={"draining": 1, "CPU busy": 2}, holders=holders
    )
    story.wait(42)
    answer = story.why("train_fold")
    assert answer.summary == (
        f"Task train_fold ({task[:8]}) has waited 42 s for CPU: 2. Of 3 nodes, 2 have too little CPU "
        "free and 1 is draining. The resources are held by actor features (CPU: 4) and 4 Scorer actors (CPU: 4)."
    )
    assert [link.entity_id for link in answer.chain] == [task, cache]
    assert answer.root.entity_id == task
    assert "num_cpus" in answer.advice


def test_a_wait_with_no_recorded_reason_is_not_guessed_at():
    story = Story()
    answer = story.why(story.submit("fresh", queue="ab" * 8, resources={"GPU": 9}))
    assert answer.reason is None
    assert "The history gives no reason" in answer.summary


def test_a_cleared_wait_is_no_longer_the_reason():
    story = Story()
    task = story.queued("train", "INFEASIBLE", {"GPU": 1})
    story.add("queue.cleared", story.evidence().record(task).attributes["queue"], attributes={"version": 2})
    assert story.why(task).reason is None


def test_a_line_of_thousands_of_tasks_is_followed_to_its_root():
    story = Story()
    root = last = story.queued("root", "INFEASIBLE", {"GPU": 1})
    for _ in range(2000):
        last = story.submit("step", arguments=[last])
    answer = story.why(last)
    assert (answer.root.entity_id, answer.root.reason) == (root, "INFEASIBLE")
    assert len(answer.chain) < 10
    assert "1,996 more tasks" in str(answer)


def test_a_failure_is_followed_through_a_lost_object_to_a_preempted_node():
    story = Story()
    spot = story.node("5b" * 8)
    maker = story.finish("load", 1)
    value = f"{maker}00000001"
    story.add("object.created", value, node_id=spot, attributes={"size": 3 << 20, "task": maker})
    story.add("node.draining", spot, attributes={"drain_reason": "spot reclaimed"})
    story.add("node.dead", spot, reason="PREEMPTED", severity="error")
    story.add("object.lost", value, attributes={"task": maker, "will_rebuild": False})
    argument, task = story.submit("parse"), story.submit("train")
    fail(story, argument, "parse", "DEPENDENCY_FAILED", attributes={"dependency": maker, "object": value})
    fail(story, task, "train", "DEPENDENCY_FAILED", attributes={"dependency": argument})
    story.add("object.freed", value)
    answer = story.why(task)
    assert [link.entity_id for link in answer.chain] == [task, argument, value, spot]
    assert "spot reclaimed" in answer.root.summary
    assert story.why(value).root.entity_id == spot
    (problem,) = story.why().problems
    assert (problem.reason, len(problem.affected)) == ("PREEMPTED", 3)


def test_a_call_is_explained_by_the_death_that_ended_it_although_its_actor_lives_again():
    story = Story()
    actor, worker = story.actor("Counter"), "77" * 8
    call = story.run("Counter.add", actor=actor, worker_id=worker)
    story.add("worker.dead", worker, reason="WORKER_DIED", attributes={"signal": "SIGABRT", "actor": actor})
    story.add("actor.restarting", actor, reason="WORKER_DIED", attributes={"version": 4})
    fail(story, call, "Counter.add", "ACTOR_DIED", attributes={"actor": actor})
    story.add("actor.alive", actor, attributes={"version": 5, "restarts": 1})
    answer = story.why(call)
    assert links(answer) == [("task", "ACTOR_DIED"), ("actor", "WORKER_DIED"), ("worker", "WORKER_DIED")]
    assert "SIGABRT" in answer.root.summary
    assert "restarted 1 time" in story.why(actor).summary


def test_sigkill_alone_is_not_called_out_of_memory():
    story = Story()
    story.add(
        "worker.dead", "77" * 8, reason="WORKER_DIED", attributes={"signal": "SIGKILL", "memory": 9 << 30}
    )
    answer = story.why("77" * 8)
    assert answer.reason == "WORKER_DIED"
    assert "9.0 GiB" in answer.summary
    assert "does not say who" in answer.advice


def test_a_living_node_is_not_blamed_for_a_death_elsewhere():
    story = Story()
    story.node()
    task = story.submit("orphan")
    fail(story, task, "orphan", "NODE_DIED", "some node died", node_id=NODE)
    assert links(story.why(task)) == [("task", "NODE_DIED")]


def test_a_slow_task_has_its_time_split_beside_the_median():
    story = Story()
    for _ in range(9):
        story.finish("score", 1)
    answer = story.why(story.finish("score", 1, waited=30))
    assert (
        "in 31 s. The median of 10 tasks with its label is 1.0 s. It spent 30 s waiting for resources"
        in answer.summary
    )
    assert answer.sections[0].rows == [
        ["waiting for arguments", "0 s", "0 s"],
        ["waiting for resources", "30 s", "1 µs"],
        ["waiting for a worker", "0 s", "0 s"],
        ["running", "1.0 s", "1.0 s"],
    ]
    assert "add a node" in answer.advice
    assert story.why(story.finish("score", 1)).advice.startswith("No problem was found.")


def test_a_label_means_its_failure_even_among_many_successes():
    story = Story()
    failed = story.run("score")
    fail(story, failed, "score", "EXCEPTION", "KeyError: 'x'")
    for _ in range(50):
        story.finish("score", 0)
    assert story.why("score").entity_id == failed


def test_a_label_that_could_begin_an_id_is_a_label():
    story = Story()
    story.add("task.submitted", "add" + "0" * 29, label="other", attempt=0)
    task = story.finish("add", 1)
    assert story.why("add").entity_id == task


def test_names_that_mean_nothing_or_too_much():
    story = Story()
    for task in ("abc1" + "0" * 28, "abc2" + "0" * 28):
        story.add("task.submitted", task, label="twin", attempt=0)
    assert story.why("ABC2").entity_id.startswith("abc2")
    for name, complaint in (
        ("abc", "begins several ids"),
        ("nothing", "has the id or label"),
        (" ", "is needed"),
    ):
        with pytest.raises(HistoryError, match=complaint):
            story.why(name)


def test_the_cluster_report_groups_by_cause_and_puts_the_worst_first():
    story = Story()
    story.add("job.running", JOB)
    story.queued("busy", "RESOURCES_BUSY", {"CPU": 1})
    story.queued("gpu", "INFEASIBLE", {"GPU": 1}, tasks=40)
    for message in ["KeyError: 1", "KeyError: 2", "OSError: 3"]:
        fail(
            story, story.run("parse"), "parse", "EXCEPTION", message, attributes={"error_type": message[:-3]}
        )
    fail(story, story.run("flaky"), "flaky", "WORKER_DIED", severity="warning")

    def found():
        return [(p.severity, p.reason, p.affected[0].number) for p in story.why().problems]

    waits = [("warning", "INFEASIBLE", 40), ("info", "RESOURCES_BUSY", 1)]
    assert found() == [("error", "EXCEPTION", 2), ("error", "EXCEPTION", 1), *waits]
    assert "2 parse tasks failed (reason EXCEPTION)" in str(story.why())
    assert "40 gpu tasks are waiting (reason INFEASIBLE)" in str(story.why())
    story.wait(4000)
    assert found() == waits


def test_the_report_counts_only_what_is_in_a_queue_and_names_no_label_that_they_do_not_share():
    story = Story()
    first = story.queued("resize", "INFEASIBLE", {"GPU": 1})
    queue = story.evidence().record(first).attributes["queue"]
    story.submit("later", queue=queue, arguments=[first])
    assert "Task resize is waiting (reason INFEASIBLE)" in str(story.why())
    story.submit("crop", queue=queue)
    assert "2 tasks are waiting (reason INFEASIBLE)" in str(story.why())


def test_a_state_is_put_into_words_which_a_library_may_give():
    states = ("DEAD", "DRAINING", "DEPLOY_FAILED")
    assert [wording.state(each) for each in states] == ["died", "is draining", "failed to start"]


def test_a_healthy_cluster_says_so():
    story = Story()
    story.finish("fine", 1)
    assert "No problem was found" in str(story.why()) and "Checked: waits" in str(story.why())


def test_causes_that_point_at_each_other_end_the_chain():
    story = Story()
    one, other = story.submit("one"), story.submit("other")
    fail(story, one, "one", "DEPENDENCY_FAILED", attributes={"dependency": other})
    fail(story, other, "other", "DEPENDENCY_FAILED", attributes={"dependency": one})
    assert len(story.why(one).chain) == 2


def test_terminal_controls_in_any_text_are_shown_not_obeyed():
    story, hostile = Story(), "\x1b]0;x\x07\x9b2J\r\u202e"
    task = story.run(f"a{hostile}")
    story.print(hostile, task_id=task, attempt=0)
    fail(story, task, f"a{hostile}", "EXCEPTION", hostile, attributes={"traceback": f"one\n{hostile}"})
    for text in (str(story.why(task)), str(story.why())):
        assert r"\x1b]0;x\x07" in text
        assert not set(text) & set("\x1b\x07\x9b\r\u202e")


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (-1, "0 s"),
        (0.00025, "250 µs"),
        (0.9999, "1.0 s"),
        (42.4, "42 s"),
        (600, "10 min"),
        (9e5, "10.4 days"),
    ],
)
def test_durations(seconds, text):
    assert wording.duration(seconds * 1e9) == text

import threading

import pytest

import obsray
from obsray.util import state
from obsray.util.placement_group import placement_group
from obsray.util.state.exception import ServerUnavailable
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


def states(**equal):
    return [
        task.state for task in state.list_tasks(filters=[(key, "=", value) for key, value in equal.items()])
    ]


def test_lists_are_whole_and_filters_see_every_task():
    obsray.get([obsray.remote(lambda: 1).options(name="Quick").remote() for _ in range(250)])
    running = obsray.remote(lambda: threading.Event().wait()).options(name="slow").remote()
    waiting = obsray.remote(lambda _: 1).options(name="after").remote(running)
    unplaced = obsray.remote(lambda: 1).options(name="gpu", num_gpus=1).remote()
    wait_until(lambda: states(state="running") == ["RUNNING"])
    assert states(name="quick") == ["FINISHED"] * 250
    assert len(state.list_tasks(limit=7)) == 7
    assert {
        task["name"]: task["state"] for task in state.list_tasks(filters=[("state", "!=", "FINISHED")])
    } == {
        "slow": "RUNNING",
        "after": "PENDING_ARGS_AVAIL",
        "gpu": "PENDING_NODE_ASSIGNMENT",
    }
    summary = state.summarize_tasks()["cluster"]
    assert summary["summary"]["Quick"] == {
        "func_or_class_name": "Quick",
        "type": "NORMAL_TASK",
        "state_counts": {"FINISHED": 250},
    }
    assert summary["total_tasks"] == 253
    for each in (waiting, unplaced, running):
        obsray.cancel(each, force=True)
        obsray.wait([each])
    assert (state.get_task(unplaced).state, state.get_task(unplaced).error_type) == (
        "FAILED",
        "TASK_CANCELLED",
    )


def test_a_retried_task_has_its_attempts_errors_and_output():
    def fail():
        print(f"try {obsray.get_runtime_context().get_attempt_number()}")
        raise KeyError("price")

    failed = obsray.remote(fail).options(max_retries=1, retry_exceptions=True).remote()
    obsray.wait([failed])
    first, second = state.get_task(task_id := failed.task_id().hex())
    assert (first.attempt_number, second.attempt_number, second.error_type) == (
        0,
        1,
        "TASK_EXECUTION_EXCEPTION",
    )
    assert "KeyError: 'price'" in second.error_message
    assert second.creation_time_ms <= second.start_time_ms <= second.end_time_ms
    assert state.get_worker(second.worker_id).pid == second.worker_pid
    assert wait_until(lambda: list(state.get_log(task_id=task_id, attempt_number=1))) == ["try 1\n"]


def test_actors():
    @obsray.remote
    class Counter:
        def add(self):
            return 1

    counter = Counter.options(name="tally").remote()
    obsray.get(counter.add.remote())
    (actor,) = state.list_actors(filters=[("class_name", "=", "Counter"), ("is_detached", "=", False)])
    assert (actor.actor_id, actor.name, actor.state) == (counter._actor_id.hex(), "tally", "ALIVE")
    calls = state.list_tasks(filters=[("actor_id", "=", actor.actor_id)])
    assert [call.type for call in calls] == ["ACTOR_CREATION_TASK", "ACTOR_TASK"]
    assert state.summarize_tasks()["cluster"]["total_actor_tasks"] == 1
    obsray.kill(counter)
    wait_until(
        lambda: state.summarize_actors()["cluster"]["summary"]["Counter"]["state_counts"] == {"DEAD": 1}
    )
    assert state.get_actor(actor.actor_id).death_cause["actor_died_error_context"]["reason"] == "RAY_KILL"


def test_nodes_jobs_groups_and_objects():
    context = obsray.get_runtime_context()
    (node,) = state.list_nodes(address=context.gcs_address)
    assert (node.node_id, node.is_head_node, node.resources_total["CPU"]) == (context.get_node_id(), True, 4)
    assert state.get_job(context.get_job_id()).status == "RUNNING"
    assert "node.alive" in [event.custom_fields["name"] for event in state.list_cluster_events()]
    group = placement_group([{"CPU": 1}], name="pair")
    obsray.get(group.ready())
    assert state.get_placement_group(group.id.hex()).bundles[0]["node_id"] == node.node_id
    stored = obsray.put(bytes(1 << 20))
    assert wait_until(lambda: state.get_objects(stored.hex()))[0].object_size >= 1 << 20
    assert state.summarize_objects()["cluster"]["total_objects"] == 1
    assert state.get_actor("0" * 32) is None


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"filters": [("colour", "=", "red")]}, "cannot filter on 'colour'"),
        ({"filters": [("state", ">", "A")]}, "predicate"),
        ({"filters": ("state", "=", "RUNNING")}, "a filter is"),
        ({"limit": 0}, "limit must be positive"),
    ],
)
def test_a_wrong_question_says_what_is_wrong(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        state.list_tasks(**options)


def test_an_unknown_address_without_a_token_is_refused_before_anything_is_sent():
    with pytest.raises(ServerUnavailable, match="OBSRAY_TOKEN"):
        state.list_tasks(address="127.0.0.1:0")

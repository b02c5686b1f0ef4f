"""Events of real programs on one cluster."""

import signal

import psutil
import pytest

import obsray
import obsray.events
from tests.support.programs import cli_json
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


@obsray.remote
def quick(value=None):
    return value


@obsray.remote(num_cpus=0)
def held(gate):
    wait_until(gate.exists, 170)


def running():
    return {
        task.entity_id for task in obsray.events.open_history().records("task", where={"state": "RUNNING"})
    }


def test_fifty_thousand_tasks_are_all_stored_and_do_not_bury_the_few_that_matter(tmp_path):
    @obsray.remote(max_retries=0)
    def broken():
        raise KeyError("early")

    gate = tmp_path / "gate"
    blocked, failed = [held.remote(gate) for _ in range(3)], broken.remote()
    obsray.wait([failed])
    wait_until(lambda: len(running()) == 3)
    assert len(obsray.get([quick.options(name="many").remote() for _ in range(50_000)])) == 50_000

    finished = obsray.events.open_history().event_table(["entity_id"], name="task.finished", label="many")
    assert len(finished) == len(finished["entity_id"].unique()) == 50_000
    listed = cli_json("list", "tasks", "--filter", "state=RUNNING")
    assert sorted(task["entity_id"] for task in listed) == sorted(ref.task_id().hex() for ref in blocked)
    (failure,) = obsray.events.query(name="task.failed", for_id=failed)
    assert (failure.label, failure.reason, failure.attributes["will_retry"]) == ("broken", "EXCEPTION", False)
    gate.touch()
    obsray.get(blocked)
    assert running() == set()


def test_a_task_emits_and_queries_and_the_driver_follows():
    @obsray.remote
    def promote():
        obsray.events.emit("model.promoted", version=7)
        return [event.attributes for event in obsray.events.query(name="user.model.*")]

    followed = obsray.events.follow(name="user.*")
    ref = promote.remote()
    event = next(followed)
    assert (event.name, event.entity_id, event.label) == (
        "user.model.promoted",
        ref.task_id().hex(),
        "promote",
    )
    assert obsray.get(ref) == [{"version": 7}]
    table = obsray.events.sql("select state from tasks where label = 'promote'")
    assert table.to_pydict() == {"state": ["FINISHED"]}


def test_killing_the_aggregator_mid_job_loses_nothing():
    def aggregator():
        return next(p["pid"] for p in cli_json("status")[0]["processes"] if p["role"] == "aggregator")

    victim = psutil.Process(aggregator())
    work = quick.options(name="through")
    refs = [work.remote(index) for index in range(1500)]
    obsray.events.flush()
    refs += [work.remote(index) for index in range(1500, 3000)]
    victim.send_signal(signal.SIGKILL)
    assert obsray.get(refs) == list(range(3000))

    history = obsray.events.open_history()
    assert history.count("task", where={"label": "through"}) == {("FINISHED",): 3000}
    names = history.event_table(["name"], label="through")["name"].to_pylist()
    # A task that is kept waiting, as on a busy machine, has further events.
    assert [names.count(f"task.{step}") for step in ("submitted", "running", "finished")] == [3000] * 3
    report = history.audit()
    assert (report["written"], report["lost"], report["unsealed"]) == (
        report["stored"] + report["pending"],
        0,
        0,
    )
    assert [event.attributes["role"] for event in history.events(name="node.daemon_restarted")] == [
        "aggregator"
    ]

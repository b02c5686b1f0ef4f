import time

import pytest

from obsray.aggregator.ingest.relays import Relays
from obsray.history.journals import JournalReader
from obsray.history.readers.history import History
from obsray.history.store.files import Folder
from obsray.history.writing import recovery
from obsray.history.writing.pipeline import Pipeline
from tests.aggregator.histories import Paper


@pytest.fixture(params=["running on", "restarted each time"])
def paper(request, home):
    """With `look(later, *nodes)`: read the head's journals and these nodes', as if `later` seconds on."""
    paper, state = Paper(home), {}

    def look(later=0, *nodes):
        if request.param != "running on" or not state:
            state.update(pipeline=Pipeline(Folder(paper.folder.history), paper.id), readers={})
        pipeline, readers = state["pipeline"], state["readers"]
        for node in (paper.node_id, *nodes):
            readers.setdefault(node, JournalReader(paper.folder.journals(node)))
        recovery.drain(pipeline, [readers[node] for node in (paper.node_id, *nodes)])
        for moment in (time.monotonic(), time.monotonic() + later):
            pipeline.settle(moment)
            pipeline.maintain(moment)
            pipeline.commit()
        paper.counts = pipeline.counts()
        return History(pipeline.store.snapshot)

    paper.look = look
    yield paper
    paper.crash()


def outcome(history, entity_id):
    (record,) = history.lookup(entity_id)
    return record.state, record.reason, record.inferred


def test_a_dead_workers_tasks_wait_for_the_reason_and_then_point_to_it(paper):
    owner = paper.add_worker()
    running, done, others = (
        owner.task(paper.worker, until="task.running"),
        owner.task(paper.worker),
        paper.task(until="task.running"),
    )
    owner.die()
    assert outcome(paper.look(), running) == ("RUNNING", None, False)
    death = paper.raylet.event("worker.dead", owner.id, reason="WORKER_DIED", message="killed by SIGSEGV")
    history = paper.look()
    assert [outcome(history, task) for task in (running, done, others)] == [
        ("FAILED", "OWNER_DIED", True), ("FINISHED", None, False), ("RUNNING", None, False),
    ]  # fmt: skip
    (ending,) = history.events(name="task.failed")
    assert (ending.caused_by, ending.worker_id, ending.span_id) == (death, paper.worker.id, running[16:])
    assert "SIGSEGV" in ending.message and ending.attributes["started"] <= ending.time
    assert paper.counts["task", "RUNNING"] == 1


def test_a_death_that_nobody_explains_still_closes_its_tasks(paper):
    task = paper.task(until="task.submitted")
    paper.driver.die()
    assert outcome(paper.look(60), task) == ("FAILED", "DRIVER_DIED", True)


@pytest.mark.parametrize(
    ("ending", "reason", "state", "inferred_reason"),
    [
        ("job.failed", "DRIVER_DIED", "FAILED", "DRIVER_DIED"),
        ("job.succeeded", None, "CANCELLED", "JOB_ENDED"),
    ],
)
def test_a_jobs_end_closes_its_tasks_and_queues(paper, ending, reason, state, inferred_reason):
    task = paper.task(until="task.submitted")
    paper.driver.event("queue.waiting", "q1", reason="INFEASIBLE", attributes={"version": 4})
    paper.gcs.event(ending, paper.job_id, job_id=paper.job_id, reason=reason)
    assert outcome(paper.look(60), task)[0] == "PENDING", "its owner may yet write how it ended"
    paper.driver.die()
    history = paper.look()
    assert outcome(history, task) == (state, inferred_reason, True)
    assert outcome(history, "q1")[0] == "CLEARED"


def test_a_cut_off_nodes_late_ending_corrects_the_record_and_counts_once(paper):
    node = paper.add_node()
    owner = paper.add_worker(node)
    task = owner.task(owner, until="task.running")
    paper.look(0, node)
    paper.gcs.event("node.dead", node, node_id=node, reason="HEARTBEAT_LOST")
    assert outcome(paper.look(), task)[0] == "RUNNING"
    history = paper.look(60)
    assert outcome(history, task) == ("FAILED", "NODE_DIED", True)
    assert outcome(history, owner.id) == ("DEAD", "NODE_DIED", True)
    assert [writer["id"] for writer in history.audit()["unsealed_writers"]] == [owner.id]
    assert [gap.reason for gap in history.events(name="telemetry.gap")] == ["UNKNOWN_TAIL"]

    owner.event("task.finished", task, "work", attempt=0, worker_id=owner.id)
    owner.die()
    history = paper.look(60, node)
    assert outcome(history, task) == ("FINISHED", None, False)
    assert history.count("task") == {("FINISHED",): 1}
    assert history.event_table(["corrects"], name="task.finished")["corrects"].to_pylist() == [True]
    assert history.sql("select state from tasks")["state"].to_pylist() == ["FINISHED"]
    assert history.audit()["unsealed"] == 0


def test_a_start_that_is_read_after_its_ending_reopens_nothing(paper):
    node = paper.add_node()
    far = paper.add_worker(node)
    task = paper.driver.task(far)
    paper.look()
    paper.look(0, node)
    history = paper.look(60, node)
    assert outcome(history, task) == ("FINISHED", None, False)
    assert ("task", "RUNNING") not in paper.counts
    assert list(history.records("task", open=True)) == []


def test_a_task_whose_owners_journal_is_gone_ends_with_its_worker(paper):
    task = paper.add_worker(paper.add_node()).task(paper.worker, until="task.running")
    assert outcome(paper.look(60), task)[0] == "RUNNING"
    paper.worker.die()
    assert outcome(paper.look(60), task) == ("FAILED", "OWNER_DIED", True)


def test_a_crash_closes_everything_at_the_last_sign_of_life(home):
    paper = Paper(home)
    paper.gcs.event("actor.alive", "ac" * 16, "Cache", attributes={"version": 2})
    paper.task(until="task.running")
    crashed = time.time_ns()
    history = paper.crash().history()
    records = list(history.merged())
    assert {(r.entity, r.state) for r in records} == {
        ("node", "DEAD"), ("job", "FAILED"), ("worker", "DEAD"), ("actor", "DEAD"), ("task", "FAILED"),
    }  # fmt: skip
    assert all(r.reason == "CLUSTER_LOST" and r.inferred and r.ended < crashed for r in records)
    assert "incomplete" in history.notes[0]


def test_a_query_waits_for_each_live_relay_but_not_for_a_silent_one():
    relays = Relays(10)
    relays.heard("a", 10, False, now=0)
    relays.heard("b", 10, False, now=0)
    wanted = relays.next_round()
    assert sorted(relays.awaited(["a", "b", "new"], wanted, now=1)) == ["a", "b", "new"]
    relays.heard("a", wanted, False, now=2)
    assert relays.awaited(["a", "b", "new"], wanted, now=6) == ["new"]
    assert relays.awaited(["a", "b", "new"], wanted, now=60) == []

"""The aggregator and the relay as real processes, on journals that the test writes."""

import resource
import shutil
import signal
import threading
import urllib.error
import urllib.request

import grpc
import msgspec
import pytest

from obsray.aggregator.ingest.relay import Relay
from obsray.base import daemon
from obsray.base.layout import ClusterFolder
from obsray.history import liveness
from obsray.history.model import HistoryError
from obsray.history.readers import remote
from obsray.history.readers.history import History
from obsray.wire import rpc
from obsray.wire.protos import events_pb2, events_pb2_grpc
from tests.aggregator.histories import Paper
from tests.support.waiting import wait_until

SLOW_READING = """
import time
from obsray.history.journals import JournalReader

def poll(self, thorough, poll=JournalReader.poll):
    time.sleep(0.5 * self.behind)
    return poll(self, thorough)

JournalReader.poll = poll
"""


@pytest.fixture
def paper(home):
    paper = Paper(home)
    yield paper
    paper.crash()


def finished(history):
    return [event.entity_id for event in history.events(name="task.finished")]


def far_node(paper, machine):
    """A worker on a node that shares no folder with the head."""
    node, here = paper.add_node(), paper.folder
    paper.folder = folder = ClusterFolder(machine / paper.id)
    worker = paper.add_worker(node)
    paper.folder = here
    return worker, folder


def test_an_aggregator_that_starts_late_stores_every_event_with_its_own_time(paper):
    paper.announce()
    tasks, written = [paper.task() for _ in range(100)], paper.now()
    report = History.open(paper.folder, catch_up=False).audit()
    assert (report["stored"], report["pending"], report["written"]) == (0, 303, 303)

    starter = threading.Timer(0.3, paper.start_daemon)
    starter.start()
    history = paper.history()
    starter.join()
    assert finished(history) == tasks
    assert history.live and all(event.time < written and not event.inferred for event in history.events())


def test_a_relay_and_its_aggregator_are_both_killed_and_nothing_is_lost_or_repeated(paper, tmp_path):
    worker, folder = far_node(paper, tmp_path)
    aggregator, relay, tasks = paper.start_daemon(), paper.start_daemon("relay", worker.node_id, folder), []

    def work(count):
        tasks.extend(worker.task(worker) for _ in range(count))

    work(500)
    assert finished(paper.history()) == tasks, "a query waits for other nodes"
    work(3000)
    aggregator.kill()
    aggregator.wait()
    work(500)
    relay.kill()
    relay.wait()
    paper.start_daemon()
    relay = paper.start_daemon("relay", worker.node_id, folder)
    work(500)
    worker.die()
    relay.terminate()
    assert relay.wait(60) == 0
    assert list(folder.journals(worker.node_id).iterdir()) == []
    history = paper.shut_down().history()
    assert finished(history) == tasks
    report = history.audit()
    assert (report["written"], report["lost"], report["unsealed"]) == (report["stored"], 0, 0)


def test_a_node_that_was_declared_dead_still_has_its_events_taken(paper, tmp_path):
    worker, folder = far_node(paper, tmp_path)
    task = worker.task(worker, until="task.running")
    paper.start_daemon()
    relay = paper.start_daemon("relay", worker.node_id, folder)
    wait_until(lambda: paper.history().lookup(task))
    relay.send_signal(signal.SIGSTOP)
    worker.event("task.finished", task, "work", attempt=0)
    paper.gcs.event("node.dead", worker.node_id, node_id=worker.node_id, reason="HEARTBEAT_LOST")
    wait_until(lambda: paper.history().lookup(task)[0].reason == "NODE_DIED")
    relay.send_signal(signal.SIGCONT)
    wait_until(lambda: paper.history().lookup(task)[0].state == "FINISHED")
    assert paper.history().lookup(worker.node_id)[0].state == "DEAD"


@pytest.mark.parametrize("is_far", [True, False])
def test_nothing_is_inferred_while_a_dead_nodes_backlog_is_still_arriving(paper, tmp_path, is_far):
    owner, folder = far_node(paper, tmp_path if is_far else paper.folder.history.parent)
    tasks = [owner.task(paper.worker, until="task.running") for _ in range(10)]
    for number in range(120):
        owner.event("app.filler", None, message=f"{number:x>50000}")
    for task in tasks:
        owner.event("task.finished", task, "work", attempt=0)
    owner.journal.close()
    paper.gcs.event("node.dead", owner.node_id, node_id=owner.node_id, reason="SHUTDOWN")
    (tmp_path / "sitecustomize.py").write_text(SLOW_READING)
    env = {"PYTHONPATH": str(tmp_path)}
    paper.start_daemon(env=None if is_far else env)
    if is_far:
        paper.start_daemon("relay", owner.node_id, folder, env)
    wait_until(lambda: finished(paper.history()) == tasks, 60)
    assert not [event for event in paper.history().events(entity="task") if event.inferred]


@pytest.mark.parametrize("declared_dead_first", [False, True])
def test_a_node_that_has_shipped_everything_and_left_takes_no_room_in_the_manifest(
    paper, tmp_path, declared_dead_first
):
    worker, folder = far_node(paper, tmp_path)
    task = worker.task(worker)
    paper.start_daemon()
    relay = paper.start_daemon("relay", worker.node_id, folder)
    assert worker.id in paper.history().snapshot.manifest.sequences.writers
    if declared_dead_first:
        paper.gcs.event("node.dead", worker.node_id, node_id=worker.node_id, reason="DRAINED")
        assert paper.history().lookup(worker.node_id)[0].state == "DEAD"
    worker.die()
    relay.terminate()
    assert relay.wait(60) == 0
    later = paper.task()
    history = paper.history()
    assert worker.id not in history.snapshot.manifest.sequences.writers
    assert finished(history) == [task, later]


def test_journals_that_could_not_be_shipped_are_kept_and_can_be_added_by_hand(paper, tmp_path, monkeypatch):
    monkeypatch.setattr("obsray.aggregator.ingest.relay._LAST_SECONDS", 0.3)
    worker, folder = far_node(paper, tmp_path)
    task, journals = worker.task(worker), folder.journals(worker.node_id)
    paper.announce()
    assert finished(paper.shut_down().history()) == []
    relay = Relay(journals, paper.id, worker.node_id, lambda: paper.head.aggregator_address, paper.token)
    assert not relay.run(should_stop=lambda: True, is_read_directly=lambda: False)
    shutil.copytree(journals, paper.folder.journals(worker.node_id))
    assert finished(paper.history()) == [task]


def test_a_store_that_cannot_grow_stops_nothing_and_catches_up_afterwards(paper):
    aggregator = paper.start_daemon()
    tasks = [paper.task()]
    assert liveness.catch_up(paper.folder)
    resource.prlimit(aggregator.pid, resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    tasks += [paper.task() for _ in range(200)]
    history = paper.history()
    assert finished(history) == tasks[:1]
    assert "its disk is full" in history.notes[0] and history.audit()["pending"] == 600
    resource.prlimit(aggregator.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert finished(paper.history()) == tasks

    resource.prlimit(aggregator.pid, resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    tasks.append(paper.task())
    paper.shut_down()
    assert "could not store all" in (paper.folder.node(paper.node_id) / daemon.EXIT_NOTE).read_text()
    history = paper.history()
    assert (finished(history), history.notes) == (tasks, [])


def test_follow_has_no_gap_or_repeat_through_a_restart_and_ends_with_the_cluster(paper):
    aggregator = paper.start_daemon(env={"OBSRAY_HISTORY_SIZE": "1MiB"})
    history, seen = paper.history(), []
    follower = threading.Thread(target=lambda: seen.extend(e.cursor for e in history.follow(after=1)))
    follower.start()
    for round in range(6):
        for _ in range(150):
            paper.task()
        if round == 3:
            aggregator.kill()
            aggregator.wait()
            paper.start_daemon(env={"OBSRAY_HISTORY_SIZE": "1MiB"})
        liveness.catch_up(paper.folder)
    paper.shut_down()
    follower.join(60)
    assert not follower.is_alive()
    assert seen == list(range(2, paper.history().cursor + 1))


def test_another_machine_reads_the_same_by_http_and_by_grpc_but_only_with_the_token(paper):
    paper.start_daemon(env={"OBSRAY_HISTORY_SIZE": "1MiB"})
    for _ in range(400):
        paper.task()
    liveness.catch_up(paper.folder)
    base = paper.head.dashboard_url
    assert urllib.request.urlopen(f"{base}/healthz", timeout=60).read() == b"ok\n"
    assert b"obsray_events_lost_total" in urllib.request.urlopen(paper.head.metrics_url, timeout=60).read()

    for head in (paper.head, msgspec.structs.replace(paper.head, metrics_url=None)):
        paper.worker.log("hello", task_id=(task := paper.task(until="task.running")))
        far = History.open(store := remote.connect(head, paper.token))
        near = paper.history()
        assert list(far.events()) == list(near.events())
        assert far.lookup(task)[0].state == "RUNNING" and next(far.logs(for_id=task)).body == "hello"
        assert far.sql("select count(*) from tasks") == near.sql("select count(*) from tasks")
        assert far.audit()["stored"] == near.cursor
        with pytest.raises(FileNotFoundError):
            store.read(f"../.private/{paper.id}/token")
        with pytest.raises(HistoryError, match="refused the token"):
            History.open(remote.connect(head, "wrong"))

    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{base}/api/history/read?name=manifest.json&start=0&end=9", timeout=60)
    with rpc.channel(paper.head.aggregator_address) as channel, pytest.raises(grpc.RpcError) as refusal:
        events_pb2_grpc.AggregatorStub(channel).Ship(events_pb2.Shipment(node_id="x"), 60)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED

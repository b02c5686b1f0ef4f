import ctypes
import os
import signal
import sys
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest

import obsray
from obsray import exceptions
from obsray.base import current
from obsray.cluster_utils import Cluster
from obsray.experimental.internal_kv import _internal_kv_get, _internal_kv_put
from obsray.runtime.node import launch
from obsray.runtime.objects.orphans import Orphans
from obsray.util import placement_group, placement_group_table, remove_placement_group
from obsray.wire.endpoint import CALLS, Endpoint
from obsray.wire.gcs_client import GcsClient
from obsray.wire.loop import Loop
from obsray.wire.messages.calls import Introduce
from obsray.wire.messages.control import ClusterState, GetClusterState
from tests.support.clusters import drain, here, life_of, on
from tests.support.programs import cli_json, run_cli
from tests.support.runtime import Gate, events, events_of
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def shared(module_home):
    made = Cluster(initialize_head=True, connect=True, head_node_args={"num_cpus": 2})
    yield made
    made.shutdown()


@pytest.fixture
def node(shared):
    added = shared.add_node(num_cpus=2, resources={"far": 4})
    yield added
    shared.remove_node(added)


@obsray.remote
def held(gate):
    gate.wait()
    return here()


@obsray.remote
class Resident:
    def call(self, function, *args):
        return function(*args)


def test_tasks_retry_and_actors_restart_when_their_node_dies(shared, node, tmp_path):
    gate, there = Gate(tmp_path), {"scheduling_strategy": on(node, soft=True)}
    retried, doomed = held.options(**there).remote(gate), held.options(max_retries=0, **there).remote(gate)
    actor = Resident.options(max_restarts=1, max_task_retries=1, **there).remote()
    (owned_there,) = obsray.get(actor.call.remote(lambda: [obsray.put(np.ones(100_000))]))
    gate.reached(2)
    shared.remove_node(node, allow_graceful=False)
    gate.open()
    assert obsray.get([retried, actor.call.remote(here)]) == [shared.head_node.node_id] * 2
    with pytest.raises(exceptions.NodeDiedError, match="raylet was killed by SIGKILL"):
        obsray.get(doomed)
    with pytest.raises(exceptions.OwnerDiedError):
        obsray.get(owned_there)
    (failed,) = events_of(doomed, "task.failed")
    assert (failed.reason, failed.caused_by) == ("NODE_DIED", life_of(node)[-1].id)


def test_lost_objects_are_rebuilt_or_say_why_not(shared, node, tmp_path):
    @obsray.remote(scheduling_strategy=on(node, soft=True))
    def grow(array=0):
        return np.ones(100_000) + array

    @obsray.remote(scheduling_strategy=on(node, soft=True))
    def stream():
        yield from (np.full(100_000, number) for number in range(3))

    chain = grow.remote(grow.remote(grow.remote()))
    borrowed, items = grow.remote(), list(stream.remote())
    unrepeatable, from_put = grow.options(max_retries=0).remote(), grow.remote(obsray.put(np.ones(100_000)))
    by_value = grow.remote(np.ones(100_000))
    obsray.wait([chain, borrowed, unrepeatable, from_put, by_value], num_returns=5)
    shared.remove_node(node, allow_graceful=False)
    assert obsray.get(chain)[0] == 3
    assert obsray.get(by_value)[0] == 2
    assert [int(each[0]) for each in obsray.get(items[1:])] == [1, 2]
    assert obsray.get(obsray.remote(lambda refs: obsray.get(refs[0])[0]).remote([borrowed])) == 1
    with pytest.raises(exceptions.ObjectReconstructionFailedError, match="may not be retried"):
        obsray.get(unrepeatable)
    with pytest.raises(exceptions.ObjectReconstructionFailedError, match="came from `put`"):
        obsray.get(from_put)
    story = [event.name for event in events("object.*") if event.entity_id == chain.hex()]
    assert {"object.lost", "object.reconstructed"} <= set(story)


def test_a_copy_is_freed_though_its_maker_died_with_the_news(shared, node):
    reader, head = shared.add_node(num_cpus=1), shared.head_node
    made = obsray.remote(scheduling_strategy=on(node))(lambda: np.ones(100_000)).remote()
    assert obsray.get(obsray.remote(scheduling_strategy=on(reader))(lambda x: len(x)).remote(made)) == 100_000
    os.kill(node.pid_of("raylet"), signal.SIGSTOP)
    marker = obsray.put(np.ones(100_000))
    marker_id = marker.hex()
    del made, marker
    wait_until(lambda: any(event.entity_id == marker_id for event in events("object.freed")))
    shared.remove_node(node, allow_graceful=False)
    assert life_of(node)[-1].name == "node.dead"

    def reader_holds_nothing():
        statuses = gcs.call(GetClusterState(), ClusterState).nodes
        return next(each for each in statuses if each.view.node_id == reader.node_id).idle_seconds > 2

    with GcsClient(head.address, head.folder.token(), 60) as gcs:
        wait_until(reader_holds_nothing)
    shared.remove_node(reader)


def test_a_dead_owners_objects_are_freed_on_other_nodes_even_while_the_gcs_is_stopped(shared, node):
    make = obsray.remote(scheduling_strategy=on(shared.head_node))(lambda: np.ones(100_000))

    def own_one():
        ref = make.remote()
        obsray.wait([ref])
        return os.getpid(), [ref]

    owner = Resident.options(scheduling_strategy=on(node)).remote()
    pid, (ref,) = obsray.get(owner.call.remote(own_one))
    gcs = shared.head_node.pid_of("gcs")
    os.kill(gcs, signal.SIGSTOP)
    try:
        os.kill(pid, signal.SIGKILL)
        (freed,) = wait_until(lambda: [e for e in events("object.freed") if e.entity_id == ref.hex()])
    finally:
        os.kill(gcs, signal.SIGCONT)
    assert freed.reason == "OWNER_DIED"


def test_a_group_is_placed_again_after_losing_a_node(shared, node):
    group = placement_group([{"CPU": 1}, {"far": 1}])
    assert group.wait(60)
    before = placement_group_table(group)["bundles_to_node_id"]
    shared.remove_node(node, allow_graceful=False)
    wait_until(lambda: placement_group_table(group)["state"] == "RESCHEDULING")
    other = shared.add_node(resources={"far": 1})
    assert group.wait(60)
    after = placement_group_table(group)["bundles_to_node_id"]
    assert after[1] == other.node_id
    assert before[0] in (after[0], node.node_id)
    remove_placement_group(group)
    shared.remove_node(other)


def test_a_silent_node_is_declared_dead_and_stays_dead(shared, node):
    os.kill(node.pid_of("raylet"), signal.SIGSTOP)
    wait_until(lambda: life_of(node)[-1].name == "node.dead")
    os.kill(node.pid_of("raylet"), signal.SIGCONT)
    assert launch.wait_for_node(node.info, 60)
    assert [(event.name, event.reason) for event in life_of(node)] == [
        ("node.alive", None),
        ("node.dead", "HEARTBEAT_LOST"),
    ]


def test_a_process_that_outlives_its_node_can_start_nothing_on_the_others(shared, node):
    resident = Resident.options(scheduling_strategy=on(shared.head_node)).remote()
    actor = obsray.get(resident.call.remote(lambda: current.session.address))
    dead = node.node_id
    os.kill(node.pid_of("raylet"), signal.SIGKILL)
    wait_until(
        lambda: obsray.get(resident.call.remote(lambda: dead in current.session.owner.peers.dead_nodes))
    )
    zombie, loop = f"zombie@{node.node_id}@127.0.0.1:1", Loop()
    endpoint = Endpoint(loop, shared.head_node.folder.token(), "zombie", node.node_id)
    for_leases, for_calls = (
        endpoint.connect(shared.head_node.info.raylet_address),
        endpoint.connect(actor, CALLS),
    )
    for_leases.send(msgspec.structs.replace(current.session.hello, address=zombie))
    for_calls.send(Introduce(zombie))
    loop.every(0.01, lambda: None)
    wait_until(lambda: loop.step() or (for_leases.closed and for_calls.closed), 10)
    loop.close()


def test_an_object_that_is_stored_after_its_owners_node_died_is_freed():
    store = Mock(copies={"late": Mock(owner="owner@dead@host:1")})
    Orphans(store, Mock(node_id="here", is_dead=lambda node_id: node_id == "dead")).sweep()
    store.owner_gone.assert_called_once_with(node_id="dead")


def test_the_gcs_comes_back_with_everything(shared, node, tmp_path):
    gate, group = Gate(tmp_path), placement_group([{"far": 1}], name="group")
    actor = Resident.options(name="named", scheduling_strategy=on(node)).remote()
    assert group.wait(60)
    _internal_kv_put("key", "value")
    running = actor.call.remote(gate.wait)
    gate.reached()
    os.kill(shared.head_node.pid_of("gcs"), signal.SIGKILL)
    during = Resident.remote()
    gate.open()
    obsray.get([running, during.call.remote(here)])
    assert obsray.get(obsray.get_actor("named").call.remote(here)) == node.node_id
    assert obsray.util.get_placement_group("group") == group
    assert _internal_kv_get("key") == b"value"
    assert [job["state"] for job in cli_json("list", "jobs")] == ["RUNNING"]
    assert events("node.daemon_restarted")[-1].attributes == {"role": "gcs", "signal": "SIGKILL"}
    assert [event.name for event in life_of(node)] == ["node.alive"]
    remove_placement_group(group)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (lambda: os._exit(3), {"exit_code": 3}),
        (lambda: ctypes.string_at(0), {"signal": "SIGSEGV"}),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), {"signal": "SIGKILL"}),
    ],
)
def test_a_worker_death_is_told_as_it_was(shared, ending, expected):
    ref = obsray.remote(max_retries=0)(lambda: (print("last words", file=sys.stderr), ending())).remote()
    with pytest.raises(exceptions.WorkerCrashedError):
        obsray.get(ref)
    (failed,) = events_of(ref, "task.failed")
    (death,) = [event for event in events("worker.dead") if event.id == failed.caused_by]
    assert (death.reason, death.severity) == ("WORKER_DIED", "error")
    assert death.attributes.items() >= {**expected, "task": ref.task_id().hex()}.items()
    assert "last words" in death.attributes["stderr"]
    assert death.attributes["memory"] > 0


def test_only_anonymous_memory_gets_a_worker_killed_and_a_retriable_one_first(shared, tmp_path, monkeypatch):
    def use(anonymous, cache):
        (tmp_path / "stat").write_text(f"anon {anonymous}\ninactive_file {cache}\nactive_file 0\n")
        (tmp_path / "stat").replace(tmp_path / "memory.stat")

    limit = 1 << 30
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.current").write_text(f"{limit - 1000}\n")
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    use(limit // 10, limit * 9 // 10)
    monkeypatch.setenv("OBSRAY_CGROUP_ROOT", str(tmp_path))
    node = shared.add_node(num_cpus=None)
    seen = next(each for each in obsray.nodes() if each["NodeID"] == node.node_id)["Resources"]
    assert (seen["CPU"], seen["memory"] + seen["object_store_memory"]) == (1, limit)
    gate, there = Gate(tmp_path), held.options(scheduling_strategy=on(node), num_cpus=0.5)
    retriable = there.options(max_retries=1).remote(gate)
    gate.reached()
    precious = there.options(max_retries=0).remote(gate)
    gate.reached(2)
    wait_until(lambda: events_of(precious, "task.running"))
    assert not events_of(retriable, "task.failed")
    use(limit, 0)
    with pytest.raises(exceptions.OutOfMemoryError, match=r"of 1\.0 GiB"):
        obsray.get(precious)
    use(limit // 10, limit * 9 // 10)
    first, *_ = wait_until(
        lambda: [event for event in events("worker.dead") if event.reason == "OUT_OF_MEMORY"]
    )
    assert (first.attributes["task"], first.attributes["memory_limit"]) == (retriable.task_id().hex(), limit)
    assert len(first.attributes["largest"]) == 2
    shared.remove_node(node)


def test_a_drain_under_load_fails_no_task_and_loses_no_object(shared, node, tmp_path):
    gate = Gate(tmp_path)
    there = {"scheduling_strategy": on(node, soft=True), "max_retries": 0}
    stored = [obsray.remote(lambda n: np.full(400_000, n)).options(**there).remote(n) for n in range(5)]
    obsray.wait(stored, num_returns=5)
    running = held.options(**there).remote(gate)
    gate.reached()
    load = [obsray.remote(max_retries=0)(lambda n: n).remote(n) for n in range(500)]
    run_cli("drain", node.node_id[:6].upper(), "--reason", "maintenance", "--deadline", "2m")
    assert obsray.get(obsray.remote(here).options(**there).remote()) == shared.head_node.node_id
    gate.open()
    assert launch.wait_for_node(node.info, 60)
    assert obsray.get(running) == node.node_id
    assert obsray.get(load) == list(range(500))
    assert [int(array[-1]) for array in obsray.get(stored)] == list(range(5))
    _, draining, dead = life_of(node)
    assert draining.attributes["drain_reason"] == "maintenance"
    assert running.task_id().hex() in [each["entity_id"] for each in draining.attributes["remaining"]]
    assert (dead.reason, dead.severity) == ("DRAINED", "info")
    assert not [event for event in events(severity="error") if event.node_id == node.node_id]


def test_the_deadline_preempts_without_spending_retries(shared, node, tmp_path):
    gate, there = Gate(tmp_path), {"scheduling_strategy": on(node, soft=True)}
    actor = Resident.options(max_restarts=1, max_task_retries=-1, **there).remote()

    @obsray.remote(max_retries=1, **there)
    def crash_on_the_second_run():
        gate.wait()
        return len(gate.arrivals()) > 2 or os._exit(1)

    ref = crash_on_the_second_run.remote()
    gate.reached()
    assert obsray.get(actor.call.remote(here)) == node.node_id
    drain(node, deadline=3600)
    drain(node, deadline=0.2)
    assert launch.wait_for_node(node.info, 60)
    gate.open()
    assert obsray.get(ref)
    assert [event.reason for event in events_of(ref, "task.failed")] == ["PREEMPTED", "WORKER_DIED"]
    assert obsray.get(actor.call.remote(here)) == shared.head_node.node_id
    obsray.kill(actor, no_restart=False)
    assert obsray.get(actor.call.remote(here))
    dead = life_of(node)[-1]
    assert dead.reason == "PREEMPTED"
    assert actor._actor_id.hex() in [each["entity_id"] for each in dead.attributes["remaining"]]


def test_a_signal_a_drain_and_a_death_notice_together_make_one_ending(shared, node):
    from obsray.wire.gcs_client import GcsClient
    from obsray.wire.messages.base import Failure
    from obsray.wire.messages.cluster import Leave

    raylet = node.pid_of("raylet")
    os.kill(raylet, signal.SIGSTOP)
    launch.signal_node(node.info, signal.SIGTERM)
    drain(node)
    with GcsClient(node.address, node.folder.token(), 60) as gcs:
        gcs.call(Leave(node.node_id, Failure("NODE_DIED", "told so")))
    os.kill(raylet, signal.SIGCONT)
    assert os.waitpid(node.info.supervisor_pid, 0)[1] == 0
    assert [event.name for event in life_of(node)] == ["node.alive", "node.draining", "node.dead"]


def test_sigterm_is_a_drain_and_the_head_refuses_one(shared, node):
    launch.signal_node(node.info, signal.SIGTERM)
    assert launch.wait_for_node(node.info, 60)
    assert [event.reason for event in life_of(node)] == [None, None, "DRAINED"]
    refused = run_cli("drain", shared.head_node.node_id, check=False)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
    assert "the head cannot be drained" in refused.stderr

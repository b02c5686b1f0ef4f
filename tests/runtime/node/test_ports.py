"""A node's range of ports, as a firewall would see it."""

import contextlib
import os
import socket
import threading
import time
import urllib.request

import psutil
import pytest

import obsray
from obsray import serve
from obsray.autoscaler import config, machines
from obsray.runtime.node.options import NodeStartError
from obsray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from obsray.wire.ports import NoFreePort, Ports
from tests.support import leaks
from tests.support.ports import free_ports
from tests.support.waiting import wait_until


@obsray.remote(num_cpus=0)
class Occupant:
    def ready(self):
        return True


def listening():
    ports = set()
    for process in {*leaks.marked_processes(os.environ[leaks.MARK]), psutil.Process()}:
        with contextlib.suppress(psutil.NoSuchProcess):
            ports |= {each.laddr.port for each in process.net_connections("tcp") if each.status == "LISTEN"}
    return ports


def head_with(cluster, count, **options):
    first = free_ports(count)
    cluster.add_node(min_worker_port=first, max_worker_port=first + count - 1, **options)
    return range(first, first + count)


def test_every_listener_but_the_heads_two_is_in_the_range(cluster):
    before = listening()
    allowed = head_with(cluster, 40, num_cpus=2)
    cluster.add_node(resources={"far": 2})
    cluster.connect()
    far = Occupant.options(resources={"far": 1}).remote()
    obsray.get(far.ready.remote())
    stopped = obsray.remote(lambda: breakpoint()).options(resources={"far": 1}).remote()
    wait_until(lambda: list(obsray.events.query(name="breakpoint.waiting")))
    serve.start(http_options={"port": 0})
    serve.run(serve.deployment(name="hello", ray_actor_options={"num_cpus": 0})(lambda: "hello").bind())
    head = cluster.head_node.info.head
    urllib.request.urlopen(head.metrics_url).close()

    ports = listening() - before
    own = {int(head.address.rpartition(":")[2]), int(head.dashboard_url.rpartition(":")[2])}
    assert ports - set(allowed) == own
    # The aggregator, two raylets, the driver, an actor, a worker and its debugger, and five of Serve's.
    assert len(ports - own) >= 12
    obsray.cancel(stopped, force=True)


def test_tasks_take_turns_at_a_port_and_what_can_never_have_one_fails(cluster, tmp_path):
    allowed = head_with(cluster, 4, num_cpus=4)  # The aggregator, the raylet, the driver and one worker.
    cluster.connect()
    gate = tmp_path / "gate"
    first = obsray.remote(lambda: wait_until(gate.exists)).remote()
    wait_until(lambda: obsray.why(first).state == "RUNNING")
    occupant = Occupant.remote()
    wait_until(lambda: list(obsray.events.query(name="actor.pending")))
    wait_until(lambda: f"from {allowed[0]} to {allowed[-1]}" in str(obsray.why(occupant)))
    gate.touch()
    assert obsray.get(occupant.ready.remote(), timeout=60)

    task, actor = obsray.remote(lambda: 1).remote(), Occupant.remote()
    with pytest.raises(obsray.exceptions.TaskUnschedulableError, match=r"OUT_OF_PORTS.*--max-worker-port"):
        obsray.get(task, timeout=60)
    with pytest.raises(obsray.exceptions.ActorUnschedulableError, match="OUT_OF_PORTS"):
        obsray.get(actor.ready.remote(), timeout=60)
    with pytest.raises(NodeStartError, match="too few ports"):
        cluster.add_node()

    obsray.kill(occupant)
    double = obsray.remote(lambda number: 2 * number)
    assert obsray.get([double.remote(n) for n in range(50)], timeout=60) == list(range(0, 100, 2))


def test_a_task_is_not_forgotten_when_one_that_waited_for_a_port_takes_its_worker(cluster):
    head_with(cluster, 5, num_cpus=4)  # Two workers at a time.
    cluster.connect()
    once = obsray.remote(max_calls=1, num_cpus=0)(lambda number: time.sleep(0.05) or number)
    for _ in range(4):
        assert obsray.get([once.remote(n) for n in range(8)], timeout=60) == list(range(8))


def test_work_leaves_a_node_without_ports_for_one_that_has_some_and_comes_back(cluster):
    head_with(cluster, 4, num_cpus=4, resources={"head": 1})
    cluster.connect()
    occupant = Occupant.remote()
    obsray.get(occupant.ready.remote())
    first = free_ports(20)
    other = cluster.add_node(num_cpus=1, min_worker_port=first, max_worker_port=first + 19)

    def node_id(*_):
        return obsray.get_runtime_context().get_node_id()

    where = obsray.remote(node_id)
    near_head = NodeAffinitySchedulingStrategy(cluster.head_node.node_id, soft=True)
    actor = Occupant.options(scheduling_strategy=near_head).remote()
    refs = [actor.__ray_call__.remote(node_id), *(where.remote() for _ in range(8))]
    assert set(obsray.get(refs, timeout=60)) == {other.node_id}
    with pytest.raises(obsray.exceptions.TaskUnschedulableError, match="OUT_OF_PORTS"):
        obsray.get(where.options(resources={"head": 1}).remote(), timeout=60)

    obsray.kill(occupant)
    wait_until(lambda: obsray.get(where.options(scheduling_strategy=near_head).remote()) != other.node_id)


def test_a_driver_that_finds_no_port_is_told_so(cluster):
    allowed = head_with(cluster, 3)
    wait_until(lambda: len(listening() & set(allowed)) == 2)
    with (
        Ports(allowed[0], allowed[-1]).listen("127.0.0.1"),
        pytest.raises(ConnectionError, match="every port"),
    ):
        cluster.connect()
    cluster.connect()


def test_processes_that_open_ports_at_once_get_one_each_and_leave_the_kept_ones():
    first = free_ports(9)
    ports, opened = Ports(first, first + 8, kept=(first + 3,)), []
    threads = [threading.Thread(target=lambda: opened.append(ports.listen("127.0.0.1"))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {sock.getsockname()[1] for sock in opened} == set(range(first, first + 9)) - {first + 3}
    with pytest.raises(NoFreePort):
        ports.listen("127.0.0.1")
    for sock in opened:
        sock.close()


def test_a_port_is_free_again_while_its_closed_connections_linger():
    first = free_ports(1)
    ports = Ports(first, first)
    with ports.listen("127.0.0.1") as listener, socket.create_connection(("127.0.0.1", first)):
        listener.accept()[0].close()
    assert ports.any_free("127.0.0.1")


@pytest.mark.parametrize("bounds", [(3000, 2000), (80, 2000), (2000, 70000), ("2000", 3000), (-1, None)])
def test_a_wrong_range_is_refused(bounds):
    with pytest.raises(ValueError, match="_worker_port"):
        Ports.between(*bounds)


def test_a_cluster_file_sets_the_range():
    text = """
    cluster_name: fenced
    provider: {type: local, min_worker_port: 20000, max_worker_port: %d}
    head_node_type: head
    available_node_types: {head: {resources: {CPU: 1}}}
    """
    options = machines.head_options(config.parse(text % 20999), "cluster.yaml")
    assert {"--min-worker-port=20000", "--max-worker-port=20999"} <= set(options)
    with pytest.raises(config.ClusterFileError, match="above max_worker_port"):
        config.parse(text % 19999)

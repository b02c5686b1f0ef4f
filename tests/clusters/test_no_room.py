"""A node whose store and disk are both full. A limit on the size of files stands in for that."""

import resource

import psutil
import pytest

import obsray
from obsray import exceptions
from obsray.cluster_utils import Cluster
from tests.support.waiting import wait_until

VALUE = bytes(range(256)) * (120 << 10)
SMALL, ANY = (20 << 20, resource.RLIM_INFINITY), (resource.RLIM_INFINITY,) * 2


@pytest.fixture(scope="module")
def other_node():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "dashboard_port": 0})
    try:
        node = cluster.add_node(num_cpus=1, resources={"other": 1}, object_store_memory=24 << 20)
        cluster.connect()
        yield node
    finally:
        cluster.shutdown()


def test_a_write_waits_for_room_and_names_the_cause_if_none_comes(other_node):
    @obsray.remote(resources={"other": 0.1})
    class Writer:
        def fill(self):
            resource.setrlimit(resource.RLIMIT_FSIZE, SMALL)
            return psutil.Process().pid

        def put(self, patience):
            from obsray.runtime.session import store_client

            store_client.ROOM_SECONDS = patience
            return obsray.get(obsray.put(bytes(range(256)) * (120 << 10)))[-256:]

    writer = Writer.remote()
    process = psutil.Process(obsray.get(writer.fill.remote()))
    waiting = writer.put.remote(60)
    wait_until(
        lambda: any(it.reason == "OBJECT_STORE_FULL" for it in obsray.events.query(name="task.blocked"))
    )
    process.rlimit(resource.RLIMIT_FSIZE, ANY)
    assert obsray.get(waiting) == VALUE[-256:]
    writer.fill.remote()
    with pytest.raises(exceptions.OutOfDiskError, match=r"no room.*File too large"):
        obsray.get(writer.put.remote(0.3))


def test_a_copy_from_another_node_waits_for_room(other_node):
    def has_tried_again():
        changes.update(
            each.stat().st_mtime_ns for each in other_node.folder.node(other_node.node_id).glob("spill")
        )
        return len(changes) > 3  # The folder is made, and one attempt makes a file and deletes it.

    info, changes = other_node.folder.node_info(other_node.node_id), set()
    raylet = psutil.Process(next(each.pid for each in info.processes if each.role == "raylet"))
    read = obsray.remote(resources={"other": 0.1}, max_retries=0)(lambda value: value[-256:])
    obsray.get(read.remote(b""))
    raylet.rlimit(resource.RLIMIT_FSIZE, SMALL)
    try:
        end = read.remote(obsray.put(VALUE))
        wait_until(has_tried_again)
    finally:
        raylet.rlimit(resource.RLIMIT_FSIZE, ANY)
    assert obsray.get(end) == VALUE[-256:]

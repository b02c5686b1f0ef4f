"""Two heads on one PostgreSQL, each with a disk of its own, two other nodes, and an archive in S3."""

import contextlib
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec

import obsray
from obsray.api.cluster_utils import Cluster, Node
from obsray.base import leadership, system
from obsray.base.layout import ClusterFolder
from obsray.experimental.internal_kv import _internal_kv_get
from obsray.runtime.node import launch
from obsray.wire.gcs_client import GcsClient, GcsRefused, GcsUnreachable
from obsray.wire.messages.control import ClusterState, GetClusterState, KvPut
from tests.chaos import invariants, other_drivers, workloads
from tests.chaos.stage import NODE, Stage
from tests.support.heads import TOKEN, Machine
from tests.support.waiting import wait_until

STATE = "CHAOS_STATE"
"""The variable that has the database's URL. Only the heads are given it as a setting."""


class _Others(Cluster):
    """The nodes that are no heads."""

    address = None

    def add_node(self, **options):
        options = launch.NodeOptions(address=self.address, parent_pid=os.getpid(), num_gpus=0, **options)
        self.worker_nodes.add(node := Node(launch.start_node(options)))
        return node


@obsray.remote(num_cpus=0)
class Newcomer:
    def answer(self):
        return True


class HeadsStage(Stage):
    """The driver is on the first of the other nodes, which is spared."""

    kinds = workloads.KINDS_FOR_HEADS
    remote_driver = other_drivers.DriverOfALosableHead
    rest = 1.0

    def start_nodes(self):
        self.lost, self.absences, self.complaints = [], [], []
        """The node id of each head that was lost, and the seconds from that until a new actor answered."""
        system.adopt_orphans()  # So that the heads stay descendants of this process.
        self._url, self._numbers = os.environ.pop(STATE), itertools.count()
        self._token = os.environ["OBSRAY_TOKEN"] = TOKEN
        self._ever, self._over = [], threading.Event()
        self.active = self._start_head()
        self.cluster_id = self.active.node.head.cluster_id
        self.cluster = _Others()
        self.standby = self._start_head()
        self._publish_addresses()
        self.nodes = [self.cluster.add_node(**NODE) for _ in range(2)]
        self.cluster.connect()
        self._watcher = threading.Thread(target=self._watch_for_two_active_heads, daemon=True)
        self._watcher.start()
        wait_until(lambda: list(self.active.home.glob("*/archive.json")), what="the first archived history")

    def _start_head(self):
        machine = Machine(self.home.with_name(f"head-{next(self._numbers)}"), OBSRAY_STATE=self._url)
        machine.start_head(cpus=2)
        self._ever.append((ClusterFolder(machine.home / machine.node.head.cluster_id), machine.node))
        return machine

    def _publish_addresses(self):
        self.cluster.address = f"{self.active.address},{self.standby.address}"

    def access(self):
        return self.cluster.address, self._token

    def infos(self):
        return [*super().infos(), self.active.node]

    def plan(self):
        """The head is lost once or twice, among lesser faults."""
        rng = self.rng
        losses = rng.choices([HeadsStage.kill_head, HeadsStage.pause_head], k=1 + (rng.random() < 0.2))
        faults = [*rng.choices(list(_LESSER), list(_LESSER.values()), k=3), *losses]
        rng.shuffle(faults)
        return faults

    def kill_head(self):
        with self._losing_the_head() as old:
            old.kill()
            self._wipe(old)
        return self.lost[-1]

    def pause_head(self):
        """It wakes after the takeover with a request waiting for it, which it must not carry out."""
        address, key = self.active.address, os.urandom(8)
        with GcsClient(address, self._token, 60) as gcs, ThreadPoolExecutor(1) as thread:
            gcs.call(GetClusterState())
            with self._losing_the_head() as old:
                old.pause()
            stale = thread.submit(gcs.call, KvPut("chaos", key, b"from a replaced head"))
            time.sleep(self.rng.uniform(0.05, 0.3))
            old.wake()
            wait_until(old.has_ended, what="the replaced head to end")
            gcs.close()
        if not isinstance(stale.exception(), GcsRefused | GcsUnreachable):
            self.complaints.append(
                f"a replaced head answered a change: {stale.exception() or stale.result()}"
            )
        if _internal_kv_get(key, namespace="chaos") is not None:
            self.complaints.append("a replaced head stored a value")
        self._wipe(old)
        return self.lost[-1]

    @contextlib.contextmanager
    def _losing_the_head(self):
        self.calm()
        if self.standby is None:
            self.standby = self._start_head()
            self._publish_addresses()
        address = self.standby.address
        with self.gcs() as gcs:
            wait_until(lambda: address in gcs.call(GetClusterState(), ClusterState).standbys)
        # A node can follow only a head that it has heard of.
        for node in self.nodes:
            wait_until(lambda: address in _known_heads(node), what="every node to know the standby")  # noqa: B023
        old, began = self.active, time.monotonic()
        self.lost.append(old.node.node_id)
        yield old
        self.active, self.standby = self.standby, None
        assert workloads.get(Newcomer.options(max_restarts=-1, max_task_retries=-1).remote().answer.remote())
        self.absences.append(time.monotonic() - began)
        wait_until(lambda: self.active.node.raylet_address, what="the new head's raylet")

    def _wipe(self, machine):
        self.complaints += invariants.tracebacks_in(machine.home)
        machine.wipe()

    def _watch_for_two_active_heads(self):
        def is_active(folder, node):
            head = msgspec.structs.replace(node.head, node_id=node.node_id)
            return leadership.is_active(folder, head)

        while not self._over.wait(0.05):
            found = [each for each in list(self._ever) if is_active(*each)]
            # The first is asked again, since its lease may have run out before the second took it.
            if len(found) > 1 and is_active(*found[0]):
                return self.complaints.append(f"two heads are active: {[node.node_id for _, node in found]}")

    def wait_for_daemons(self):
        super().wait_for_daemons()
        with self.gcs() as gcs:
            views = [status.view for status in gcs.call(GetClusterState(), ClusterState).nodes]
        heads = [view.node_id for view in views if view.head and view.state != "DEAD"]
        if heads != [self.active.node.raylet_id]:
            self.complaints.append(f"the living heads are {heads}")

    def shut_down(self):
        obsray.shutdown()
        self.cluster.shutdown()
        for machine in filter(None, (self.standby, self.active)):
            launch.stop_node(machine.node, ClusterFolder(machine.home / self.cluster_id))
        self._over.set()
        self._watcher.join()
        self.collector.stop()

    def verdict(self):
        yield from self.complaints
        yield from invariants.of_the_machine(self.home)
        yield from invariants.of_the_machine(self.active.home)
        on_the_head = obsray.events.open_history(self.active.home / self.cluster_id).audit()
        if not on_the_head["archive"]["settled"]:
            yield f"the archive is still owed records: {on_the_head}"
        os.environ["OBSRAY_HOME"] = str(self.home.with_name("reader"))
        yield from invariants.of_the_archive(self.cluster_id, self.collector, self.lost)


def _known_heads(node):
    return (node.folder.head_known_to(node.node_id) or node.info.head).addresses


_LESSER = {
    Stage.kill_workers: 3,
    Stage.kill_raylet: 1,
    Stage.kill_head_raylet: 1,
    Stage.kill_gcs: 1,
    Stage.kill_aggregator: 1,
    Stage.kill_relay: 1,
    Stage.pause_process: 2,
    Stage.drain_node: 1,
}

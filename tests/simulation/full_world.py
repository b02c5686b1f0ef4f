"""The simulated cluster with owners in it: real raylet clients, object stores and transfers, over a `Network`."""

import collections
import functools
import os
import types

from obsray.base import system
from obsray.runtime.objects.service import StoreService
from obsray.runtime.raylet.client import Client
from obsray.runtime.raylet.other_raylets import OtherRaylets
from obsray.wire.messages import leases
from obsray.wire.messages.base import Failure
from tests.simulation.network import Network
from tests.simulation.processes import Worker
from tests.simulation.world import Node, World

CAPACITY = 1 << 20


class FullWorld(World):
    def __init__(self, seed, faulty=True):
        self.network = Network(self)
        self.owner_events = []
        self.runs = collections.Counter()
        self.first_reads = {}
        super().__init__(seed, faulty)

    def make_node(self, node_id, total, labels):
        return FullNode(self, node_id, total, labels)

    def was_read(self, object_id, content):
        """The rule: whoever reads an object, whenever, gets what its first reader got."""
        assert self.first_reads.setdefault(object_id, content) == content, f"{object_id} has changed"
        return content

    def close(self):
        for node in self.nodes.values():
            os.close(node.arena_fd)


class FullNode(Node):
    def __init__(self, world, node_id, total, labels):
        super().__init__(world, node_id, total, labels)
        self.local, self.residents, self.drivers = self.core.local, set(), {}
        self.pool = types.SimpleNamespace(workers={})
        self.workers, self._idle = [], []
        self.arena_fd = system.memory_file("arena")
        network = world.network
        network.listen(self.address, lambda connection, _: Client(self, connection))
        endpoint = types.SimpleNamespace(
            connect=functools.partial(network.connect, self.address),
            disconnect_node=functools.partial(network.disconnect_node, self.address),
        )
        self._peers = OtherRaylets(node_id, endpoint, self.core.nodes)
        loop = types.SimpleNamespace(later=self.later, every=lambda *_: None)
        self.objects = StoreService(loop, types.SimpleNamespace(fd=self.arena_fd), CAPACITY, self._peers)

    def request_lease(self, request):
        if self.departure.phase in ("SERVING", "DRAINING"):
            self.core.submit(request)
        else:
            request.failed(Failure("DRAINED", "the node is leaving"))

    def node_died(self, view):
        super().node_died(view)
        if view.node_id != self.node_id:
            for resident in sorted(self.residents, key=lambda client: client.hello.address):
                resident.send(leases.NodeDied(view.node_id, view.death))
            self._peers.forget(view.node_id)
            self.objects.store.owner_gone(node_id=view.node_id)

    def acquire(self, lease):
        def started():
            if self.holds(lease):
                if not self._idle:
                    self.workers.append(Worker(self, len(self.workers)))
                    self._idle.append(self.workers[-1])
                worker = self._idle.pop()
                worker.lease = lease
                self.core.local.worker_ready(lease, worker)

        self.later(0.0001 if self._idle else self.world.rng.uniform(0.001, 0.3), started)

    def release(self, lease):
        if (worker := lease.worker) is not None and worker.alive:
            worker.lease = None
            if worker.progress.busy:
                worker.die()
            else:
                self._idle.append(worker)

    def kill(self, lease, failure, grace=0.0):
        lease.worker.die()
        super().kill(lease, failure, grace)

    def hand_over_objects(self):
        nodes = self.core.nodes.live
        self.objects.hand_over(
            [node_id for node_id in self._peers.others() if nodes[node_id].state == "ALIVE"]
        )
        return not self.objects.kept_here()

    def exit(self, failure=None):
        if self.running:
            self.running = False
            for worker in self.workers:
                worker.die(with_its_machine=True)
            self.world.network.end_process(self.address, with_its_machine=True)

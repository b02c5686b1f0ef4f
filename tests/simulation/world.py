"""The real GCS and raylet decision code, on a simulated clock, network, disk and worker pool.

Messages are really encoded. They are delayed, repeated out of order, and lost; a loss is followed, some time
later, by the session being opened again, as it is on a stream. One seed replays one history.
"""

import collections
import heapq
import itertools
import mmap
import random

import msgspec

from obsray.base import resources
from obsray.base.layout import HeadInfo
from obsray.runtime.gcs.core import Gcs
from obsray.runtime.raylet.core import RayletCore
from obsray.runtime.raylet.departure import Departure
from obsray.runtime.raylet.leases import Request
from obsray.wire import messages
from obsray.wire.call_progress import CallProgress
from obsray.wire.messages import cluster
from obsray.wire.messages.base import Answer, Failure, JobConfig, NodeView
from obsray.wire.messages.leases import BecomeActor

JOB = JobConfig("job", "", "node0")
NODE_TIMEOUT = 8.0


class World:
    def __init__(self, seed, faulty=True):
        self.rng = random.Random(seed)
        self.faulty = faulty
        self.time = 0.0
        self.nodes = {}
        self.events = []
        self.after_step = lambda: None
        self._agenda = []
        self._order = itertools.count()
        self._disk = collections.defaultdict(dict)
        self._unsaved = {}
        self._sessions = {}
        self.gcs = None
        self.start_gcs()
        self.every(0.5, lambda: self.gcs and self.gcs.tick())
        self.every(0.05, lambda: self.gcs and self.gcs.nodes.has_news and self.gcs.nodes.gossip())
        self.every(0.03, lambda: self.gcs and self.gcs.sharing.has_news and self.gcs.sharing.publish())

    def later(self, delay, action):
        heapq.heappush(self._agenda, (self.time + delay, next(self._order), action))

    def every(self, interval, action):
        self.later(interval, lambda: (self.every(interval, action), action()))

    def run(self, seconds):
        end = self.time + seconds
        while self._agenda and self._agenda[0][0] <= end:
            self.time, _, action = heapq.heappop(self._agenda)
            action()
            self._commit()
            self.after_step()
        self.time = end

    def add_node(self, amounts, labels=None):
        node = self.make_node(f"node{len(self.nodes)}", resources.to_units(amounts), labels or {})
        self.nodes[node.node_id] = node
        self.connect(node)
        return node

    def make_node(self, node_id, total, labels):
        return Node(self, node_id, total, labels)

    def start_gcs(self):
        head = HeadInfo("cluster", "node0", "", "")
        self.gcs = Gcs(self, head, random.Random(self.rng.random()), NODE_TIMEOUT, 5.0)
        for node in self.nodes.values():
            self.connect(node)

    def crash_gcs(self):
        if self.gcs is not None:
            self.gcs = None
            self._sessions.clear()
            self.later(self.rng.uniform(0.05, 2), self.start_gcs)

    def connect(self, node):
        if self.gcs is not None and node.running and not node.cut_off:
            self._sessions[node.node_id] = Session(self, node)
            node.session_opened()

    def partition(self, node, seconds):
        def heal():
            node.cut_off = False
            self.connect(node)

        node.cut_off = True
        self._sessions.pop(node.node_id, None)
        self.later(seconds, heal)

    def session_of(self, node_id):
        return self._sessions.get(node_id)

    # The GCS's effects.

    def now(self):
        return self.time

    def wall_ns(self):
        return int(self.time * 1e9)

    def load(self, table, kind):
        return (msgspec.msgpack.decode(value, type=kind) for value in self._disk[table].values())

    def save(self, table, key, value):
        self._unsaved[table, key] = value

    def forget(self, table, key):
        self._unsaved[table, key] = None

    def record(self, event):
        self.events.append(event)
        return f"gcs:{len(self.events)}"

    def send(self, node_id, message):
        if (session := self.session_of(node_id)) and session.registered:
            session.to_node(message)

    def span(self, *_):
        pass

    def _commit(self):
        for (table, key), value in self._unsaved.items():
            if value is None:
                self._disk[table].pop(key, None)
            else:
                self._disk[table][key] = msgspec.msgpack.encode(value)
        self._unsaved.clear()


class Session:
    def __init__(self, world, node):
        self.world, self.node = world, node
        self.registered = False
        self._clear_at = collections.defaultdict(float)

    def to_node(self, message):
        self._carry("down", message, lambda received: self.node.running and self.node.core.hear(received))

    def to_gcs(self, message):
        self._carry("up", message, self._at_gcs)

    def _at_gcs(self, message):
        if isinstance(message, cluster.Report):
            self.registered = True
            self.world.gcs.report(message)
        elif self.registered:
            self.world.gcs.request(
                self.node.node_id,
                messages.decode(message.body),
                lambda answer: self.to_node(Answer(message.number, messages.raw(answer))),
            )

    def _is_open(self):
        return self.world.session_of(self.node.node_id) is self

    def _carry(self, way, message, receive):
        world, data = self.world, messages.encode(message)

        def arrive():
            if self._is_open():
                receive(messages.decode(data))

        if world.faulty and world.rng.random() < 0.02:
            world.later(world.rng.uniform(0.01, 1), lambda: self._is_open() and world.connect(self.node))
            return
        slow = world.faulty and world.rng.random() < 0.05
        self._clear_at[way] = max(
            self._clear_at[way] + 1e-7, world.time + (world.rng.uniform(0, 0.7) if slow else 0.001)
        )
        world.later(self._clear_at[way] - world.time, arrive)
        if world.faulty and world.rng.random() < 0.05:
            world.later(self._clear_at[way] - world.time + world.rng.uniform(0, 1.5), arrive)


class Worker:
    def __init__(self, node, lease):
        self.worker_id, self.pid = f"{node.node_id}w{lease.number}", lease.number
        self.address = f"{self.worker_id}@{node.node_id}@host:1"
        self.progress = CallProgress(mmap.mmap(-1, 128), 0)
        self._node, self._lease = node, lease

    def send(self, message):
        if isinstance(message, BecomeActor):
            self._node.later(0.02, lambda: self._node.holds(self._lease) and self._lease.request.ready(self))


class Node:
    """A raylet: its surroundings, its worker pool, and what `Departure` asks of it."""

    def __init__(self, world, node_id, total, labels):
        self.world, self.node_id, self.address = world, node_id, f"{node_id}@{node_id}@host:1"
        self.running, self.cut_off = True, False
        self._due = set()
        self._reported = None
        view = NodeView(node_id, total, dict(total), labels, address=self.address, head=node_id == "node0")
        gpus = [str(index) for index in range(total.get("GPU", 0) // resources.UNIT)]
        self.core = RayletCore(view, gpus, self, self, random.Random(world.rng.random()))
        self.departure = Departure(self)
        world.every(1.0, lambda: self.running and self.report())

    def later(self, delay, action):
        self.world.later(delay, lambda: self.running and action())

    def once(self, delay, action):
        if action not in self._due:
            self._due.add(action)
            self.later(delay, lambda: (self._due.discard(action), action()))

    def holds(self, lease):
        return lease.number in self.core.local.leases

    def session_opened(self):
        self.report(opening=True)
        self.core.gcs.send_again()

    def now(self):
        return self.world.time

    def send_to_gcs(self, message):
        if session := self.world.session_of(self.node_id):
            session.to_gcs(message)

    def report(self, opening=False, whole=False):
        self.core.refresh_view()
        holdings = self.core.holdings([]) if opening else None
        self.send_to_gcs(cluster.Report(self.core.view, list(self.core.queue.backlog()), holdings=holdings))

    def schedule_soon(self):
        self.once(0, self._schedule)

    def _schedule(self):
        if self.core.schedule():
            self.once(0.1, self.schedule_soon)
        if self._reported != self.core.view.version:
            self._reported = self.core.view.version
            self.once(0.05, self.report)

    def node_died(self, view):
        if view.node_id == self.node_id:
            self.departure.stop(view.death, tell_gcs=False)
            self._depart()

    def drain_began(self, view):
        self.departure.drain(view.drain_seconds)
        self._depart()

    def _depart(self):
        self.departure.step()
        self.once(0.1, self._depart)

    def acquire(self, lease):
        def started():
            if self.holds(lease):
                self.core.local.worker_ready(lease, Worker(self, lease))

        self.later(self.world.rng.uniform(0.001, 0.3), started)

    def release(self, lease):
        pass

    def kill(self, lease, failure, grace=0.0):
        self.later(0.01, lambda: self.core.local.worker_died(lease, failure))

    def remaining(self):
        return [lease.holder() for lease in self.core.local.leases.values()]

    def retire_idle_workers(self):
        pass

    def hand_over_objects(self):
        return True

    def stop_workers(self, failure):
        self.core.terminate_all(failure)
        return not self.core.local.leases

    def leave(self, failure, remaining, then):
        self.core.gcs.ask(cluster.Leave(self.node_id, failure, remaining), lambda _: then())

    def exit(self, failure=None):
        """Also a crash. Owners find their connections closed."""
        self.running = False
        for request in [
            *self.core.queue.requests(),
            *(lease.request for lease in self.core.local.leases.values()),
        ]:
            if isinstance(request, TaskRequest):
                request.failed(Failure("NODE_DIED", ""))


class TaskRequest(Request):
    """One task, owned on the head, which is asked for again until it has run."""

    def __init__(self, world, node, demand, seconds, on_done, sent_here=False):
        super().__init__(id(on_done), demand, "task", JOB, {})
        self.stay = sent_here
        self._world, self._node, self._seconds, self._on_done = world, node, seconds, on_done
        self._over = False
        if node.running and node.departure.phase in ("SERVING", "DRAINING"):
            node.core.submit(self)
        else:
            self.failed(Failure("NODE_DIED", ""))

    def waiting(self, wait):
        pass

    def spilled(self, node):
        self._again(0.002, self._world.nodes[node.node_id], sent_here=True)

    def failed(self, failure):
        self._again(0.2, self._world.nodes["node0"])

    def lost(self, lease, started, failure):
        self.failed(failure)

    def granted(self, lease, worker):
        def finish():
            if self._node.holds(lease) and not self._over:
                self._over = True
                worker.progress.finish(ticket)
                self._node.core.local.give_back(lease)
                self._on_done(self._node.node_id)

        ticket = lease.number << 32 | 1
        assert worker.progress.begin(ticket)
        self._node.later(self._seconds, finish)

    def _again(self, delay, node, sent_here=False):
        if not self._over:
            self._over = True
            self._world.later(
                delay,
                lambda: TaskRequest(self._world, node, self.demand, self._seconds, self._on_done, sent_here),
            )

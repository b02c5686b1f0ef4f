"""The real GCS and raylet decisions, joined by a network that loses nothing, on a clock that skips."""

import collections
import heapq
import itertools
import mmap
import random

import msgspec

from obsray.base.layout import HeadInfo
from obsray.base.resources import to_units
from obsray.runtime.gcs.core import Gcs
from obsray.runtime.raylet.core import RayletCore
from obsray.runtime.raylet.leases import Request
from obsray.runtime.scheduling.terms import check_limits
from obsray.wire import messages
from obsray.wire.call_progress import CallProgress
from obsray.wire.messages import cluster, control
from obsray.wire.messages.base import Answer, Demand, Failure, JobConfig, NodeView, Terms
from obsray.wire.messages.calls import Arguments
from obsray.wire.messages.leases import BecomeActor

JOB = JobConfig("job", "", "node0")
NODE_TIMEOUT = 8.0


class Rig:
    def __init__(self, *nodes):
        self.time = 0.0
        self.nodes, self.events, self.waits_told = {}, [], 0
        self.tables = collections.defaultdict(dict)
        self.on_event = lambda event: None
        self._agenda, self._order = [], itertools.count()
        self.start_gcs()
        self.every(0.5, lambda: self.gcs.tick())
        self.every(0.05, lambda: self.gcs.nodes.has_news and self.gcs.nodes.gossip())
        self.every(0.03, lambda: self.gcs.sharing.has_news and self.gcs.sharing.publish())
        for amounts in nodes:
            self.add_node(amounts)
        self.run(0.1)

    def start_gcs(self):
        self.gcs = Gcs(self, HeadInfo("cluster", "node0", "", ""), random.Random(0), NODE_TIMEOUT, 5.0)
        for node in self.nodes.values():
            node.report(opening=True)

    def add_node(self, amounts):
        node = Node(self, f"node{len(self.nodes)}", to_units(amounts))
        self.nodes[node.node_id] = node
        node.report(opening=True)
        return node

    def later(self, delay, action):
        heapq.heappush(self._agenda, (self.time + delay, next(self._order), action))

    def every(self, interval, action):
        self.later(interval, lambda: (self.every(interval, action), action()))

    def run(self, seconds, until=lambda: False):
        """Returns whether the condition came to hold."""
        end = self.time + seconds
        while not until() and self._agenda[0][0] <= end:
            self.time, _, action = heapq.heappop(self._agenda)
            action()
        return until()

    def ask(self, request):
        self.nodes["node0"].core.gcs.ask(request)

    def task(
        self, amounts, seconds=0.01, then=lambda task: None, who=None, depth=0, at="node0", job=JOB, **demand
    ):
        task = Task(self, Demand(to_units(amounts), **demand), seconds, then, who, depth, job)
        task.ask(self.nodes[at], stay=False)
        return task

    def stream(self, amounts, seconds, width=4, **options):
        """Tasks of one requester, for ever. Returns the list of those that have finished."""
        done, who = [], object()

        def submit(finished=None):
            done.extend([finished] if finished else [])
            self.task(amounts, seconds(), submit, who, **options)

        for _ in range(width):
            submit()
        return done

    def actor(self, name, amounts, job=JOB, restarts=0, **demand):
        demand = Demand(to_units(amounts), **demand)
        spec = control.ActorSpec(
            name, name, job, "driver@node0@h:1", demand, max_restarts=restarts, arguments=Arguments(b"")
        )
        self.ask(control.RegisterActor(spec))

    def kill(self, name):
        self.ask(control.KillActor(name, Failure("KILLED", "")))

    def group(self, name, *bundles, strategy="PACK", job=JOB):
        spec = control.GroupSpec(name, job.job_id, [*map(to_units, bundles)], strategy, terms=job.terms)
        self.ask(control.CreateGroup(spec))

    def job(self, name, user="ada", priority=0, **limits):
        job = JobConfig(name, "", "node0", terms=Terms(user, priority, check_limits(limits), name))
        self.ask(control.StartJob(job, f"driver-{name}", name, {}))
        return job

    def happened(self, name):
        return [event.entity_id for event in self.events if event.name == name]

    # The GCS's effects.

    def now(self):
        return self.time

    def wall_ns(self):
        return int(self.time * 1e9)

    def load(self, table, kind):
        stored = map(msgspec.msgpack.encode, self.tables[table].values())
        return (msgspec.msgpack.decode(value, type=kind) for value in stored)

    def save(self, table, key, value):
        self.tables[table][key] = value

    def forget(self, table, key):
        self.tables[table].pop(key, None)

    def record(self, event):
        self.events.append(event)
        self.on_event(event)
        return f"gcs:{len(self.events)}"

    def send(self, node_id, message):
        data, node = messages.encode(message), self.nodes[node_id]
        self.later(0.001, lambda: node.in_touch and node.core.hear(messages.decode(data)))

    def span(self, *_):
        pass


class Worker:
    def __init__(self, node, lease):
        self.worker_id, self.pid = f"w{lease.number}", lease.number
        self.address = f"{self.worker_id}@{node.node_id}@host:1"
        self.progress = CallProgress(mmap.mmap(-1, 128), 0)
        self._lease = lease

    def send(self, message):
        if isinstance(message, BecomeActor):
            self._lease.request.ready(self)


class Node:
    def __init__(self, rig, node_id, total):
        self.rig, self.node_id = rig, node_id
        self.in_touch, self.deaths = True, []
        self.now, self.node_died = rig.now, self.deaths.append
        self._due, self._reported = set(), None
        view = NodeView(node_id, total, dict(total), address=node_id, head=node_id == "node0")
        gpus = [str(index) for index in range(total.get("GPU", 0) // 10_000)]
        self.core = RayletCore(view, gpus, self, self, random.Random(0))
        rig.every(1.0, self.report)

    def send_to_gcs(self, message):
        def arrive(received):
            if isinstance(received, cluster.Report):
                self.rig.gcs.report(received)
            else:
                self.rig.gcs.request(self.node_id, messages.decode(received.body), reply)

        def reply(answer):
            self.rig.send(self.node_id, Answer(message.number, messages.raw(answer)))

        if self.in_touch:
            data = messages.encode(message)
            self.rig.later(0.001, lambda: arrive(messages.decode(data)))

    def report(self, opening=False, whole=False):
        self.core.refresh_view()
        backlog = list(self.core.queue.backlog()) if whole else None
        self.send_to_gcs(
            cluster.Report(self.core.view, backlog, holdings=self.core.holdings([]) if opening else None)
        )

    def schedule_soon(self):
        self._once(0, self._schedule)

    def acquire(self, lease):
        local = self.core.local
        self.rig.later(
            0.001, lambda: lease.number in local.leases and local.worker_ready(lease, Worker(self, lease))
        )

    def release(self, lease):
        pass

    def kill(self, lease, failure, grace=0.0):
        self.rig.later(0.001, lambda: self.core.local.worker_died(lease, failure))

    def _once(self, delay, action):
        if action not in self._due:
            self._due.add(action)
            self.rig.later(delay, lambda: (self._due.discard(action), action()))

    def _schedule(self):
        if self.core.schedule():
            self._once(0.1, self.schedule_soon)
        if self._reported != self.core.view.version:
            self._reported = self.core.view.version
            self._once(0.05, self.report)


class Task(Request):
    """It runs for `seconds`, or with `None` until `finish` is called."""

    def __init__(self, rig, demand, seconds, then, who, depth, job=JOB):
        super().__init__(who or object(), demand, "task", job, {})
        self.depth, self.began, self.done, self.failure = depth, None, False, None
        self.on_start = lambda: None
        self._rig, self._seconds, self._then = rig, seconds, then

    def ask(self, node, stay):
        self.node, self.stay = node, stay
        node.core.submit(self)

    def waiting(self, wait):
        self._rig.waits_told += 1

    def spilled(self, node):
        self._rig.later(0.001, lambda: self.ask(self._rig.nodes[node.node_id], stay=True))

    def failed(self, failure):
        self.failure = failure

    def lost(self, lease, started, failure):
        self.failure = failure

    def granted(self, lease, worker):
        self.began = self._rig.time
        assert worker.progress.begin(lease.number << 32 | 1)
        if self._seconds is not None:
            self._rig.later(self._seconds, self.finish)
        self.on_start()

    def block(self, blocked=True):
        self.node.core.local.set_blocked(self.lease, blocked)

    def resume(self, then):
        self.node.core.queue.permits.resume(self.lease, then)

    def finish(self):
        self.done = True
        self.lease.worker.progress.finish(self.lease.number << 32 | 1)
        self.node.core.local.give_back(self.lease)
        self._then(self)

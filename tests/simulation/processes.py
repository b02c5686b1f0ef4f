"""Simulated drivers and workers. Each has a real `OwnerState`; only the running of calls is made up."""

import collections
import functools
import hashlib
import mmap
import os
import pickle
import types
from typing import NamedTuple

from obsray.base import ids
from obsray.runtime.owner.refs import Ref
from obsray.runtime.owner.state import OwnerState
from obsray.runtime.owner.streams import FIRST_ITEM
from obsray.runtime.session.objects import Objects
from obsray.wire.call_progress import CallProgress
from obsray.wire.endpoint import CONTROL, node_of
from obsray.wire.messages import calls, leases, objects
from obsray.wire.messages.base import Failure
from obsray.wire.messages.calls import Raised, Reply, Value
from obsray.wire.messages.control import Flag
from tests.simulation.world import JOB

LINEAGE_LIMIT = 1 << 30


class Program(NamedTuple):
    """What a simulated task does."""

    seconds: float
    repeatable: bool
    """Otherwise it gives other values on each attempt."""
    stored: bool
    items: int
    raises: float
    """The chance that it raises, before each result."""


class Process:
    """The effects of one owner. Its own work is written as generators, which yield a delay or a way to be called."""

    def __init__(self, node, name, driver=False, job=JOB):
        self.world, self.node, self.alive = node.world, node, True
        self.address = f"{name}@{node.node_id}@host:1"
        self.world.network.listen(self.address, self.accept)
        self.raylet = self.connect(node.address, CONTROL)
        self.raylet.on_message = self.from_raylet
        hello = leases.Hello(self.address, job, 1, driver)
        self.raylet.send(hello)
        self.owner = OwnerState(self, hello, self.raylet, LINEAGE_LIMIT, 1 << 20)
        store = types.SimpleNamespace(open=self._open)
        self._objects = Objects(
            types.SimpleNamespace(loop=None, references=self.owner.references, store=store)
        )

    def wall_ns(self):
        return self.world.wall_ns()

    def random_id(self):
        return self.world.rng.randbytes(8).hex()

    def soon(self, action, *args):
        self.later(0, functools.partial(action, *args))

    def later(self, delay, action):
        self.world.later(delay, lambda: self.alive and action())

    def deferred(self, action, argument):
        return functools.partial(self.soon, action, argument)

    def connect(self, address, kind):
        return self.world.network.connect(self.address, address, kind)

    def record(self, event):
        self.world.owner_events.append(event)

    def record_cause(self, event):
        self.record(event)
        return f"owner:{len(self.world.owner_events)}"

    def new_ref(self, object_id, owner):
        return Ref(object_id, owner, None)

    def accept(self, connection, kind):
        connection.on_message = functools.partial(self.owner.hear_peer, connection)
        connection.on_ask = lambda *asked: self.owner.answer_peer(connection, *asked) or self.asked(*asked)
        connection.on_close = functools.partial(self.owner.references.borrower_gone, connection)

    def from_raylet(self, message):
        self.owner.hear_raylet(message)
        if isinstance(message, leases.NodeDied):
            self.world.network.disconnect_node(self.address, message.node_id)

    def spawn(self, steps):
        self._resume(steps, None)

    def _resume(self, steps, result):
        try:
            wanted = steps.send(result)
        except StopIteration:
            return
        if callable(wanted):
            wanted(functools.partial(self._continue, steps))
        else:
            self.later(wanted, functools.partial(self._resume, steps, None))

    def _continue(self, steps, result=None):
        self.soon(self._resume, steps, result)

    def read(self, ref):
        """As `get` does. Returns the bytes, or the `Value` of an error."""
        while True:
            if (value := ref._value) is None:
                yield functools.partial(self.owner.references.when_ready, ref)
            elif value.failure is not None:
                return value
            elif content := value.data or (yield functools.partial(self._objects.open, [ref])).get(ref):
                return self.world.was_read(ref._id, content)

    def write(self, name, owner, content):
        answer = yield functools.partial(self.raylet.ask, objects.CreateObject(name, len(content), owner))
        os.pwrite(self.node.arena_fd, content, answer.extents[0].offset)
        yield self.world.rng.expovariate(100)
        self.raylet.send(objects.SealObject(answer.extents[0].handle))
        yield self.world.rng.expovariate(50)

    def _open(self, wanted, done):
        def opened(answer):
            contents = [
                each and os.pread(self.node.arena_fd, each.size, each.offset) for each in answer.extents
            ]
            self.raylet.send(objects.CloseExtents([each.handle for each in answer.extents if each]))
            done(contents)

        self.raylet.ask(objects.OpenObjects(wanted), opened)


class Worker(Process):
    """Runs one call at a time, as a task's worker or as an actor."""

    def __init__(self, node, number):
        self.worker_id, self.pid = f"{node.node_id}w{number}", number
        super().__init__(node, self.worker_id)
        self.progress = CallProgress(mmap.mmap(-1, 128), 0)
        self.lease = self.running = None
        self._calls = collections.deque()
        self._cancelled = set()
        self._consumed = 0

    def send(self, message):
        if isinstance(message, leases.BecomeActor):
            self.later(0.02, lambda: self.node.holds(self.lease) and self.lease.request.ready(self))

    def die(self, with_its_machine=False):
        if self.alive:
            self.alive = False
            self.world.network.end_process(self.address, with_its_machine)

    def accept(self, connection, kind):
        if kind == CONTROL:
            super().accept(connection, kind)
        else:
            connection.on_message = functools.partial(self._receive, connection)

    def asked(self, request, answer):
        if isinstance(request, calls.Interrupt):
            self._cancelled.add(request.task_id)
        elif request.task_id == self.running:
            self._consumed = max(self._consumed, request.count)
        answer(Flag(request.task_id == self.running))

    def _receive(self, caller, message):
        if isinstance(message, calls.Call):
            self._calls.append((caller, message))
            if len(self._calls) == 1:
                self.spawn(self._serve())

    def _serve(self):
        while self._calls:
            caller, call = self._calls[0]
            if call.ticket and not self.progress.begin(call.ticket):
                caller.send(calls.Skipped(call.task_id, call.ticket))
            else:
                self.running, self._consumed, began = call.task_id, 0, self.wall_ns()
                values, raised = yield from self._run(caller, call)
                borrowing = self.owner.references.borrowing()
                caller.send(Reply(call.task_id, began, self.wall_ns(), values, raised, 0, False, borrowing))
                self.running = None
                if call.ticket:
                    self.progress.finish(call.ticket)
            self._calls.popleft()

    def _run(self, caller, call):
        rng, callee, program = self.world.rng, calls.decode_callee(call.callee), pickle.loads(call.data)
        cancelled = Raised(Value(None, failure=Failure("CANCELLED", "")), left_results=True)
        if call.task_id in self._cancelled:
            return [], cancelled
        self.world.runs[call.task_id] += 1
        material = hashlib.md5(call.task_id.encode() + (b"" if program.repeatable else rng.randbytes(8)))
        for each in call.inputs or ():
            if each.value is not None and each.value.data:
                content = self.world.was_read(each.object_id, each.value.data)
            else:
                ref = self.owner.references.adopt(each.object_id, each.owner, each.value)
                content = yield from self._blocked(self.read(ref))
            if isinstance(content, Value):
                failure = Failure("DEPENDENCY_FAILED", content.failure.message)
                return [], Raised(Value(content.data, failure=failure), missing=each.object_id)
            material.update(content)
        streams, values = callee.returns < 0, []
        for index in (
            range(FIRST_ITEM, FIRST_ITEM + program.items) if streams else range(1, callee.returns + 1)
        ):
            yield program.seconds
            if call.task_id in self._cancelled or (streams and caller.closed):
                return [], cancelled
            if rng.random() < program.raises:
                error = Value(b"error", failure=Failure("EXCEPTION", "it raised"))
                return [], Raised(error, retry=bool(callee.retry_exceptions), left_results=True)
            content = material.hexdigest().encode() + b"%d" % index
            value = Value(content)
            if index < call.first_new and index not in call.again:
                value = Value(b"")
            elif (call.again or {}).get(index, b"") not in (b"", content) and rng.random() < 0.5:
                value = Value(b"")  # Otherwise it is left to the owner to notice.
            elif program.stored:
                name = ids.stored_name(ids.object_id(call.task_id, index), call.run)
                yield from self.write(name, caller.there, content)
                digest = content if callee.rebuildable else b""
                value = Value(None, None, len(content), node_of(self.address), run=call.run, digest=digest)
            if not streams:
                values.append(value)
                continue
            caller.send(calls.Yielded(call.task_id, index, value))
            while 0 < callee.backpressure <= index - 1 - self._consumed and not (
                caller.closed or call.task_id in self._cancelled
            ):
                yield from self._blocked(self._pause())
        return [Value(b"end")] if streams else values, None

    def _pause(self):
        yield 0.2

    def _blocked(self, steps):
        """A task that waits lends its CPU."""
        lease = self.lease if self.lease and self.lease.request.actor_id is None else None
        waiting = [True]
        if lease is not None:
            self.later(0.01, lambda: waiting and self._set_blocked(lease, True))
        result = yield from steps
        waiting.clear()
        if lease is not None and lease.blocked:
            self._set_blocked(lease, False)
        return result

    def _set_blocked(self, lease, blocked):
        if self.node.holds(lease):
            self.node.core.local.set_blocked(lease, blocked)

"""The real owner, GCS, raylets and stores, running random programs whose tasks may differ on each attempt."""

import collections
import functools
import gc
import os
import pickle

import pytest

from obsray.base import ids, resources
from obsray.runtime.owner.references import Waiter
from obsray.runtime.owner.refs import Finalizer
from obsray.runtime.owner.streams import Stream
from obsray.runtime.owner.task import SUBMITTED, Recipe, Task
from obsray.wire.messages import control
from obsray.wire.messages.base import Demand, Failure
from obsray.wire.messages.calls import STREAMING, Callee, Cancel, Value
from tests.simulation.full_world import FullWorld
from tests.simulation.processes import LINEAGE_LIMIT, Process, Program
from tests.simulation.world import JOB, NODE_TIMEOUT

FIRST_SEED = int(os.environ.get("OBSRAY_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("OBSRAY_TEST_SEEDS", 25)))
ENDINGS = ("task.finished", "task.failed", "task.cancelled")


class Scenario:
    """A driver on the head, which has no CPU, and a random program of calls, reads, drops and faults."""

    def __init__(self, seed, faulty):
        self.world = world = FullWorld(seed, faulty)
        self.rng = world.rng
        self.head = world.add_node({"CPU": 0})
        for _ in range(3):
            self.add_node()
        self.driver = Process(self.head, "driver", driver=True)
        self.owner = self.driver.owner
        self.refs, self.streams, self.actors = [], [], []
        self.retries, self.of_actors = {}, set()
        self.sure = set()
        """Tasks that must give their values whatever happens: repeatable, with no limit on retries."""
        self.reading = self.errors = 0
        self.functions = [self.owner.leasing.new_function(f"function{n}", b"code", []) for n in range(2)]
        world.run(1)

    # What the program does.

    def submit(self):
        rng = self.rng
        sure = not self.world.faulty or rng.random() < 0.4
        returns = rng.choices([1, 3, STREAMING], [6, 2, 2])[0]
        retries = -1 if sure else rng.choice([0, 1, 3, -1])
        program = Program(
            rng.choice([0.0002, 0.0002, 0.05, 0.6]), sure or rng.random() < 0.3, rng.random() < 0.75,
            rng.randint(0, 5), 0 if sure else rng.choice([0, 0, 0.3]),
        )  # fmt: skip
        callee = Callee(
            "task", "f", returns, retry_exceptions=rng.random() < 0.5, backpressure=rng.choice([0, 2])
        )
        usable = [ref for ref in self.refs if not sure or self._is_sure(ref)]
        if rng.random() < 0.9:  # Errors spread, and would soon leave nothing to lose and rebuild.
            usable = [ref for ref in usable if ref._value and not ref._value.failure] + usable[-1:]
            usable = list(dict.fromkeys(usable))
        inputs = list(enumerate(rng.sample(usable, min(len(usable), rng.choice([0, 0, 1, 1, 2])))))
        anchor, function = None, rng.choice(self.functions)
        if self.actors and rng.random() < 0.3:
            (queue, anchor), function, sure = rng.choice(self.actors), None, sure and not self.world.faulty
        else:
            demand = Demand(
                resources.to_units({"CPU": rng.choice([1, 1, 2])}), rng.choice(["DEFAULT", "SPREAD"])
            )
            queue = self.owner.leasing.queue_for(demand, {}, "")
        recipe = Recipe(callee, retries, function)
        for _ in range(rng.choice([1, 1, 1, 6]) if program.seconds < 0.1 else 1):
            task = Task(rng.randbytes(16).hex(), recipe, queue, pickle.dumps(program), None)
            task.inputs, task.anchor = inputs or None, anchor
            self._start(task, sure and (returns != STREAMING or not self.world.faulty))

    def _start(self, task, sure):
        owner, returns = self.owner, task.recipe.returns
        task.returns = [self._new_ref(task.task_id, index + 1) for index in range(max(1, returns))]
        if returns == STREAMING:
            task.stream = Stream(self.driver, owner.peers, owner.references, task)
        self.retries[task.task_id] = task.recipe.retries
        if task.queue.actor_id is not None:
            self.of_actors.add(task.task_id)
        # Ctrl-C may strike before the task is handed over, or after it.
        interrupted = self.rng.choices(["no", "before", "after"], [20, 1, 1])[0]
        if interrupted == "no":
            self.refs += task.returns if task.stream is None else []
            self.streams += [task.stream] if task.stream else []
            self.sure.update([task.task_id] if sure else [])
        elif task.stream is not None:
            self.driver.soon(task.stream.abandon)
        owner.tasks.move(task, SUBMITTED)
        if interrupted != "before":
            if not task.inputs and self.rng.random() < 0.7 and (idle := task.queue.idle_link(task)):
                idle[0].channel.send(task.first_call(idle[1]))
                owner.tasks.admit_sent(task)
            else:
                owner.tasks.admit(task)
        if interrupted != "no":
            owner.tasks.disown(task)

    def put(self):
        def steps():
            self.owner.results.free_with(ref, ref._id, self.head.node_id)
            yield from self.driver.write(ref._id, ref._owner, b"put")
            ref._value = Value(None, None, 3, self.head.node_id)
            self.refs.append(ref)

        ref = self._new_ref(self.rng.randbytes(16).hex(), 0)
        self.driver.spawn(steps())

    def create_actor(self):
        actors, actor_id = self.owner.actors, self.rng.randbytes(16).hex()
        queue, anchor = actors.queue_of(actor_id, "A", True, 1), self._new_ref(actor_id, 0)
        kill = control.KillActor(actor_id, Failure("OUT_OF_SCOPE", ""))
        anchor._finalizer = Finalizer(self.driver, actors.kill, kill)
        demand = Demand({}, capacity={"CPU": resources.UNIT})
        spec = control.ActorSpec(
            actor_id, "A", JOB, self.driver.address, demand, max_restarts=self.rng.choice([0, 2, -1])
        )
        actors.create(queue, spec, (b"", []), [])
        self.actors.append((queue, anchor))

    def get(self, ref=None):
        def steps():
            self.reading += 1
            content = yield from self.driver.read(ref)
            self.reading -= 1
            if isinstance(content, Value):
                self.errors += 1
                assert not self._is_sure(ref), content.failure

        if ref := ref or (self.refs and self.rng.choice(self.refs)):
            self.driver.spawn(steps())

    def give_up_waiting(self):
        """A time-out, or Ctrl-C."""
        waiter = Waiter(self.rng.sample(self.refs, len(self.refs) // 2), 1, int, False)
        self.owner.references.start_waiting(waiter)
        self.driver.later(self.rng.random(), functools.partial(self.owner.references.stop_waiting, waiter))

    def take_item(self):
        if self.streams and (ref := self.rng.choice(self.streams).take()) is not None:
            self.refs.append(ref)

    def drop(self):
        for held in self.rng.choices([self.refs, self.streams, self.actors], [10, 1, 0.5], k=3):
            if held and isinstance(dropped := held.pop(self.rng.randrange(len(held))), Stream):
                dropped.abandon()

    def cancel(self):
        if live := [task_id for task_id in self.owner.tasks.live if task_id not in self.sure]:
            self.owner.cancel(
                Cancel(self.rng.choice(live), self.rng.random() < 0.5, True), self.driver.address
            )

    # What happens to the cluster.

    def add_node(self):
        self.world.add_node({"CPU": self.rng.choice([2, 4])})

    def other_node(self):
        return self.rng.choice(list(self.world.nodes.values())[1:])

    def crash_worker(self):
        busy = [
            (node, lease)
            for node in self.world.nodes.values()
            for lease in node.local.leases.values()
            if node.running and lease.worker
        ]
        if busy:
            node, lease = self.rng.choice(busy)
            node.kill(lease, Failure(self.rng.choice(["WORKER_DIED"] * 5 + ["OUT_OF_MEMORY"]), ""))

    def crash_node(self):
        holders = [
            node for node in list(self.world.nodes.values())[1:] if node.running and node.objects.store.copies
        ]
        (self.rng.choice(holders) if holders else self.other_node()).exit()
        self.add_node()
        if self.rng.random() < 0.7:
            self.world.run(NODE_TIMEOUT + 1)

    def drain_node(self):
        self.owner.peers.ask_gcs(control.DrainNode(self.other_node().node_id, "", self.rng.choice([0.2, 5])))
        self.add_node()

    def partition_node(self):
        self.world.partition(self.other_node(), self.rng.choice([1, NODE_TIMEOUT + 3]))

    def kill_actor(self):
        if self.actors:
            actor_id, token = self.rng.choice(self.actors)[0].actor_id, self.driver.random_id()
            self.owner.actors.kill(control.KillActor(actor_id, Failure("KILLED", ""), True, request_id=token))

    def stir(self):
        weights = {
            self.submit: 24, self.put: 1, self.create_actor: 1.5, self.get: 14, self.give_up_waiting: 2,
            self.take_item: 10, self.drop: 6,
        }  # fmt: skip
        if self.world.faulty:
            weights |= {
                self.cancel: 1, self.crash_worker: 4, self.crash_node: 2, self.drain_node: 0.6, self.kill_actor: 1,
                self.partition_node: 0.6, self.world.crash_gcs: 0.5, self.world.network.break_one: 3,
            }  # fmt: skip
        for action in self.rng.choices(list(weights), list(weights.values()), k=90):
            action()
            self.world.run(self.rng.expovariate(self.rng.choice([3, 200])))

    def run_until(self, condition, what):
        for _ in range(600):
            if condition():
                return
            self.world.run(0.5)
        waits = [self.owner.describe(self._new_ref(task_id, 1)) for task_id in self.owner.tasks.live]
        pytest.fail(f"{what} never happened: {waits}")

    def read_everything(self):
        def streams_have_ended():
            for stream in self.streams:
                self.refs += iter(stream.take, None)
            return all(stream.ended for stream in self.streams)

        self.run_until(streams_have_ended, "the end of the streams")
        for ref in self.refs:
            self.get(ref)
        self.run_until(
            lambda: not self.reading and not self.owner.tasks.live, "the end of the tasks and reads"
        )

    def left(self):
        nodes = [node for node in self.world.nodes.values() if node.running]
        return {
            "objects": [name for node in nodes for name in node.objects.store.copies],
            "bytes": sum(node.objects.store.allocator.used for node in nodes),
            "leases": [lease.holder() for node in nodes for lease in node.local.leases.values()],
            "requests": [request.label for node in nodes for request in node.core.queue.requests()],
            "references": [ref._id for ref in self.owner.references.known.values()],
            "lineage": LINEAGE_LIMIT - self.owner.tasks._lineage._room,
            "actors": self.world.gcs is None or list(self.world.gcs.actors.records.living),
            "needed": self.owner.is_needed,
        }

    def _new_ref(self, task_id, index):
        return self.driver.new_ref(ids.object_id(task_id, index), self.driver.address)

    def _is_sure(self, ref):
        return ids.maker_of(ref._id) in self.sure or (ref._id.endswith("00000000") and not self.world.faulty)


def play(seed, faulty):
    scenario = Scenario(seed, faulty)
    world = scenario.world
    gc.disable()  # Its timing would change the history, and nothing is to depend on it in order to be freed.
    try:
        scenario.stir()
        world.faulty = False
        scenario.add_node()
        scenario.read_everything()
        scenario.refs, scenario.streams, scenario.actors = [], [], []
        for _ in range(120):
            world.run(0.5)
            if not (left := {kind: what for kind, what in scenario.left().items() if what}):
                break
        assert not left
    finally:
        gc.enable()
        world.close()
    return scenario


@pytest.mark.parametrize("seed", SEEDS)
def test_under_faults_no_value_changes_nothing_hangs_and_nothing_is_left(seed):
    scenario = play(seed, faulty=True)
    events = [event for event in scenario.world.owner_events if event.name.startswith("task.")]
    begun = collections.Counter((e.entity_id, e.attempt) for e in events if e.name == "task.submitted")
    ended = collections.Counter((e.entity_id, e.attempt) for e in events if e.name in ENDINGS)
    assert begun == ended == dict.fromkeys(begun, 1)
    preempted = collections.Counter(event.entity_id for event in events if event.reason == "PREEMPTED")
    for task_id, retries in scenario.retries.items():
        # An actor's call that is queued behind another when the actor's node dies is sent again for free.
        if retries == 0 or (retries > 0 and task_id not in scenario.of_actors):
            assert scenario.world.runs[task_id] <= 1 + retries + (preempted[task_id] if retries else 0)


@pytest.mark.parametrize("seed", SEEDS[: max(3, len(SEEDS) // 20)])
def test_without_faults_every_task_runs_once_and_gives_its_values(seed):
    scenario = play(seed, faulty=False)
    assert scenario.errors == 0 and len(scenario.world.first_reads) > 10
    assert set(scenario.world.runs.values()) <= {0, 1}

"""Several jobs, each with a real owner, flood a simulated cluster. What each got is counted from its tasks' runs."""

import collections
import contextlib
import itertools
import os
import pickle

import pytest

from obsray.base import ids, resources
from obsray.runtime.owner.task import SUBMITTED, Recipe, Task
from obsray.runtime.scheduling import limits
from obsray.runtime.scheduling.terms import check_limits
from obsray.wire.messages import control, sharing
from obsray.wire.messages.base import Demand, Failure, JobConfig, Terms
from obsray.wire.messages.calls import Arguments, Callee
from tests.simulation.full_world import FullWorld
from tests.simulation.processes import Process, Program
from tests.simulation.world import NODE_TIMEOUT

SEEDS = range(int(os.environ.get("OBSRAY_TEST_SEEDS", 8)))


class Job:
    def __init__(self, world, name, user, at=0, priority=0, **most):
        self.world, node = world, world.nodes[f"node{at}"]
        self.config = JobConfig(name, "", node.node_id, terms=Terms(user, priority, check_limits(most), name))
        node.core.gcs.ask(control.StartJob(self.config, name, name, {}))
        self.driver = Process(node, name, driver=True, job=self.config)
        self.owner = self.driver.owner
        self.function = self.owner.leasing.new_function(name, b"code", [])
        self.tasks = {}

    def submit(self, count, seconds, cpus=1):
        queue = self.owner.leasing.queue_for(Demand(resources.to_units({"CPU": cpus})), {}, "")
        recipe, program = (
            Recipe(Callee("task", "f", 1), -1, self.function),
            Program(seconds, True, False, 0, 0),
        )
        for _ in range(count):
            task = Task(self.world.rng.randbytes(16).hex(), recipe, queue, pickle.dumps(program), None)
            task.returns = [self.driver.new_ref(ids.object_id(task.task_id, 1), self.driver.address)]
            self.tasks[task.task_id] = seconds * cpus
            self.owner.tasks.move(task, SUBMITTED)
            self.owner.tasks.admit(task)
        return self

    def begun(self):
        return sum(task_id in self.world.runs for task_id in self.tasks)

    def cpu_seconds(self):
        return sum(size for task_id, size in self.tasks.items() if task_id in self.world.runs)


@contextlib.contextmanager
def cluster(cpus, seed=0, faulty=False):
    with contextlib.closing(FullWorld(seed, faulty)) as world:
        for count in cpus:
            world.add_node({"CPU": count})
        world.run(0.2)
        yield world


def shares(world, jobs, seconds):
    """The CPU time that each user gets from now on."""
    used = collections.Counter()
    for job in jobs:
        used[job.config.terms.user] -= job.cpu_seconds()
    world.run(seconds)
    for job in jobs:
        used[job.config.terms.user] += job.cpu_seconds()
    return used


def assert_equal(used, capacity, in_use=0.85):
    assert all(abs(each * len(used) / used.total() - 1) < 0.1 for each in used.values()), used
    assert used.total() > in_use * capacity, used


@pytest.mark.parametrize("seconds", [0.05, 0.5])
@pytest.mark.parametrize(
    ("cpus", "homes"),
    [
        ([1], [0, 0, 0]), ([2], [0, 0, 0]), ([3], [0, 0, 0]), ([4], [0, 0, 0]),
        ([2, 2], [0, 0, 0]), ([0, 1, 1], [0, 0, 0]), ([1, 4], [0, 0, 1]), ([1, 2, 5], [0, 1, 2]),
    ],
    ids=str,
)  # fmt: skip
def test_three_users_who_flood_the_cluster_get_equal_shares(cpus, homes, seconds):
    with cluster(cpus) as world:
        jobs, window = [], max(6, 30 * seconds)
        for user, home in zip("abc", homes, strict=True):
            jobs.append(
                Job(world, user, user, home).submit(int(sum(cpus) * window / seconds * 0.7) + 80, seconds)
            )
            world.run(0.7)
        assert_equal(shares(world, jobs, window), sum(cpus) * window)


def test_shares_are_equal_on_many_nodes():
    with cluster([2] * 13) as world:
        jobs = [Job(world, user, user).submit(400, 0.5) for user in "abc"]
        world.run(2)
        assert_equal(shares(world, jobs, 10), 26 * 10)


@pytest.mark.parametrize("cpus", [[4], [2, 2]], ids=str)
def test_a_user_gains_nothing_by_more_jobs_and_those_jobs_share_too(cpus):
    with cluster(cpus) as world:
        jobs = [Job(world, f"job{n}", user).submit(300, 0.2) for n, user in enumerate("aaabc")]
        world.run(1)
        assert_equal(shares(world, jobs, 20), 4 * 20)
        assert_equal(collections.Counter({job: job.cpu_seconds() for job in jobs[:3]}), 0)


@pytest.mark.parametrize(
    "sizes", [{"a": (2, 1), "b": (0.2, 1), "c": (0.5, 1)}, {"a": (0.5, 1), "b": (0.5, 3)}], ids=str
)
def test_a_user_gains_nothing_by_longer_or_larger_tasks(sizes):
    with cluster([4]) as world:
        jobs = [Job(world, user, user).submit(600, *size) for user, size in sizes.items()]
        world.run(2)
        assert_equal(shares(world, jobs, 40), 4 * 40)


@pytest.mark.parametrize(
    ("cpus", "sizes"),
    [
        ([4], [(2, 1), (0.2, 1), (0.5, 3)]), ([4], [(2, 1), (0.2, 1), (0.5, 2)]),
        ([4], [(0.1, 1), (0.5, 1), (0.1, 4)]), ([4], [(0.1, 3), (0.7, 1), (0.3, 2)]),
        ([2], [(1, 0.5), (0.2, 1), (0.5, 2)]), ([4, 4], [(2, 1), (0.2, 3), (0.5, 2)]),
        ([4, 4], [(1, 1), (0.3, 4), (0.5, 2)]),
    ],
    ids=str,
)  # fmt: skip
def test_shares_are_equal_when_tasks_differ_in_both_length_and_size(cpus, sizes):
    with cluster(cpus) as world:
        jobs = [
            Job(world, user, user).submit(int(40 * sum(cpus) / (seconds * size)), seconds, size)
            for user, (seconds, size) in zip("abc", sizes, strict=True)
        ]
        world.run(2)
        # These sizes cannot always fill a node, and CPUs lie idle while they are gathered for a large task.
        assert_equal(shares(world, jobs, 60), sum(cpus) * 60, in_use=0.75)


@pytest.mark.parametrize(("user", "priority"), [("late", 0), ("a", 0), ("late", 1)])
@pytest.mark.parametrize("cpus", [[4], [2, 2]], ids=str)
def test_a_late_task_of_several_cpus_starts_within_one_tasks_length(cpus, user, priority):
    with cluster(cpus) as world:
        Job(world, "flood", "a").submit(200, 0.5)
        world.run(3.1)
        late = Job(world, "small", user, priority=priority).submit(1, 1, 2)
        world.run(0.5 + 0.2)  # Its worker has to start, too.
        assert late.begun()


@pytest.mark.parametrize("user", ["a", "late"])
@pytest.mark.parametrize(
    ("cpus", "flooders"), [([1], "a"), ([2], "abc"), ([0, 1, 1], "a"), ([2, 2], "ab")], ids=str
)
@pytest.mark.parametrize("seed", range(3))
def test_a_late_small_job_gets_the_next_cpu_that_comes_free(cpus, flooders, user, seed):
    with cluster(cpus, seed) as world:
        jobs = [Job(world, name, name).submit(200, 2) for name in flooders]
        world.run(7 + seed / 3)
        late = Job(world, "small", user).submit(1, 2)
        world.run(0.2)
        before = sum(job.begun() for job in jobs)
        while not late.begun():
            world.run(0.01)
        # Its user may have to wait for the other users' turns. Tasks also pass it while its worker starts.
        turns = len(flooders) - 1 if user in flooders else 0
        assert sum(job.begun() for job in jobs) - before <= sum(cpus) - 1 + turns


@pytest.mark.parametrize(("cpus", "home"), [([4], 0), ([2, 2], 0), ([1, 1, 2], 2)], ids=str)
def test_a_higher_priority_takes_every_cpu_that_comes_free_and_stops_no_task(cpus, home):
    with cluster(cpus) as world:
        low = Job(world, "low", "a").submit(100, 1)
        world.run(2.7)
        high = Job(world, "high", "b", home, priority=1).submit(40, 1)
        world.run(0.2)
        before = low.begun()
        while high.begun() < 37:
            world.run(0.01)
        assert low.begun() == before
        world.run(40)
        assert (low.begun(), high.begun(), set(world.runs.values())) == (100, 40, {1})


def messages_about_sharing(world):
    seen, send, request = collections.Counter(), world.send, world.gcs.request

    def note(message):
        seen.update([type(message).__name__] if type(message).__module__ == sharing.__name__ else [])

    world.send = lambda node_id, message: (note(message), send(node_id, message))
    world.gcs.request = lambda node_id, message, reply: (note(message), request(node_id, message, reply))
    return seen


def test_one_job_without_limits_causes_no_message_and_one_with_limits_none_for_each_task():
    with cluster([2, 2]) as world:
        seen, job = messages_about_sharing(world), Job(world, "job", "a").submit(500, 0.01)
        world.run(5)
        assert (job.begun(), seen) == (500, {})
    with cluster([2, 2]) as world:
        seen, job = messages_about_sharing(world), Job(world, "job", "a", CPU=3).submit(2000, 0.01)
        world.run(9)
        assert job.begun() == 2000
        assert seen.total() < 100


def test_what_a_node_is_sent_does_not_grow_with_the_nodes():
    def bytes_to_a_node(count):
        with cluster([1] * count) as world:
            sizes, send = [], world.send
            for user in "ab":
                Job(world, user, user).submit(count * 10, 1)
            world.run(2)
            world.send = lambda node_id, message: (
                node_id == "node1"
                and isinstance(message, sharing.Standings)
                and sizes.append(len(repr(message))),
                send(node_id, message),
            )
            world.run(2)
            return max(sizes), len(sizes)

    (few, _), (many, count) = bytes_to_a_node(3), bytes_to_a_node(24)
    assert many < 1.5 * few
    assert count <= 2 / 0.03 + 5


def held_by(world, account):
    """On the nodes that the cluster has not given up."""
    held = {}
    for node in world.nodes.values():
        if node.running and not any(
            e.name == "node.dead" and e.entity_id == node.node_id for e in world.events
        ):
            for lease in node.core.local.leases.values():
                if lease.worker is not None and lease.request.party[2] == account:
                    resources.add(held, limits.counted(lease.request.job.terms, lease.request.demand))
            for each in node.core.resources.reservations:
                if each.committed and each.terms.account == account:
                    resources.add(held, each.share.amounts)
    return held.get("CPU", 0) / resources.UNIT


@pytest.mark.parametrize("seed", SEEDS)
def test_a_limit_is_never_exceeded_under_faults_and_all_work_is_done_after_them(seed):
    with cluster([0, 2, 4, 4], seed, faulty=True) as world:
        rng, head, names = world.rng, world.nodes["node0"], (f"entity{n}" for n in itertools.count())
        jobs = [Job(world, "limited", "a", CPU=3), Job(world, "other", "b", priority=rng.choice([-1, 0, 1]))]
        config, actors, groups, most = jobs[0].config, [], [], [0]

        def check():
            most[0] = max(most[0], held_by(world, "limited"))
            assert most[0] <= 3

        def create_actor():
            actors.append(next(names))
            demand = Demand(resources.to_units({"CPU": rng.choice([0.5, 1, 2])}))
            head.core.gcs.ask(control.RegisterActor(control.ActorSpec(
                actors[-1], "A", config, "limited@node0@h:1", demand, max_restarts=-1, arguments=Arguments(b"")
            )))  # fmt: skip

        def create_group():
            groups.append(next(names))
            bundles = [{"CPU": resources.UNIT}] * rng.randint(1, 2)
            spec = control.GroupSpec(
                groups[-1], "limited", bundles, rng.choice(["PACK", "SPREAD"]), terms=config.terms
            )
            head.core.gcs.ask(control.CreateGroup(spec))

        def end_one():
            if actors and rng.random() < 0.6:
                head.core.gcs.ask(control.KillActor(actors.pop(0), Failure("KILLED", "")))
            elif groups:
                head.core.gcs.ask(control.RemoveGroup(groups.pop(0)))

        def other_node():
            return rng.choice(list(world.nodes.values())[1:])

        def crash_worker():
            node = other_node()
            if leases := [each for each in node.core.local.leases.values() if each.worker]:
                node.kill(rng.choice(leases), Failure("WORKER_DIED", ""))

        weights = {
            lambda: rng.choice(jobs).submit(rng.choice([1, 10]), rng.choice([0.01, 0.4]), rng.choice([1, 1, 2])): 8,
            create_actor: 2, create_group: 2, end_one: 5, crash_worker: 2, world.crash_gcs: 1.5,
            lambda: other_node().exit(): 0.3, lambda: world.add_node({"CPU": 2}): 0.5,
            lambda: world.partition(other_node(), rng.choice([1, NODE_TIMEOUT + 3])): 0.5,
            lambda: head.core.gcs.ask(control.DrainNode(other_node().node_id, "", 1)): 0.3,
        }  # fmt: skip
        world.after_step = check
        for action in rng.choices(list(weights), list(weights.values()), k=60):
            action()
            world.run(rng.expovariate(3))
        world.faulty = False
        world.add_node({"CPU": 4})
        world.run(NODE_TIMEOUT + 5)
        while actors or groups:
            end_one()
        jobs[0].submit(30, 0.2)
        world.run(90)

        assert most[0] == 3
        assert [job.begun() for job in jobs] == [len(job.tasks) for job in jobs]
        assert world.gcs.limits.held() == {}
        for node in (node for node in world.nodes.values() if node.running):
            assert (node.core.local.leases, node.core.queue.requests(), node.core.schedule()) == (
                {},
                [],
                False,
            )

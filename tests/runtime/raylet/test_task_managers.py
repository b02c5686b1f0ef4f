"""ClusterTaskManager and LocalTaskManager, with a clock and a worker pool that the test moves by hand."""

import mmap
import random
from types import SimpleNamespace

import pytest

from obsray.base.resources import to_units
from obsray.runtime.raylet.core import RayletCore
from obsray.runtime.raylet.leases import Request
from obsray.runtime.raylet.local_task_manager import PATIENCE, TIME_SLICE
from obsray.wire.call_progress import CallProgress
from obsray.wire.messages.base import Demand, Failure, JobConfig, NodeView


class Heard(Request):
    def __init__(self, requester, amounts, depth=0, **demand):
        super().__init__(
            requester, Demand(to_units(amounts), **demand), "f", JobConfig("job", "", "here"), {}
        )
        self.depth = depth
        self.heard = []

    def waiting(self, wait):
        self.heard.append(wait.reason)

    def spilled(self, node):
        self.heard.append(f"go to {node.node_id}")

    def failed(self, failure):
        self.heard.append(failure.reason)

    def granted(self, lease, worker):
        self.heard.append("granted")

    def lost(self, lease, started, failure):
        self.heard.append(f"lost after {started}")

    def wanted(self, lease):
        self.heard.append("wanted")

    def recalled(self, lease, started):
        self.heard.append(f"recalled after {started}")


def view_of(name, **amounts):
    return NodeView(name, to_units(amounts), to_units(amounts))


class Raylet:
    def __init__(self):
        self.time = 0.0
        self.starting, self.killed = [], []
        self.acquire = self.starting.append
        self.release = self.send_to_gcs = self.schedule_soon = lambda *_: None
        self.core = RayletCore(view_of("here", CPU=1), [], self, self, random.Random(0))

    def now(self):
        return self.time

    def kill(self, lease, failure, grace=0.0):
        self.killed.append(lease)

    def submit(self, *args, **demand):
        self.core.submit(request := Heard(*args, **demand))
        self.step()
        return request

    def step(self, seconds=0.0):
        self.time += seconds
        self.core.schedule()
        while self.starting:
            worker = SimpleNamespace(worker_id="w", progress=CallProgress(mmap.mmap(-1, 128), 0))
            self.core.local.worker_ready(self.starting.pop(), worker)


@pytest.fixture
def raylet():
    return Raylet()


def begin(request, number=1):
    return request.lease.worker.progress.begin(request.lease.number << 32 | number)


def test_infeasible_work_is_told_once_counted_as_demand_and_sent_to_a_node_that_joins(raylet):
    request = raylet.submit("a", {"GPU": 1})
    raylet.step(5)
    assert [(each.count, each.reason) for each in raylet.core.queue.backlog()] == [(1, "INFEASIBLE")]
    raylet.core.nodes.update(view_of("there", GPU=1))
    raylet.step()
    assert request.heard == ["INFEASIBLE", "go to there"]
    assert not raylet.core.queue


def test_work_spills_only_as_far_as_the_other_node_has_room(raylet):
    raylet.core.nodes.update(view_of("there", CPU=1))
    requests = [raylet.submit("a", {"CPU": 1}) for _ in range(3)]
    assert [request.heard for request in requests] == [["granted"], ["go to there"], []]
    raylet.step(PATIENCE)
    assert requests[2].heard == ["RESOURCES_BUSY"]


def test_work_tied_to_a_node_that_is_gone_fails(raylet):
    assert raylet.submit("a", {"CPU": 1}, strategy="NODE", target="gone").heard == ["UNSCHEDULABLE"]


def test_deeper_tasks_go_first_and_requesters_take_turns(raylet):
    running = raylet.submit("z", {"CPU": 1})
    waiting = [
        raylet.submit(who, {"CPU": 1}, depth) for who, depth in (("a", 0), ("a", 0), ("b", 0), ("c", 1))
    ]
    order = []
    for _ in waiting:
        raylet.core.local.give_back(running.lease)
        raylet.step()
        (running,) = (lease.request for lease in raylet.core.local.leases.values())
        order.append(running.requester)
    assert order == ["c", "a", "b", "a"]


def test_a_lease_is_asked_for_then_recalled_and_ends_with_its_running_call(raylet):
    holder = raylet.submit("a", {"CPU": 1})
    assert begin(holder)
    other = raylet.submit("b", {"CPU": 1})
    raylet.step(TIME_SLICE * 2)
    assert holder.heard == ["granted", "wanted", "recalled after 1"]
    assert not begin(holder, 2)
    assert "granted" not in other.heard
    holder.lease.worker.progress.finish(holder.lease.number << 32 | 1)
    raylet.step()
    raylet.step()
    assert other.heard[-1] == "granted"


def test_a_blocked_task_lends_its_cpu(raylet):
    parent = raylet.submit("a", {"CPU": 1})
    assert begin(parent)
    raylet.core.local.set_blocked(parent.lease, True)
    assert raylet.submit("b", {"CPU": 1}).heard == ["granted"]
    assert raylet.submit("c", {"CPU": 1}).heard == []


def test_a_death_says_how_many_calls_began_and_frees_the_resources_once(raylet):
    request = raylet.submit("a", {"CPU": 1})
    assert begin(request, 3)
    raylet.core.local.terminate(request.lease, failure := Failure("PREEMPTED", ""))
    assert raylet.killed == [request.lease]
    for _ in range(2):
        raylet.core.local.worker_died(request.lease, failure)
    assert request.heard == ["granted", "recalled after 3", "lost after 3"]
    assert raylet.core.resources.node.available == to_units({"CPU": 1})


def test_tasks_behind_a_worker_that_is_starting_still_count_as_demand():
    raylet, request = Raylet(), Heard("owner", {"CPU": 1})
    request.backlog = 12
    raylet.core.submit(request)
    raylet.core.schedule()
    assert len(raylet.starting) == 1
    assert [each.count for each in raylet.core.queue.backlog()] == [11]

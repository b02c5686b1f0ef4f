"""Priorities, shares and limits for actors, placement groups and nested tasks, which the test moves by hand."""

import cProfile
import random

import pytest

from obsray.base.resources import UNIT, to_floats
from obsray.runtime.scheduling.shares import Excess, Shares
from obsray.wire.messages import control
from obsray.wire.messages.base import Failure
from tests.runtime.scheduling.rig import Rig

KINDS = pytest.mark.parametrize("kind", ["task", "actor", "group"])
CPU = {"CPU": 1}


class Work:
    """A task, an actor or a placement group that lasts until it is ended."""

    def __init__(self, rig, kind, job, amounts=CPU, **demand):
        self.rig, self.kind, self.name = rig, kind, f"{job.job_id}-{rig.time}"
        if kind == "task":
            self.task = rig.task(amounts, None, job=job, **demand)
        else:
            getattr(rig, kind)(self.name, amounts, job=job, **demand)
        rig.run(0.3)
        rig.time += 1e-6

    def started(self):
        if self.kind == "task":
            return self.task.began is not None
        return self.name in self.rig.happened("actor.alive") + self.rig.happened("placement_group.created")

    def end(self):
        if self.kind == "task":
            self.task.finish()
        elif self.kind == "actor":
            self.rig.kill(self.name)
        else:
            self.rig.ask(control.RemoveGroup(self.name))

    def wait(self):
        if self.kind == "task":
            return self.task.told
        return [event for event in self.rig.events if event.entity_id == self.name][-1]


def on(node):
    return {"strategy": "NODE", "target": node}


@KINDS
@pytest.mark.parametrize("other", ["task", "actor", "group"])
@pytest.mark.parametrize("freed", [0, 1])
@pytest.mark.parametrize("why", ["priority", "holds less"])
def test_what_comes_free_on_any_node_goes_to_the_better_job_though_the_other_asked_first(
    kind, other, freed, why
):
    rig = Rig(CPU, CPU)
    first = rig.job("first", "ada")
    better = rig.job("better", "ada", priority=1) if why == "priority" else rig.job("better", "bo")
    holders = [Work(rig, "actor", first, **on(node)) for node in rig.nodes]
    earlier = [Work(rig, other, first, **({} if other == "group" else on(node))) for node in rig.nodes]
    rig.run(2)
    later = Work(rig, kind, better)
    rig.run(1)
    assert earlier[0].wait().attributes["ahead"]["job"] == "better"
    assert later.wait().attributes["jobs"] == [
        {"job": "first", "user": "ada", "priority": 0, "resources": {"CPU": 2}}
    ]
    holders[freed].end()
    rig.run(1)
    assert [each.started() for each in (later, *earlier)] == [True, False, False]
    later.end()
    assert rig.run(2, lambda: any(each.started() for each in earlier))


@KINDS
def test_large_work_is_not_starved_by_its_users_own_small_tasks_or_anothers(kind):
    rig, rng = Rig({"CPU": 4}), random.Random(0)
    jobs = [rig.job(user, user) for user in ("ada", "bo")]
    for job in jobs:
        rig.stream(CPU, lambda: rng.uniform(0.3, 0.7), width=8, job=job)
    rig.run(2)
    assert rig.run(6, Work(rig, kind, jobs[0], {"CPU": 4}).started)


@KINDS
@pytest.mark.parametrize("priority", [0, 1])
def test_large_work_of_a_late_job_is_not_passed_by_a_flood_of_small_tasks(kind, priority):
    rig, rng = Rig({"CPU": 4}), random.Random(0)
    rig.stream(CPU, lambda: rng.uniform(0.1, 0.2), width=8, job=rig.job("flood", "ada"))
    job = rig.job("late", "bo", priority=priority)
    rig.run(2)
    assert rig.run(0.6, Work(rig, kind, job, {"CPU": 4}).started)


@KINDS
def test_a_higher_priority_that_cannot_start_keeps_nothing_idle(kind):
    rig = Rig({"CPU": 4}, {"CPU": 4})
    low, high = rig.job("low"), rig.job("high", priority=1)
    for node in rig.nodes:
        Work(rig, "actor", low, **on(node))
    stuck = Work(rig, kind, high, {"CPU": 4})
    done = rig.stream(CPU, lambda: 0.5, width=12, job=low)
    rig.run(20)
    assert not stuck.started()
    assert len(done) > 0.9 * 6 * 20 / 0.5


def test_a_group_over_several_nodes_with_a_higher_priority_passes_a_flood_and_an_older_group():
    rig = Rig({"CPU": 2}, {"CPU": 2})
    low, high = rig.job("low"), rig.job("high", priority=1)
    tasks = [Work(rig, "task", low, {"CPU": 2}) for _ in rig.nodes]
    for node in rig.nodes:
        rig.stream(CPU, lambda: 0.5, job=low, at=node)
    for name, job in (("older", low), ("urgent", high)):
        rig.group(name, {"CPU": 2}, {"CPU": 2}, strategy="STRICT_SPREAD", job=job)
        rig.run(1.6)
    for task in tasks:
        task.end()
    rig.run(10)
    assert rig.happened("placement_group.created") == ["urgent"]


def test_ten_times_the_queued_jobs_cost_ten_times_as_much_and_no_more_events():
    def cost(count):
        rig, profile = Rig({"slots": 2}), cProfile.Profile()
        for number in range(count):
            rig.actor(f"actor{number}", {"slots": 1}, job=rig.job(f"job{number}", f"user{number % 5}"))
        rig.run(2)
        before = len(rig.events)
        rig.kill(rig.happened("actor.alive")[0])
        profile.runcall(rig.run, 1)
        assert len(rig.happened("actor.alive")) == 3
        return sum(entry.callcount for entry in profile.getstats()), len(rig.events) - before

    (calls, _), (more_calls, events) = cost(15), cost(150)
    assert more_calls <= 12 * calls
    assert events <= 40


def test_holding_gpus_costs_no_turn_at_cpus_and_an_idle_cluster_no_turn_later():
    ada, bo, cpu = (0, "ada", "a"), (0, "bo", "b"), {"CPU": UNIT}
    held, excess = {ada: {"GPU": UNIT}, bo: {"CPU": UNIT}}, Excess()
    excess.advance(held, {bo: cpu}, 3600)
    assert excess.of == {}
    assert Shares({"CPU": 8 * UNIT, "GPU": UNIT}, held, {}, {}).in_order([(bo, cpu), (ada, cpu)]) == [1, 0]


@KINDS
@pytest.mark.parametrize("holder", ["task", "actor", "group"])
def test_every_kind_counts_against_the_limit_on_any_node_even_after_the_gcs_restarts(kind, holder):
    rig = Rig({"CPU": 2}, {"CPU": 2})
    job = rig.job("job", CPU=2)
    first = Work(rig, holder, job, {"CPU": 2})
    rig.start_gcs()
    second = Work(rig, kind, job)
    rig.run(5)
    assert (first.started(), second.started(), second.wait().reason) == (True, False, "JOB_LIMIT")
    details = second.wait().attributes
    assert (details["max_resources"], details["held"], len(details["holders"])) == ({"CPU": 2}, {"CPU": 2}, 1)
    assert Work(rig, kind, rig.job("another", CPU=2)).started()
    first.end()
    assert rig.run(0.3, second.started)


def test_a_new_gcs_grants_nothing_until_every_node_has_said_what_it_holds():
    rig = Rig(CPU, CPU)
    job = rig.job("job", CPU=1)
    Work(rig, "task", job, **on("node1"))
    rig.nodes["node1"].in_touch = False
    rig.start_gcs()
    second = Work(rig, "task", job)
    assert not rig.run(5, second.started)
    assert Work(rig, "task", rig.job("unlimited")).started()


def test_a_restarting_actor_and_a_detached_one_stay_within_the_limit_of_their_job():
    rig = Rig({"CPU": 4})
    job = rig.job("job", CPU=1)
    job.detached_actor = "keeper"
    rig.actor("keeper", CPU, job=job, restarts=-1)
    rig.run(0.3)
    rig.ask(control.FinishJob("job"))
    rig.ask(control.KillActor("keeper", Failure("KILLED", ""), restart=True, request_id="once"))
    rig.run(1)
    assert rig.happened("actor.alive") == ["keeper"] * 2
    assert not rig.run(3, Work(rig, "task", job).started)


def test_work_in_a_placement_group_is_not_counted_twice():
    rig = Rig({"CPU": 4})
    job = rig.job("job", CPU=2)
    group = Work(rig, "group", job, {"CPU": 2})
    assert all(
        Work(rig, kind, job, strategy="GROUP", target=group.name).started() for kind in ("task", "actor")
    )


def test_a_blocked_parent_lends_its_cpu_and_goes_on_first_once_the_limit_allows():
    rig, resumed = Rig({"CPU": 4}), []
    job = rig.job("job", CPU=1)
    parent = Work(rig, "task", job).task
    children = [Work(rig, "task", job, depth=1) for _ in range(2)]
    parent.block()
    rig.run(0.1)
    parent.resume(lambda: resumed.append(True))
    rig.run(5)
    assert ([each.started() for each in children], resumed) == ([True, False], [])
    children[0].end()
    rig.run(1)
    assert ([each.started() for each in children], resumed) == ([True, False], [True])


@KINDS
def test_large_work_is_not_starved_within_a_limit(kind):
    rig, rng = Rig({"CPU": 4}, {"CPU": 4}), random.Random(0)
    job = rig.job("job", CPU=3)
    rig.stream(CPU, lambda: rng.uniform(0.3, 0.7), width=8, depth=1, job=job)
    rig.run(2)
    assert rig.run(3, Work(rig, kind, job, {"CPU": 3}).started)


@KINDS
@pytest.mark.parametrize("obstacle", ["its own actor", "no such node", "another job"])
def test_work_that_cannot_start_holds_up_none_of_its_jobs_other_work(kind, obstacle):
    rig = Rig({"CPU": 8, "GPU": 1})
    job = rig.job("job", CPU=3)
    Work(rig, "actor", job)
    Work(rig, "actor", rig.job("other"), {"GPU": 1})
    needs = {
        "its own actor": {"CPU": 3},
        "no such node": {"CPU": 2, "TPU": 1},
        "another job": {"CPU": 2, "GPU": 1},
    }
    stuck = Work(rig, kind, job, needs[obstacle])
    done = rig.stream(CPU, lambda: 0.5, width=8, job=job)
    rig.run(10)
    assert not stuck.started()
    assert 0.9 * 2 * 10 / 0.5 < len(done) <= 2 * 10 / 0.5


def test_work_that_needs_more_than_the_limit_fails_even_if_no_node_could_run_it():
    rig = Rig(CPU)
    job = rig.job("job", CPU=2, GPU=0)
    task, actor = Work(rig, "task", job, {"GPU": 1}), Work(rig, "actor", job, {"CPU": 3})
    assert (task.task.failure.reason, actor.wait().reason) == ("UNSCHEDULABLE", "UNSCHEDULABLE")
    assert "max_resources allows GPU: 0" in task.task.failure.message


def test_the_autoscaler_is_shown_only_the_demand_that_the_limit_allows():
    rig, states = Rig({"CPU": 2}), []
    job = rig.job("job", CPU=6)
    for number in range(20):
        rig.actor(f"actor{number}", CPU, job=job)
    rig.run(1)
    for number in range(3):
        rig.group(f"group{number}", {"CPU": 3}, job=job)
    rig.nodes["node0"].report(whole=True)
    rig.nodes["node0"].core.gcs.ask(control.GetClusterState(), states.append)
    rig.run(0.1)
    assert [each.group_id for each in states[0].pending_groups] == ["group0"]
    assert [(each.count, each.reason) for each in states[0].backlog] == [
        (1, "RESOURCES_BUSY"),
        (17, "JOB_LIMIT"),
    ]
    assert to_floats(states[0].limited["job"]) == {"CPU": 2}

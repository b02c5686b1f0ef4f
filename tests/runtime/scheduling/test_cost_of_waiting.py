"""Ten times the waiting work costs at most 15 times the function calls and the events."""

import cProfile
import random

import pytest

from obsray.wire.messages import control
from tests.runtime.scheduling.rig import Rig

NODE = {"CPU": 2, "memory": 100_000}


def finish(rig, count, submit):
    done = []
    for number in range(count):
        submit(number, done.append)
    assert rig.run(1000, lambda: len(done) == count)


def tasks_with_their_own_memory(rig, count):
    finish(rig, count, lambda n, then: rig.task({"CPU": 1, "memory": 100 + n}, then=then))


def tasks_with_their_own_label_selectors(rig, count):
    finish(rig, count, lambda n, then: rig.task({"CPU": 1}, then=then, selectors=[{"zone": f"!z{n}"}]))


def tasks_that_memory_holds_back(rig, count):
    rng = random.Random(0)
    amounts = [{"CPU": rng.choice([0.5, 1, 2]), "memory": rng.randint(20_000, 90_000)} for _ in range(count)]
    finish(rig, count, lambda n, then: rig.task(amounts[n], then=then))


def infeasible_tasks_beside_work(rig, count):
    for number in range(count):
        rig.task({f"device{number}": 1})
        rig.actor(f"actor{number}", {"memory": 200_000 + number})
        rig.group(f"group{number}", {"CPU": 3 + number})
    tasks_with_their_own_memory(rig, count)


def tasks_that_actors_hold_back_beside_work(rig, count):
    rig.actor("resident", {"memory": 60_000})
    rig.run(0.1)
    for number in range(count):
        rig.task({"CPU": 1, "memory": 50_000 + number})
    rig.run(1.1)
    tasks_with_their_own_memory(rig, count)


def in_turn(rig, count, event_name, create, end):
    ended = []

    def on_event(event):
        if event.name == event_name:
            rig.later(0.02, lambda: (ended.append(event.entity_id), end(event.entity_id)))

    rig.on_event = on_event
    for number in range(count):
        create(number)
    assert rig.run(1000, lambda: len(ended) == count)


def actors(rig, count):
    in_turn(rig, count, "actor.alive", lambda n: rig.actor(f"a{n}", {"CPU": 1, "memory": 1 + n}), rig.kill)


def groups(rig, count, bundle=lambda n: {"CPU": 1}):
    def remove(name):
        rig.ask(control.RemoveGroup(name))

    in_turn(rig, count, "placement_group.created", lambda n: rig.group(f"g{n}", bundle(n)), remove)


def groups_with_their_own_memory(rig, count):
    groups(rig, count, lambda n: {"CPU": 0.1, "memory": 40_000 + n})


def tasks_and_actors_that_wait_for_their_groups(rig, count):
    def submit(number, then):
        def done(task):
            rig.ask(control.RemoveGroup(task.demand.target))
            then(task)

        rig.group(f"g{number}", {"CPU": 2})
        rig.actor(f"a{number}", {"CPU": 1}, strategy="GROUP", target=f"g{number}")
        rig.task({"CPU": 1}, then=done, strategy="GROUP", target=f"g{number}")

    finish(rig, count, submit)


def cost(work, count):
    rig, profile = Rig(NODE), cProfile.Profile()
    profile.runcall(work, rig, count)
    return sum(entry.callcount for entry in profile.getstats()), len(rig.events) + rig.waits_told + count


@pytest.mark.parametrize(
    "work",
    [
        tasks_with_their_own_memory,
        tasks_with_their_own_label_selectors,
        tasks_that_memory_holds_back,
        infeasible_tasks_beside_work,
        tasks_that_actors_hold_back_beside_work,
        actors,
        groups,
        groups_with_their_own_memory,
        tasks_and_actors_that_wait_for_their_groups,
    ],
)
def test_cost_grows_with_the_work(work):
    (calls, events), (more_calls, more_events) = cost(work, 70), cost(work, 700)
    assert more_calls <= 15 * calls
    assert more_events <= 15 * events

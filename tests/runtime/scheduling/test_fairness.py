"""Whoever has waited longest has room kept for it, unless that room cannot come."""

import random

import pytest

from obsray.base.resources import add
from obsray.runtime.raylet.lifetimes import TASK_SECONDS
from obsray.runtime.scheduling.fit_queue import FitQueue
from obsray.wire.messages import control
from tests.runtime.scheduling.rig import Rig


def about(seconds, seed=0):
    rng = random.Random(seed)
    return lambda: seconds * rng.uniform(0.6, 1.4)


def large(rig, kind, amounts):
    """Returns a function that says whether it has started."""
    if kind == "task":
        task = rig.task(amounts)
        return lambda: task.began is not None
    getattr(rig, kind)("large", amounts)
    return lambda: "large" in rig.happened("actor.alive" if kind == "actor" else "placement_group.created")


KINDS = pytest.mark.parametrize("kind", ["task", "actor", "group"])


@KINDS
@pytest.mark.parametrize(("seconds", "within"), [(0.05, 2), (0.5, 3), (20, 90)])
def test_large_work_is_not_starved_by_a_stream_of_deeper_small_tasks(kind, seconds, within):
    rig = Rig({"CPU": 4})
    rig.stream({"CPU": 1}, about(seconds), width=8, depth=1)
    rig.run(3 * seconds)
    assert rig.run(within, large(rig, kind, {"CPU": 4}))


@KINDS
def test_nothing_is_kept_for_what_actors_rule_out_and_the_next_in_line_gets_its_turn(kind):
    rig = Rig({"CPU": 4})
    rig.actor("resident", {"CPU": 1})
    rig.run(0.1)
    done = rig.stream({"CPU": 1}, about(0.1), width=8)
    started = large(rig, kind, {"CPU": 4})
    rig.run(20)
    assert not started()
    assert len(done) > 0.95 * 3 * 20 / 0.1
    rig.group("next", {"CPU": 3})
    assert rig.run(5, lambda: "next" in rig.happened("placement_group.created"))


@KINDS
def test_a_task_that_polls_for_small_work_is_not_deadlocked_by_a_claim(kind):
    rig = Rig({"CPU": 2})
    poller = rig.task({"CPU": 1}, seconds=None)
    rig.run(0.1)
    started = large(rig, kind, {"CPU": 2})
    rig.run(2)
    small = rig.task({"CPU": 1}, then=lambda _: poller.finish())
    rig.run(0.5)
    assert (small.began, [each["label"] != "" for each in small.told.attributes["kept_for"]]) == (
        None,
        [True],
    )
    assert rig.run(TASK_SECONDS, started)


def test_nothing_is_kept_for_what_a_blocked_task_holds():
    rig = Rig({"CPU": 1, "GPU": 1})
    parent = rig.task({"CPU": 1, "GPU": 1}, seconds=None)
    rig.run(0.1)
    rig.task({"CPU": 1, "GPU": 1})
    rig.run(1.5)
    parent.block()
    child = rig.task({"CPU": 1}, depth=1)
    assert rig.run(0.1, lambda: child.done)


@KINDS
def test_large_work_is_not_starved_by_small_tasks_that_spend_their_short_lives_blocked(kind):
    rig = Rig({"CPU": 1, "GPU": 2})
    rig.stream({"GPU": 1}, about(0.5), width=8)
    local = rig.nodes["node0"].core.local

    def block_them_all():
        for lease in list(local.leases.values()):
            if lease.worker and not lease.blocked and lease.request.actor_id is None:
                local.set_blocked(lease, True)

    rig.every(0.001, block_them_all)
    rig.run(2)
    assert rig.run(5, large(rig, kind, {"GPU": 2}))


def test_nothing_is_kept_for_a_device_that_actors_have_split():
    rig = Rig({"CPU": 1, "GPU": 2})
    for name in "ab":
        rig.actor(name, {"GPU": 0.6})
    rig.run(0.1)
    split = rig.task({"CPU": 1, "GPU": 0.8})
    rig.run(2)
    small = rig.task({"CPU": 1})
    assert rig.run(0.1, lambda: small.done)
    rig.kill("a")
    assert rig.run(0.1, lambda: split.done)


def test_parents_that_have_waited_long_do_not_pile_up_ahead_of_their_children():
    rig, blocked, most = Rig({"CPU": 2}), set(), [0]

    def fan_out(parent):
        left = set()

        def child_done(child):
            left.remove(child)
            if not left:
                blocked.remove(parent)
                parent.finish()

        left.update(rig.task({"CPU": 1}, 1, child_done, who=parent, depth=1) for _ in range(10))
        parent.block()
        blocked.add(parent)
        most[0] = max(most[0], len(blocked))

    parents = [rig.task({"CPU": 1}, seconds=None) for _ in range(40)]
    for parent in parents:
        parent.on_start = lambda parent=parent: fan_out(parent)
    assert rig.run(300, lambda: all(parent.done for parent in parents))
    assert most[0] <= 12


def test_a_large_task_is_not_starved_inside_a_placement_group():
    rig, inside = Rig({"CPU": 2}), {"strategy": "GROUP", "target": "g"}
    rig.group("g", {"CPU": 2})
    rig.stream({"CPU": 1}, about(0.5), **inside)
    rig.run(2)
    task = rig.task({"CPU": 2}, **inside)
    assert rig.run(3, lambda: task.done)


@KINDS
def test_large_work_waits_where_only_tasks_are_in_its_way(kind):
    rig = Rig({"CPU": 2}, {"CPU": 2})
    rig.actor("resident", {"CPU": 1}, strategy="NODE", target="node0")
    rig.run(0.1)
    rig.stream({"CPU": 1}, about(0.5), width=8, at="node1")
    rig.run(2)
    assert rig.run(4, large(rig, kind, {"CPU": 2}))


def test_groups_that_span_busy_nodes_get_their_turns():
    rig = Rig({"CPU": 2}, {"CPU": 2})
    rig.on_event = lambda e: e.name.endswith(".created") and rig.ask(control.RemoveGroup(e.entity_id))
    for node in rig.nodes:
        rig.stream({"CPU": 1}, about(0.5), width=8, at=node)
    rig.run(2)
    for name in "ab":
        rig.group(name, {"CPU": 2}, {"CPU": 2}, strategy="STRICT_SPREAD")
    assert rig.run(8, lambda: rig.happened("placement_group.created") == ["a", "b"])


def test_a_large_group_is_not_starved_by_a_stream_of_small_ones():
    rig, seconds, numbers = Rig({"CPU": 4}), about(2), iter(range(10_000))

    def replace(event):
        if event.name.endswith(".created") and event.entity_id != "large":
            rig.later(seconds(), lambda: rig.ask(control.RemoveGroup(event.entity_id)))
            rig.group(f"small{next(numbers)}", {"CPU": 1})

    rig.on_event = replace
    for _ in range(4):
        rig.group(f"small{next(numbers)}", {"CPU": 1})
    rig.run(5)
    assert rig.run(15, large(rig, "group", {"CPU": 4}))


@pytest.mark.parametrize("seed", range(5))
def test_equal_groups_are_placed_in_order_though_tasks_and_a_restart_get_in_between(seed):
    rig, seconds = Rig({"CPU": 2}), about(0.1, seed)
    rig.stream({"CPU": 0.5}, seconds, width=1)

    def remove_soon(event):
        if event.name.endswith(".created"):
            rig.later(seconds(), lambda: rig.ask(control.RemoveGroup(event.entity_id)))

    rig.on_event, names = remove_soon, [f"g{number}" for number in range(30)]
    for name in names:
        rig.group(name, {"CPU": 1})
    rig.later(0.5 + seed / 7, rig.start_gcs)
    assert rig.run(100, lambda: len(rig.happened("placement_group.removed")) == len(names))
    assert rig.happened("placement_group.created") == names


@pytest.mark.parametrize("seed", range(20))
def test_everything_that_fits_runs_and_nothing_is_given_twice_or_left_claimed(seed):
    rng = random.Random(seed)
    rig = Rig(*({"CPU": rng.choice([2, 4]), "GPU": 2, "memory": 100} for _ in range(rng.randint(1, 3))))
    rig.group("g", {"CPU": 1}, {"CPU": 0.5})
    tasks = []
    for _ in range(60):
        amounts = {
            "CPU": rng.choice([0.1, 0.5]),
            "memory": rng.randint(0, 100),
            "GPU": rng.choice([0, 0.6, 2]),
        }
        node = rng.choice(list(rig.nodes))
        options = rng.choice([
            {}, {"strategy": "SPREAD"}, {"strategy": "NODE", "target": node},
            {"strategy": "NODE", "target": node, "soft": True, "if_busy": "spill"},
            {"strategy": "GROUP", "target": "g", "bundle": rng.choice([-1, 0, 1])},
        ])  # fmt: skip
        amounts = {"CPU": amounts["CPU"]} if "bundle" in options else amounts
        tasks.append(
            rig.task(amounts, rng.expovariate(1), who=rng.randint(1, 5), depth=rng.randint(0, 2), **options)
        )
        rig.run(rng.expovariate(10))
        for each in rig.nodes.values():
            assert min(each.core.resources.node.available.values()) >= 0
    assert rig.run(300, lambda: all(task.done for task in tasks))
    rig.run(1)
    for node in rig.nodes.values():
        view = node.core.view
        assert (add(dict(view.available), view.lasting), view.claimed, len(node.core.queue)) == (
            view.total,
            {},
            0,
        )


@pytest.mark.parametrize("seed", range(10))
def test_the_queue_finds_the_first_entry_that_fits(seed):
    rng, queue, entries = random.Random(seed), FitQueue(), {}
    for _ in range(300):
        if (place := rng.randrange(100)) in entries:
            queue.remove(place)
            del entries[place]
        else:
            entries[place] = (rng.randrange(20), rng.randrange(20))
            queue.add(place, entries[place], place)
        room, after = (rng.randrange(12), rng.randrange(12)), rng.randrange(-1, 100)

        def fits(needs, room=room):
            return needs[0] <= room[0] and needs[1] <= room[1]

        assert queue.first(fits, after) == min(
            (p for p in entries if p > after and fits(entries[p])), default=None
        )
        assert list(queue) == sorted(entries)

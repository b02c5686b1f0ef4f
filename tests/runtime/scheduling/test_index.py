"""The index gives the answers of a look at every node, at a cost that does not grow with them."""

import cProfile
import random

import pytest
from msgspec.structs import replace

from obsray.base.resources import UNIT
from obsray.runtime.scheduling.outcomes import CLAIM, Busy, Infeasible, explain
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.runtime.scheduling.scheduler import ClusterResourceScheduler
from obsray.wire.messages.base import Bundle, Demand, Holder, NodeView
from tests.runtime.scheduling.plain_scan import PlainScan, likeliest

CONDITIONS = ["a", "!a", "in(a,b)", "!in(b,c)", "*", "!*", "d"]


def amounts(rng, chance=0.5):
    sizes = {
        "CPU": UNIT * rng.randint(1, 4),
        "memory": rng.randint(1, 2**50),
        "GPU": UNIT // rng.randint(1, 2),
    }
    return {name: sizes[name] for name in rng.sample(sorted(sizes), 3) if rng.random() < chance}


def new_node(rng):
    node_id = rng.choice(["", "a-long-common-start"]) + f"{rng.getrandbits(40):x}"
    labels = {key: rng.choice("abc") for key in ("zone", "rack") if rng.random() < 0.7}
    return NodeView(node_id, total := amounts(rng, 0.8), dict(total), labels)


def in_use(rng, view, fullness):
    def left(total):
        shares = [0, 0, -0.25] if rng.random() < fullness else [0.25, 0.5, 1, rng.random()]
        return {name: int(units * rng.choice(shares)) for name, units in total.items()}

    bundles = [
        Bundle(rng.choice("gh"), index, total := amounts(rng, 0.9), left(total), amounts(rng, 0.1))
        for index in rng.sample(range(3), rng.randint(0, 2))
    ]
    holders = [
        Holder(
            rng.choice(["worker", "actor", CLAIM]),
            str(rng.random()),
            "f",
            amounts(rng),
            rng.choice([None, "g"]),
        )
        for _ in range(rng.randint(0, 4))
    ]
    return replace(
        view, available=left(view.total), bundles=bundles, holders=holders, claimed=amounts(rng, 0.2),
        lasting=amounts(rng, 0.3), version=view.version + 1,
    )  # fmt: skip


def any_demand(rng, node_ids):
    strategy = rng.choice(["DEFAULT", "DEFAULT", "SPREAD", "NODE", "GROUP"])
    selectors = [
        {key: rng.choice(CONDITIONS) for key in rng.sample(["zone", "rack"], rng.randint(0, 2))}
        for _ in range(rng.choice([0, 0, 1, 2]))
    ]
    return Demand(
        amounts(rng) | rng.choice([{}] * 8 + [{"CPU": 0}, {"rare": 1}]), strategy,
        rng.choice("ghi" if strategy == "GROUP" else node_ids), rng.random() < 0.7, rng.randint(-1, 2), selectors,
        amounts(rng, 0.1), rng.choice([None, None, *node_ids[:2]]), rng.choice(["wait", "spill", "fail"]),
    )  # fmt: skip


def disturb(rng, nodes, size, fullness, now):
    view = nodes.reported(rng.choice(list(nodes.live))) if nodes.live else None
    if view is None or len(nodes.live) < size:
        nodes.update(in_use(rng, new_node(rng), fullness))
    elif (dice := rng.random()) < 0.4:
        nodes.update(replace(view, state="DEAD" if dice < 0.35 else "DRAINING"))
    elif dice < 0.6:
        nodes.debit(view.node_id, amounts(rng), now)
    else:
        nodes.update(in_use(rng, view, fullness))
    nodes.expire_debits(now)


@pytest.mark.parametrize("seed", range(12))
def test_every_choice_and_explanation_is_that_of_the_plain_scan(seed):
    rng, nodes = random.Random(seed), ClusterResourceManager()
    size, fullness = [1, 4, 30, 70][seed % 4], [0.2, 0.9, 1][seed % 3]
    indexed, plain = (kind(nodes, random.Random(seed)) for kind in (ClusterResourceScheduler, PlainScan))
    for step in range(400):
        for _ in range(rng.randint(0, 4)):
            disturb(rng, nodes, size, fullness, step / 20)
        node_ids = [*nodes.live, "gone"]
        demand, home, stay = any_demand(rng, node_ids), rng.choice([*node_ids, None]), rng.random() < 0.3
        got, expected = (each.place(demand, home, stay=stay) for each in (indexed, plain))
        assert type(got) is type(expected)
        assert type(indexed.obstacle(demand)) is type(plain.obstacle(demand))
        if not isinstance(got, Busy | Infeasible):
            assert got == expected
            continue
        assert dict(got.objections) == expected.objections
        for detailed in (True, False):
            wanted = {**demand.capacity, **demand.resources}
            told, due = (explain(each, wanted, demand.group, detailed=detailed) for each in (got, expected))
            assert repr(told) == repr(due)
        if isinstance(got, Busy):
            assert list(got.capable) == expected.capable
            hopeful = likeliest(demand, expected)
            names = [node.node_id for node in hopeful]
            assert indexed.where_to_wait(demand, got, home) == (home if home in names else names[0])
            most = max(hopeful, key=lambda node: sum(holder.entity == "worker" for holder in node.holders))
            assert indexed.soonest(demand, got) == most.node_id


def test_ten_times_the_nodes_cost_no_more_calls():
    def calls(count):
        rng, nodes, profile = random.Random(0), ClusterResourceManager(), cProfile.Profile()
        for _ in range(count):
            nodes.update(in_use(rng, replace(new_node(rng), node_id=rng.randbytes(8).hex()), 0.9))
        scheduler, node_ids = ClusterResourceScheduler(nodes, rng), list(nodes.live)
        nodes.index()
        for _ in range(300):
            demand = replace(any_demand(rng, node_ids), strategy=rng.choice(["DEFAULT", "SPREAD"]))
            if isinstance(outcome := profile.runcall(scheduler.place, demand, None), Busy | Infeasible):
                profile.runcall(explain, outcome, demand.resources)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1000) < 1.5 * calls(100)

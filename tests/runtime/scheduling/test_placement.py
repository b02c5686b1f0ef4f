"""The view of the nodes, the policies, and the placing of bundles."""

import collections
import random

import pytest
from hypothesis import given, strategies as st
from msgspec.structs import replace

from obsray.base import resources
from obsray.base.resources import to_units
from obsray.runtime.scheduling.bundles import Stuck, place_bundles
from obsray.runtime.scheduling.outcomes import Busy, Impossible, Infeasible, Placed, explain
from obsray.runtime.scheduling.resource_manager import DEBIT_SECONDS, ClusterResourceManager
from obsray.runtime.scheduling.scheduler import ClusterResourceScheduler
from obsray.wire.messages.base import Demand, NodeView
from obsray.wire.messages.control import GroupSpec

CPU = to_units({"CPU": 1})


def node(name, free=None, **fields):
    total = to_units({key: fields.pop(key) for key in ("CPU", "GPU") if key in fields})
    return NodeView(name, total, total | ({} if free is None else {"CPU": free * resources.UNIT}), **fields)


def manager_of(*views):
    manager = ClusterResourceManager()
    for view in views:
        manager.update(view)
    return manager


def scheduler_of(*views):
    return ClusterResourceScheduler(manager_of(*views), random.Random(0))


@st.composite
def clusters(draw):
    return [
        node(
            f"n{index}", CPU=(cpus := draw(st.integers(1, 4))), free=draw(st.integers(0, cpus)),
            GPU=draw(st.integers(0, 1)), labels={"zone": draw(st.sampled_from("ab"))},
            state=draw(st.sampled_from(["ALIVE", "ALIVE", "DRAINING"])),
        )
        for index in range(draw(st.integers(1, 6)))
    ]  # fmt: skip


@given(st.lists(st.tuples(st.sampled_from(["ALIVE", "DRAINING", "DEAD"]), st.integers(0, 5)), min_size=1))
def test_no_order_of_reports_takes_a_node_back(reports):
    manager = manager_of(*(node("a", CPU=1, state=state, version=version) for state, version in reports))
    furthest = max((state for state, _ in reports), key=["ALIVE", "DRAINING", "DEAD"].index)
    assert manager.get("a").state == furthest
    assert ("a" in manager.live) == (furthest != "DEAD")


def test_a_debit_lasts_until_the_next_report_or_expires():
    manager = manager_of(view := node("a", CPU=2, version=1))
    manager.debit("a", CPU, 0)
    assert (manager.live["a"].available, manager.reported("a")) == (CPU, view)
    assert not manager.update(view)
    manager.expire_debits(DEBIT_SECONDS / 2)
    assert manager.live["a"].available == CPU
    manager.expire_debits(DEBIT_SECONDS)
    assert manager.live["a"] == view

    manager.debit("a", CPU, 0)
    assert manager.update(newer := replace(view, version=2, available={}))
    manager.expire_debits(9)
    assert manager.live["a"] == newer


@given(
    clusters(), st.integers(1, 4), st.integers(0, 1), st.sampled_from(["DEFAULT", "SPREAD"]), st.booleans()
)
def test_work_goes_where_it_fits_or_every_node_is_accounted_for(views, cpus, gpus, strategy, zoned):
    wanted = to_units({"CPU": cpus, "GPU": gpus})
    outcome = scheduler_of(*views).place(Demand(wanted, strategy, selectors=[{"zone": "a"}] * zoned), "n0")
    capable = [
        view
        for view in views
        if view.state == "ALIVE"
        and (view.labels["zone"] == "a" or not zoned)
        and not resources.lacking(view.total, wanted)
    ]
    if free := [view.node_id for view in capable if not resources.lacking(view.available, wanted)]:
        assert outcome.node_id in free
    else:
        assert isinstance(outcome, Busy if capable else Infeasible)
        assert sum(explain(outcome, wanted).attributes["ruled_out"].values()) == len(views)


def test_the_default_packs_to_half_then_levels_and_spares_gpu_nodes():
    def chosen(free_at_home, *others, **demand):
        scheduler = scheduler_of(node("home", free_at_home, CPU=4), *others)
        return scheduler.place(Demand(CPU, **demand), "home").node_id

    assert chosen(3, node("idle", CPU=4)) == "home"
    assert chosen(2, node("idle", CPU=4)) == "idle"
    assert chosen(1, node("gpu", CPU=4, GPU=1)) == "home"
    assert chosen(0, node("gpu", CPU=4, GPU=1)) == "gpu"
    assert chosen(4, node("data", CPU=4), near="data") == "data"


def test_spread_takes_the_nodes_in_turn():
    scheduler = scheduler_of(*(node(name, CPU=4) for name in "abc"))
    assert [scheduler.place(Demand(CPU, "SPREAD"), "a").node_id for _ in range(6)] == list("abcabc")


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ("free", {}, Placed), ("full", {}, Busy), ("full", {"if_busy": "fail"}, Impossible),
        ("full", {"if_busy": "spill", "soft": True}, Placed), ("gone", {}, Impossible),
        ("gone", {"soft": True}, Placed), ("leaving", {}, Infeasible),
    ],
)  # fmt: skip
def test_affinity(target, options, expected):
    scheduler = scheduler_of(
        node("free", CPU=1), node("full", 0, CPU=1), node("leaving", CPU=1, state="DRAINING")
    )
    assert type(scheduler.place(Demand(CPU, "NODE", target, **options), None)) is expected


@given(
    clusters(),
    st.lists(st.integers(1, 2), min_size=1, max_size=4),
    st.sampled_from(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]),
)
def test_bundles_fit_their_nodes_and_their_strategy(views, sizes, strategy):
    bundles = [to_units({"CPU": size}) for size in sizes]
    placed = place_bundles(GroupSpec("g", "job", bundles, strategy), [None] * len(bundles), views)
    room = {view.node_id: view.available.get("CPU", 0) for view in views if view.state == "ALIVE"}
    if isinstance(placed, Stuck):
        assert placed.outcome.objections.keys() == {view.node_id for view in views}
        if strategy != "STRICT_SPREAD":
            assert all(free < sum(bundle["CPU"] for bundle in bundles) for free in room.values())
        return
    taken = collections.Counter()
    for index, bundle in enumerate(bundles):
        taken[placed[index]] += bundle["CPU"]
    assert all(units <= room[node_id] for node_id, units in taken.items())
    assert len(taken) == {"STRICT_PACK": 1, "STRICT_SPREAD": len(bundles)}.get(strategy, len(taken))

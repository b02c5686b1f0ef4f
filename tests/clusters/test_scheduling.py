import numpy as np
import pytest

import obsray
from obsray import exceptions
from obsray.cluster_utils import Cluster
from obsray.util import (
    get_current_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from obsray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from tests.support.clusters import here, on
from tests.support.programs import cli_json, run_script
from tests.support.runtime import Gate, events, events_of, stored_objects
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def three(module_home):
    cluster = Cluster()
    nodes = [cluster.add_node(num_cpus=2, labels={"zone": zone}) for zone in "abc"]
    cluster.connect()
    yield cluster, nodes
    cluster.shutdown()


@pytest.fixture
def nodes(three):
    wait_until(lambda: obsray.available_resources().get("CPU") == 6)
    return three[1]


@obsray.remote
def where(*_, gate=None):
    if gate:
        gate.wait()
    return here()


@obsray.remote
class Resident:
    def where(self):
        return here()


def test_work_stays_at_home_until_it_is_full_and_then_spills(nodes, tmp_path):
    assert obsray.get(where.remote()) == nodes[0].node_id
    gate = Gate(tmp_path)
    refs = [where.remote(gate=gate) for _ in range(6)]
    gate.reached(6)
    gate.open()
    assert sorted(obsray.get(refs)) == sorted(2 * [node.node_id for node in nodes])


def test_spread(nodes):
    spread = where.options(scheduling_strategy="SPREAD", num_cpus=0.1)
    # The head's raylet hears that the other nodes are free a little later than the GCS does.
    wait_until(lambda: len({obsray.get(spread.remote()) for _ in range(3)}) == 3)


def test_affinity(nodes):
    assert obsray.get(where.options(scheduling_strategy=on(nodes[2])).remote()) == nodes[2].node_id
    assert obsray.get(where.options(scheduling_strategy=NodeAffinitySchedulingStrategy("ab", True)).remote())
    absent = NodeAffinitySchedulingStrategy("ab", False)
    with pytest.raises(exceptions.TaskUnschedulableError, match="not alive"):
        obsray.get(where.options(scheduling_strategy=absent).remote())
    with pytest.raises(exceptions.ActorUnschedulableError):
        obsray.get(Resident.options(scheduling_strategy=absent).remote().where.remote())


def test_label_selectors(nodes):
    assert obsray.get(where.options(label_selector={"zone": "!in(a,c)"}).remote()) == nodes[1].node_id
    fallback = {"label_selector": {"zone": "z"}, "fallback_strategy": [{"label_selector": {"zone": "c"}}]}
    assert obsray.get(Resident.options(**fallback).remote().where.remote()) == nodes[2].node_id


def test_a_task_goes_to_its_large_argument_and_objects_cross_nodes_whole(nodes):
    before = stored_objects()
    large = obsray.remote(lambda: np.arange(3_000_000)).options(scheduling_strategy=on(nodes[2])).remote()
    assert obsray.get(where.remote(large)) == nodes[2].node_id
    total = obsray.remote(lambda array: int(array.sum())).options(scheduling_strategy=on(nodes[1]))
    assert obsray.get(total.remote(large)) == int(obsray.get(large).sum()) == 3_000_000 * 2_999_999 // 2
    del large
    wait_until(lambda: stored_objects() <= before)


def test_infeasible_work_is_explained_warned_of_once_and_run_when_a_node_fits(three, nodes, capsys):
    picky = where.options(resources={"tpu": 1}, label_selector={"zone": "!a"})
    refs = [picky.remote() for _ in range(3)]
    (waiting,) = wait_until(lambda: events_of(refs[0], "task.waiting"))
    assert (waiting.reason, waiting.attributes["ruled_out"]) == ("INFEASIBLE", {"no tpu": 2, "label zone": 1})
    assert waiting.attributes["nodes"][nodes[0].node_id] == "label zone"
    wait_until(
        lambda: [(d["count"], d["reason"]) for d in cli_json("status")[0]["demand"]] == [(3, "INFEASIBLE")]
    )
    late = three[0].add_node(resources={"tpu": 1})
    assert obsray.get(refs) == [late.node_id] * 3
    three[0].remove_node(late)
    assert capsys.readouterr().err.count("no node could run it") == 1


@pytest.mark.parametrize(
    ("strategy", "bundles", "distinct"),
    [("PACK", 3, 2), ("STRICT_PACK", 2, 1), ("SPREAD", 4, 3), ("STRICT_SPREAD", 3, 3)],
)
def test_placement_group_strategies(nodes, strategy, bundles, distinct):
    group = placement_group([{"CPU": 1}] * bundles, strategy)
    assert obsray.get(group.ready()) == group
    inside = [
        where.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, i)).remote()
        for i in range(bundles)
    ]
    assert obsray.get(inside) == list(placement_group_table(group)["bundles_to_node_id"].values())
    assert len(set(obsray.get(inside))) == distinct
    remove_placement_group(group)
    assert placement_group_table()[group.id.hex()]["state"] == "REMOVED"


def test_a_group_is_reserved_whole_or_not_at_all(nodes):
    too_wide = placement_group([{"CPU": 1}] * 4, "STRICT_SPREAD")
    first, second = (placement_group([{"CPU": 2}] * 2) for _ in range(2))
    assert first.wait(60)
    assert not second.wait(0.1)
    assert placement_group_table(too_wide)["stats"]["scheduling_state"] == "INFEASIBLE"
    wait_until(lambda: obsray.available_resources().get("CPU") == 2)
    remove_placement_group(first)
    assert second.wait(60)
    remove_placement_group(second), remove_placement_group(too_wide)
    assert not too_wide.wait(60)


def test_children_are_captured_only_on_request(nodes):
    @obsray.remote
    def child_group():
        return obsray.get(obsray.remote(get_current_placement_group).remote())

    group = placement_group([{"CPU": 2}])
    for capture, expected in ((True, group), (None, None)):
        strategy = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=capture)
        assert obsray.get(child_group.options(scheduling_strategy=strategy).remote()) == expected
    with pytest.raises(ValueError, match="fits none"):
        where.options(num_cpus=3, scheduling_strategy=strategy).remote()
    remove_placement_group(group)


def test_removing_a_group_ends_the_work_inside_it(nodes, tmp_path):
    gate, group = Gate(tmp_path), placement_group([{"CPU": 1}])
    strategy = PlacementGroupSchedulingStrategy(group)
    actor = Resident.options(scheduling_strategy=strategy).remote()
    obsray.get(actor.where.remote())
    running, queued = (where.options(scheduling_strategy=strategy).remote(gate=gate) for _ in range(2))
    gate.reached()
    remove_placement_group(group)
    for ref in (running, queued):
        with pytest.raises(exceptions.TaskPlacementGroupRemoved):
            obsray.get(ref)
    with pytest.raises(exceptions.ActorDiedError, match="placement group"):
        obsray.get(actor.where.remote())


def test_another_driver_is_its_own_job_and_leaves_only_what_is_detached(nodes, tmp_path):
    namespace = obsray.get_runtime_context().namespace
    done = run_script(
        """
        import sys, obsray
        from obsray.util import placement_group
        obsray.init("auto", namespace=sys.argv[1])

        @obsray.remote
        class Keeper:
            def __init__(self):
                self.helper = obsray.remote(type("Helper", (), {})).remote()
            def ask(self):
                return obsray.get([self.helper.__ray_ready__.remote(), obsray.remote(lambda: 2).remote()])

        kept = Keeper.options(name="kept", lifetime="detached").remote()
        passing = Keeper.options(name="passing").remote()
        obsray.get([kept.ask.remote(), passing.ask.remote()])
        placement_group([{"CPU": 1}], name="kept", lifetime="detached").wait()
        placement_group([{"CPU": 1}], name="passing").wait()
        obsray.get(obsray.remote(label_selector={"zone": "c"})(lambda: print("from afar")).remote())
        """,
        tmp_path,
        namespace,
    )
    assert "from afar" in done.stdout
    assert obsray.util.list_named_actors() == ["kept"]
    assert obsray.get(obsray.get_actor("kept").ask.remote()) == [True, 2]
    with pytest.raises(ValueError, match="Failed to look up"):
        obsray.util.get_placement_group("passing")
    remove_placement_group(obsray.util.get_placement_group("kept"))
    obsray.kill(obsray.get_actor("kept"))
    assert (len(events("job.running")), len(events("job.succeeded"))) == (2, 1)

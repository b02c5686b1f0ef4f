from collections import Counter

from hypothesis import given, settings, strategies as st

from obsray.autoscaler.packing import Shape
from obsray.autoscaler.scheduler import Demand, Group, Kind, Node, ResourceDemandScheduler

SMALL = Kind("small", {"CPU": 2}, max_workers=100)
LARGE = Kind("large", {"CPU": 16}, max_workers=100)
GPU = Kind("gpu", {"CPU": 16, "GPU": 4}, max_workers=100)
HEAD = Node("head", None, {"CPU": 1}, {})


def work(count=1, selector=None, source="work", **resources):
    return Demand(Shape(resources, selector or {}), count, source)


def idle(kind, name="n", **fields):
    return Node(name, kind.name, kind.resources, kind.resources, kind.labels, **fields)


def plan(kinds, nodes=(), *demands, most=1000, speed=1000, **more):
    return ResourceDemandScheduler(kinds, most, speed).plan(nodes, demands, **more)


def counts(made):
    return {kind: launch.count for kind, launch in made.launches.items()}


def reasons(made):
    return [(each.reason, each.demand.count) for each in made.blocked]


def test_demand_is_packed_into_the_type_that_it_fills():
    assert counts(plan([SMALL, LARGE], [], work(2, CPU=1))) == {"small": 1}
    assert counts(plan([SMALL, LARGE], [], work(1, CPU=1))) == {"small": 1}
    assert counts(plan([SMALL, LARGE], [], work(34, CPU=1))) == {"large": 2, "small": 1}
    assert counts(plan([LARGE], [], work(2, CPU=10), work(2, CPU=6))) == {"large": 2}


def test_free_room_and_launching_nodes_are_used_first():
    made = plan([SMALL], [idle(SMALL, "a"), idle(SMALL, "b", launching=True)], work(5, CPU=1))
    assert counts(made) == {"small": 1}
    assert made.launches["small"].demands == [work(1, CPU=1)]
    assert made.needed == {"a", "b"}


def test_a_leaving_node_takes_no_work_but_counts_against_the_limit():
    assert reasons(plan([SMALL], [idle(SMALL, leaving=True)], work(CPU=1), most=1)) == [("MAX_WORKERS", 1)]


def test_no_gpu_node_is_launched_for_cpu_work():
    one_small = Kind("small", {"CPU": 2}, max_workers=1)
    made = plan([GPU, one_small], [], work(50, CPU=1))
    assert (counts(made), reasons(made)) == ({"small": 1}, [("MAX_WORKERS", 48)])
    assert reasons(plan([GPU], [HEAD], work(3, CPU=1))) == [("GPU_NODES_ONLY", 3)]


def test_cpu_work_that_nothing_else_could_run_gets_a_gpu_node():
    assert counts(plan([GPU, SMALL], [HEAD], work(CPU=8))) == {"gpu": 1}


def test_cpu_work_shares_the_node_that_gpu_work_needs():
    assert counts(plan([GPU, SMALL], [], work(6, CPU=1), work(4, CPU=1, GPU=1))) == {"gpu": 1}


def test_special_resources_are_not_wasted_and_priority_decides_between_equals():
    special = Kind("special", {"CPU": 2, "TPU": 1}, max_workers=5, priority=9)
    spot = Kind("spot", {"CPU": 2}, max_workers=1, priority=1)
    assert counts(plan([special, SMALL, spot], [], work(4, CPU=1))) == {"spot": 1, "small": 1}


def test_label_selectors_choose_the_type():
    east = Kind("east", {"CPU": 2}, {"zone": "east"}, max_workers=5)
    made = plan(
        [SMALL, east],
        [idle(SMALL)],
        work(1, {"zone": "in(east,west)"}, CPU=1),
        work(1, {"zone": "up"}, CPU=1),
    )
    assert (counts(made), reasons(made)) == ({"east": 1}, [("NO_NODE_TYPE", 1)])


def test_upscaling_speed_bounds_the_nodes_that_launch_at_once():
    full = [Node(f"n{i}", "small", SMALL.resources, {}) for i in range(20)]
    assert counts(plan([SMALL], [], work(100, CPU=2), speed=1)) == {"small": 5}
    made = plan([SMALL], [*full, idle(SMALL, launching=True)], work(100, CPU=2), speed=0.5)
    assert (counts(made), reasons(made)) == ({"small": 9}, [("UPSCALING_SPEED", 90)])


def test_minimums_are_launched_at_once():
    made = plan([Kind("small", {"CPU": 2}, min_workers=9, max_workers=9)], [idle(SMALL)], speed=1)
    assert counts(made) == {"small": 8}
    assert {demand.source for demand in made.launches["small"].demands} == {"min_workers"}


def test_a_type_that_backs_off_gives_way_to_another():
    assert counts(plan([SMALL, LARGE], [], work(CPU=1), backing_off={"small"})) == {"large": 1}
    assert reasons(plan([SMALL], [], work(CPU=1), backing_off={"small"})) == [("BACKING_OFF", 1)]


def test_a_request_counts_busy_nodes_and_keeps_idle_ones():
    nodes = [Node("busy", "small", SMALL.resources, {}), idle(SMALL, "a"), idle(SMALL, "b")]
    assert counts(plan([SMALL], nodes, requested=[work(8, source="request_resources", CPU=1)])) == {
        "small": 1
    }
    assert len(plan([SMALL], nodes, requested=[work(3, source="request_resources", CPU=1)]).needed) == 2


def test_groups_follow_their_strategy():
    def launches(strategy, **more):
        return counts(
            plan(
                [SMALL, LARGE], [idle(SMALL)], groups=[Group([Shape({"CPU": 1})] * 4, strategy, "g", **more)]
            )
        )

    assert launches("PACK") == launches("SPREAD") == {"small": 1}
    assert launches("STRICT_PACK") == {"large": 1}
    assert launches("STRICT_SPREAD") == {"small": 3}
    assert launches("STRICT_SPREAD", occupied=frozenset({"n"})) == {"small": 4}


def test_a_group_that_cannot_be_completed_gets_no_node_and_leaves_room_for_others():
    group = Group([Shape({"CPU": 2})] * 4, "STRICT_SPREAD", "g")
    made = plan([SMALL], [idle(SMALL)], work(2, CPU=2), groups=[group], most=3)
    assert (counts(made), reasons(made)) == ({"small": 1}, [("MAX_WORKERS", 1)])
    assert made.blocked[0].demand.entity_id == "g"


amounts = st.fixed_dictionaries(
    {"CPU": st.integers(1, 8)}, optional={"GPU": st.integers(1, 2), "disk": st.integers(1, 4)}
)
zones = st.sampled_from([{}, {"zone": "a"}, {"zone": "b"}])
all_demands = st.lists(st.builds(Demand, st.builds(Shape, amounts, zones), st.integers(1, 12)), max_size=6)


@st.composite
def clusters(draw, most):
    kinds, nodes = [], []
    for index in range(draw(st.integers(1, 4))):
        limit = draw(most)
        kind = Kind(f"k{index}", draw(amounts), draw(zones), draw(st.integers(0, min(limit, 2))), limit)
        kinds.append(kind)
        for number in range(draw(st.integers(0, min(limit, 3)))):
            free = {name: draw(st.integers(0, amount)) for name, amount in kind.resources.items()}
            nodes.append(Node(f"k{index}n{number}", kind.name, kind.resources, free, kind.labels))
    return kinds, nodes


@settings(max_examples=150)
@given(clusters(st.integers(0, 6)), all_demands, st.integers(0, 15), st.sampled_from([0, 1, 100]))
def test_launches_stay_within_every_limit(cluster, demands, most, speed):
    kinds, nodes = cluster
    made = plan(kinds, nodes, *demands, most=most, speed=speed)
    launched, before = Counter(counts(made)), Counter(node.kind for node in nodes)
    assert launched.total() <= max(0, most - len(nodes))
    assert all(before[kind.name] + launched[kind.name] <= kind.max_workers for kind in kinds)
    owed = sum(max(0, kind.min_workers - before[kind.name]) for kind in kinds)
    assert launched.total() <= max(owed, 5, speed * max(len(nodes), 1))
    for each in made.blocked:
        if each.reason == "MAX_WORKERS" and len(nodes) + launched.total() < most:
            assert all(
                before[k.name] + launched[k.name] == k.max_workers for k in kinds if k.name in each.kinds
            )


@settings(max_examples=150)
@given(clusters(st.just(1000)), all_demands)
def test_without_limits_launches_are_enough_for_all_feasible_demand(cluster, demands):
    kinds, nodes = cluster
    made = plan(kinds, nodes, *demands)
    feasible = [d for d in demands if any(d.shape.fits(kind.resources, kind.labels) for kind in kinds)]
    assert sum(each.demand.count for each in made.blocked) == sum(
        d.count for d in demands if d not in feasible
    )
    assert {each.reason for each in made.blocked} <= {"NO_NODE_TYPE"}

    # The plan is checked from outside: each placement that it implies is replayed on plain dicts.
    by_name = {kind.name: kind for kind in kinds}
    rooms = {node.id: (dict(node.free), node.labels) for node in nodes}
    rooms |= {
        name: (dict(by_name[kind].resources), by_name[kind].labels) for name, kind in made.new_nodes.items()
    }
    placed = Counter()
    for name, demand in made.placements:
        room, labels = rooms[name]
        assert demand.shape.selector.items() <= labels.items()
        for resource, amount in demand.shape.resources.items():
            room[resource] -= amount * demand.count
            assert room[resource] >= 0
        placed[repr(demand.shape)] += demand.count
    wanted = Counter()
    for demand in feasible:
        wanted[repr(demand.shape)] += demand.count
    assert placed == wanted
    assert Counter(made.new_nodes.values()) == Counter(counts(made))
    assert all(launch.demands for launch in made.launches.values())

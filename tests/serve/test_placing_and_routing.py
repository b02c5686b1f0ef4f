import collections
import random

from hypothesis import given, strategies as st

from obsray.serve.control.scheduling import Demand, Node, Planner
from obsray.serve.routing.balancer import Balancer, Ticket
from obsray.serve.wire import Endpoint


def nodes(*cpus, **fields):
    return [Node(f"n{number}", {"CPU": count}, {"CPU": count}, **fields) for number, count in enumerate(cpus)]


def test_replicas_spread_evenly_and_pack_onto_few_nodes():
    demands = [Demand("d", {"CPU": 1})] * 6
    assert collections.Counter(Planner(nodes(4, 4, 4), pack=False).place(demands)) == {
        "n0": 2,
        "n1": 2,
        "n2": 2,
    }
    assert collections.Counter(Planner(nodes(4, 4, 4), pack=True).place(demands)) == {"n0": 4, "n1": 2}


def test_packing_gives_the_largest_its_best_fit_first():
    demands = [Demand("small", {"CPU": 1}), Demand("large", {"CPU": 3}), Demand("middle", {"CPU": 2})]
    assert Planner(nodes(8, 3, 3), pack=True).place(demands) == ["n2", "n1", "n2"]


def test_labels_and_draining_rule_nodes_out():
    cluster = nodes(1, 1, 1)
    cluster[0].labels = cluster[1].labels = {"zone": "a"}
    cluster[0].draining = True
    demands = [Demand("d", {}, {"zone": rule}) for rule in ("in(a, b)", "!a", "c")]
    assert Planner(cluster, pack=False).place(demands) == ["n1", "n2", None]


def test_packing_looks_at_each_node_once_a_replica(monkeypatch):
    looks, fits = [], Planner._fits
    monkeypatch.setattr(Planner, "_fits", lambda *args: looks.append(1) or fits(*args))
    assert None not in Planner(nodes(*[8] * 50), pack=True).place([Demand("d", {"CPU": 1})] * 300)
    assert len(looks) == 300 * 50


@given(st.lists(st.integers(0, 8), max_size=6), st.lists(st.integers(1, 5), max_size=20), st.booleans())
def test_no_node_is_overfilled_and_nothing_that_fits_is_left_out(cpus, sizes, pack):
    free = {node.id: node.free["CPU"] for node in nodes(*cpus)}
    chosen = Planner(nodes(*cpus), pack).place([Demand("d", {"CPU": size}) for size in sizes])
    for size, node in zip(sizes, chosen, strict=True):
        if node:
            free[node] -= size
    assert min(free.values(), default=0) >= 0
    assert all(
        size > max(free.values(), default=0) for size, node in zip(sizes, chosen, strict=True) if not node
    )


def balancer(count, limit, home=None):
    made = Balancer(random.Random(7), home)
    made.update([Endpoint(f"r{number}", None, f"n{number}", limit, []) for number in range(count)])
    return made


def take(chooser, model=""):
    ticket = Ticket(model)
    chooser.take(ticket)
    return ticket


def test_the_shorter_of_two_queues_keeps_them_even():
    chooser = balancer(50, 1000)
    for _ in range(5000):
        take(chooser)
    assert max(target.sent for target in chooser.targets) <= 103


def test_every_slot_is_used_and_then_requests_go_in_order():
    chooser = balancer(7, 3)
    held = [take(chooser) for _ in range(21)]
    assert all(ticket.target for ticket in held) and take(chooser).target is None
    first, gone, last = waiting = [Ticket("") for _ in range(3)]
    chooser.queue.update(dict.fromkeys(waiting))
    for ticket in (gone, *held[:2]):
        chooser.release(ticket)
    assert chooser.advance() == [first, last]


def test_a_replica_that_others_keep_busy_is_avoided_but_not_for_ever():
    chooser, chosen = balancer(2, 5), []
    chooser.targets[0].others = 5
    for _ in range(100):
        ticket = take(chooser)
        chosen.append(ticket.target.id)
        chooser.release(ticket)
    assert set(chosen[:5]) == {"r1"} and "r0" in chosen


def test_a_proxy_fills_its_own_nodes_replica_first_and_a_model_stays_where_it_is():
    chooser = balancer(3, 2, home="n1")
    assert [take(chooser).target.id == "r1" for _ in range(3)] == [True, True, False]
    chooser = balancer(3, 100)
    homes = {model: {take(chooser, model).target.id for _ in range(10)} for model in "abc"}
    assert sorted(map(sorted, homes.values())) == [["r0"], ["r1"], ["r2"]]

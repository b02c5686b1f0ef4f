"""Raylets hear of each other's changes, at a cost to each that has a limit."""

import random

import pytest
from msgspec.structs import replace

from benchmarks.scheduling import traffic
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.runtime.scheduling.view_changes import VIEWS_A_SECOND, Publisher, changed, difference
from obsray.wire import messages
from obsray.wire.messages.base import Bundle, Holder, NodeView
from obsray.wire.messages.cluster import Views
from tests.runtime.scheduling.test_index import in_use, new_node


@pytest.mark.parametrize("seed", range(5))
def test_a_change_gives_the_new_view_and_only_to_the_version_that_it_follows(seed):
    rng, nodes = random.Random(seed), ClusterResourceManager()
    nodes.update(view := new_node(rng))
    sent = []
    for _ in range(50):
        old, view = view, in_use(rng, view, 0.5)
        view.holders += rng.sample(old.holders, len(old.holders) // 2)
        sent += messages.decode(messages.encode(Views([], [difference(old, view)]))).changes
        nodes.debit(view.node_id, {"CPU": 1}, 0)
        for change in (sent[-1], rng.choice(sent)):
            nodes.apply(change)
        assert nodes.live[view.node_id] == view
    skipped = in_use(rng, view, 0.5)
    nodes.apply(difference(skipped, in_use(rng, skipped, 0.5)))
    assert nodes.live[view.node_id] == view


def test_a_change_leaves_out_what_stays_and_gives_way_to_a_whole_view():
    holders = [Holder("actor", f"{number:032}", "Cache", {"CPU": 1}) for number in range(40)]
    old = NodeView("n", {"CPU": 64}, {"CPU": 24}, {"zone": "a"}, holders=holders)
    new = replace(old, available={"CPU": 25}, holders=holders[1:], version=1)
    assert changed(old, change := difference(old, new)) == new
    assert len(messages.encode(change)) < len(messages.encode(new)) / 10
    assert difference(old, replace(new, labels={})) is None


def test_every_node_has_its_turn_and_a_new_bundle_goes_first():
    clock = [0.0]
    news = Publisher(lambda: clock[0])
    views = [NodeView(f"n{number}", {}, {}) for number in range(3 * VIEWS_A_SECOND)]
    for view in views:
        news.told(view)
    heard = []
    for version in range(1, 4):
        for view in views:
            bundles = [Bundle("g", 0, {}, {})] * (view is views[-1])
            news.note(replace(view, version=version, bundles=bundles))
        heard += [change.node_id for change in news.take(len(views)).changes]
        assert news.take(len(views)) is None
        clock[0] += 1
    assert heard[0] == views[-1].node_id
    assert sorted(heard) == sorted(view.node_id for view in views)


def test_a_nodes_traffic_stops_growing_with_the_cluster():
    some, many = traffic(200, seconds=2), traffic(600, seconds=2)
    assert 0 < many.bytes_a_second < 1.1 * some.bytes_a_second
    assert many.oldest_view_seconds < 1.3 * 600 / VIEWS_A_SECOND

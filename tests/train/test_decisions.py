from hypothesis import given, strategies as st

from obsray.exceptions import ActorDiedError
from obsray.train.context import assign_ranks
from obsray.train.failures import Failure, in_order, straggler


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=12))
def test_ranks_are_consecutive_on_each_node(nodes):
    contexts = assign_ranks("run", nodes, {})
    assert sorted(each.world_rank for each in contexts) == list(range(len(nodes)))
    for node in set(nodes):
        local = [each for each, where in zip(contexts, nodes, strict=True) if where == node]
        assert [each.local_rank for each in local] == list(range(len(local)))
        assert len({(each.world_rank - each.local_rank, each.node_rank) for each in local}) == 1
        assert {each.local_world_size for each in local} == {len(local)}


@given(st.lists(st.floats(1, 1.4), min_size=1, max_size=8), st.integers(0, 8))
def test_only_a_rank_well_behind_the_rest_is_a_straggler(even, place):
    place = min(place, len(even))
    assert straggler(even) is None
    uneven = [*even[:place], 2.2, *even[place:]]
    assert straggler(uneven) == place
    assert straggler([seconds / 1000 for seconds in uneven]) is None


def test_a_death_comes_before_the_errors_that_it_causes():
    failures = [Failure(0, OSError(), 2), Failure(1, OSError(), 1), Failure(2, ActorDiedError(), 3)]
    assert [failure.rank for failure in in_order(failures)] == [2, 1, 0]

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from obsray.rllib.utils.replay_buffers.buffers import NStep, PrioritizedEpisodeReplayBuffer
from obsray.rllib.utils.replay_buffers.segment_tree import SumSegmentTree

WEIGHTS = st.one_of(
    st.just(0.0), st.floats(1e-300, 1e-290), st.floats(1e-6, 1e6), st.sampled_from([0.1, 1e16])
)


@given(st.lists(WEIGHTS, min_size=1, max_size=40).filter(any), st.integers(0, 100), st.booleans())
@settings(max_examples=200)
def test_a_partly_filled_tree_gives_a_leaf_of_positive_weight_at_every_edge(weights, unused, overwritten):
    tree = SumSegmentTree(len(weights) + unused)
    if overwritten:
        tree[np.arange(tree.capacity)] = 1e12
        tree[np.arange(tree.capacity)] = 0
    tree[np.arange(len(weights))] = weights
    edges = np.array([0, tree.sum(), *np.cumsum(weights)])
    probes = np.concatenate([edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)])
    leaves = tree.find_prefixsum_idx(probes)
    assert (leaves < len(weights)).all()
    assert (tree[leaves] > 0).all()


def test_each_leaf_owns_its_share_of_the_range():
    tree = SumSegmentTree(5)
    tree[[0, 2, 3]] = [1, 2, 0.5]
    assert tree.find_prefixsum_idx([0, 0.99, 1, 2.99, 3, 3.5]).tolist() == [0, 0, 2, 2, 3, 3]


def test_the_tree_refuses_what_would_corrupt_it():
    tree = SumSegmentTree(3)
    with pytest.raises(ValueError, match="nothing to sample"):
        tree.find_prefixsum_idx([0])
    with pytest.raises(ValueError, match="finite"):
        tree[0] = np.nan
    with pytest.raises(IndexError):
        tree[3] = 1


def test_transitions_are_drawn_by_priority_and_weighted_against_it():
    buffer = PrioritizedEpisodeReplayBuffer(8, alpha=0.5, seed=0)
    buffer.update_priorities(buffer.add({"n": np.arange(3)}), np.array([1.0, -4.0, 25.0]))
    _, batch = buffer.sample(8000, beta=1)
    assert np.bincount(batch["n"]) / 8000 == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.002)
    assert batch["weights"] == pytest.approx(np.array([1, 1 / 2, 1 / 5])[batch["n"]], abs=1e-5)
    buffer.add({"n": np.array([3])})
    assert (buffer.sample(1300)[1]["n"] == 3).sum() == pytest.approx(500, abs=2)


def test_a_full_buffer_drops_the_oldest():
    buffer = PrioritizedEpisodeReplayBuffer(3, seed=0)
    buffer.add({"n": np.arange(2)})
    buffer.add({"n": np.arange(2, 9)})
    buffer.add({"n": np.array([9])})
    assert set(buffer.sample(50)[1]["n"]) == {7, 8, 9}


@pytest.mark.parametrize("ending", ["terminateds", "truncateds"])
def test_n_step_returns_cross_batches_but_not_episodes(ending):
    def step(episode, time, reward, last=False):
        flags = {"terminateds": False, "truncateds": False, ending: last}
        row = {"eps_id": episode, "obs": time, "new_obs": time + 1, "actions": 0, "rewards": reward, **flags}
        return {key: np.array([value]) for key, value in row.items()}

    transitions = NStep(2, gamma=0.5)
    assert transitions(step(1, 0, 1.0)) is None
    assert transitions(step(2, 0, 100.0)) is None
    first, rest = transitions(step(1, 1, 2.0)), transitions(step(1, 2, 4.0, last=True))
    columns = ("obs", "new_obs", "rewards", "n_step", "terminateds")
    assert [first[key].tolist() for key in columns] == [[0], [2], [2.0], [2], [False]]
    assert [rest[key].tolist() for key in columns] == [
        [1, 2],
        [3, 3],
        [4.0, 4.0],
        [2, 1],
        [ending == "terminateds"] * 2,
    ]

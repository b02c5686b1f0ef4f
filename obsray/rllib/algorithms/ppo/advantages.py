"""Generalized advantage estimation (Schulman and others, 2016)."""

import numpy as np

from obsray.rllib.core.batches import Array


def run_ends(episode_ids: Array) -> Array:
    """True for each step that is not followed in the batch by the next of its episode."""
    return np.append(episode_ids[1:] != episode_ids[:-1], True)


def advantages(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminateds: Array,
    ends: Array,
    gamma: float,
    lambda_: float,
) -> Array:
    """Only termination makes the future worth nothing.

    Where an episode was truncated, or the batch cuts it off, the value of its last observation stands in.
    """
    errors = (rewards + gamma * np.where(terminateds, 0, next_values) - values).tolist()
    carried = np.where(ends, 0, gamma * lambda_).tolist()
    for index in range(len(errors) - 2, -1, -1):
        errors[index] += carried[index] * errors[index + 1]
    return np.array(errors, dtype=np.float32)

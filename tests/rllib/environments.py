"""Environments small enough to know the right answer to."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its step, pays 1, and ends after three: by `terminated` or by `truncated`."""

    observation_space = spaces.Box(0, 3, (1,), np.float64)
    action_space = spaces.Discrete(2, start=5)

    def __init__(self, config):
        self._truncates = config.get("truncates", False)

    def reset(self, *, seed=None, options=None):
        self._time = 0
        return np.array([0.0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self._time += 1
        ended = self._time == 3
        return (
            np.array([float(self._time)]),
            1.0,
            ended and not self._truncates,
            ended and self._truncates,
            {},
        )


class Echo(gymnasium.Env):
    """One step: pays 1 for the action that equals the observation."""

    observation_space = spaces.Dict({"cue": spaces.Discrete(3)})
    action_space = spaces.Discrete(3)

    def __init__(self, config=None):
        self.config = config

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(3))
        return {"cue": self._cue}, {}

    def step(self, action):
        return {"cue": 0}, float(action == self._cue), True, False, {}


class Aim(gymnasium.Env):
    """One step: the best action is 17, in a range from 10 to 20."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(10, 20, (1,))

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1, np.float32), -abs(float(action[0]) - 17), True, False, {}

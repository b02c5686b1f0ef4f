"""The `env_runners` part of a result."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any

from obsray.rllib.core import DEFAULT_AGENT_ID, DEFAULT_MODULE_ID
from obsray.rllib.env.env_runner import Episode


class EpisodeStats:
    """Figures cover the last `window` episodes of an iteration.

    If none ended in it, the previous ones stand.
    """

    def __init__(self, window: int | None) -> None:
        self._recent: deque[Episode] = deque(maxlen=window)
        self.steps = self.episodes = self.lifetime_steps = self.lifetime_episodes = 0

    def add(self, episodes: Sequence[Episode], steps: int) -> None:
        if episodes and not self.episodes:
            self._recent.clear()
        self._recent.extend(episodes)
        self.steps, self.lifetime_steps = self.steps + steps, self.lifetime_steps + steps
        self.episodes, self.lifetime_episodes = (
            self.episodes + len(episodes),
            self.lifetime_episodes + len(episodes),
        )

    def end_iteration(self) -> dict[str, Any]:
        totals, lengths, seconds = zip(*self._recent, strict=True) if self._recent else [[math.nan]] * 3
        mean = statistics.fmean(totals)
        result = {
            "episode_return_mean": mean,
            "episode_return_min": min(totals),
            "episode_return_max": max(totals),
            "episode_len_mean": statistics.fmean(lengths),
            "episode_len_min": min(lengths),
            "episode_len_max": max(lengths),
            "episode_duration_sec_mean": statistics.fmean(seconds),
            "num_episodes": self.episodes,
            "num_episodes_lifetime": self.lifetime_episodes,
            "agent_episode_return_mean": {DEFAULT_AGENT_ID: mean},
            "module_episode_return_mean": {DEFAULT_MODULE_ID: mean},
        }
        for suffix, steps in (("", self.steps), ("_lifetime", self.lifetime_steps)):
            result[f"num_env_steps_sampled{suffix}"] = steps
            result[f"num_agent_steps_sampled{suffix}"] = {DEFAULT_AGENT_ID: steps}
            result[f"num_module_steps_sampled{suffix}"] = {DEFAULT_MODULE_ID: steps}
        self.steps = self.episodes = 0
        return result

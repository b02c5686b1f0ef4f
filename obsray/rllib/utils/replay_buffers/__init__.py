"""Replay for off-policy algorithms."""

from obsray.rllib.utils.replay_buffers.buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer

__all__ = ["EpisodeReplayBuffer", "PrioritizedEpisodeReplayBuffer"]

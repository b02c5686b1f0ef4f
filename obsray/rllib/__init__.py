"""Reinforcement learning, with the API of RLlib's new stack, on gymnasium and torch."""

"""Environments, and the runners that step them."""

from obsray.rllib import installed as installed

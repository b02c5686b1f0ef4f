"""Modules and learners."""

from obsray.rllib import installed as installed
from obsray.rllib.core.columns import Columns

DEFAULT_AGENT_ID = "default_agent"
DEFAULT_MODULE_ID = DEFAULT_POLICY_ID = "default_policy"
ALL_MODULES = "__all_modules__"

__all__ = ["ALL_MODULES", "DEFAULT_AGENT_ID", "DEFAULT_MODULE_ID", "DEFAULT_POLICY_ID", "Columns"]

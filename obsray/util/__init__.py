"""Helpers built on the public API."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from obsray.util.actor_pool import ActorPool
from obsray.util.check_serialize import inspect_serializability
from obsray.util.debug import disable_log_once_globally, enable_periodic_logging, log_once
from obsray.util.helpers import as_completed, get_node_ip_address, list_named_actors, map_unordered
from obsray.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from obsray.util.serialization import deregister_serializer, register_serializer

__all__ = [
    "ActorPool",
    "as_completed",
    "deregister_serializer",
    "disable_log_once_globally",
    "enable_periodic_logging",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "inspect_serializability",
    "list_named_actors",
    "log_once",
    "map_unordered",
    "placement_group",
    "placement_group_table",
    "register_serializer",
    "remove_placement_group",
]  # fmt: skip


def _load(name: str) -> Any:
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'obsray.util' has no attribute {name!r}")


if not TYPE_CHECKING:
    __getattr__ = _load

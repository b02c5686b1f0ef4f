"""Hamilton wraps every node of its graph in a function called `new_fn`. In the history, each gets the node's name."""

import inspect
import sys
from typing import Any

import obsray


def _name_of_node(wrapper: Any) -> str | None:
    node_class = sys.modules["hamilton.node"].Node
    wrapped = inspect.getclosurevars(wrapper).nonlocals.values()
    given = (value for each in wrapped for value in getattr(each, "keywords", {}).values())
    return next((str(value.name) for value in given if isinstance(value, node_class)), None)


def remote(target: Any = None, /, **options: Any) -> Any:
    """`obsray.remote`, as programs under `obsray run` get it."""
    if target is None:
        return obsray.remote(**options)
    if inspect.isfunction(target) and target.__module__ == "hamilton.plugins.h_ray":
        options.setdefault("name", _name_of_node(target))
    return obsray.remote(**options)(target)

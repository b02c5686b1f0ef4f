"""One module for each kind of entity, found by discovery.

A module defines `EXPLAINERS`, from entity to `explainer(record, evidence) -> Finding`. It may also define
`attention(evidence)`, the records that a report on the whole cluster should show, and
`on_placement(wait, evidence)`, a `Note` on work that waits for resources. All of them read only the evidence.
"""

import functools
import importlib
import pkgutil
from types import ModuleType
from typing import Any


@functools.cache
def _modules() -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]


def declared(name: str) -> list[Any]:
    """What the modules define under this name."""
    return [getattr(module, name) for module in _modules() if hasattr(module, name)]

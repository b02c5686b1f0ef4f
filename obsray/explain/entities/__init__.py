"""One module for each of the core's kinds of entity. A library has an `observability/explanations.py`.

A module defines `EXPLAINERS`, from entity to `explainer(record, evidence) -> Finding`. A library's is asked first, and
may return `None` to leave the record to the core's. A module may also define
`attention(evidence)`, the records that a report on the whole cluster should show, and
`on_placement(wait, evidence)`, a `Note` on work that waits for resources. All of them read only the evidence.
"""

import functools
from types import ModuleType
from typing import Any

from obsray.base import libraries


@functools.cache
def _modules() -> list[ModuleType]:
    return libraries.load("explanations", __name__)


def declared(name: str) -> list[Any]:
    """What the modules define under this name."""
    return [getattr(module, name) for module in _modules() if hasattr(module, name)]

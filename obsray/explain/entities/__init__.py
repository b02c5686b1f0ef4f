"""The explainers of the core's entities, one module for each kind. A library has `observability/explanations.py`.

An explainer is a function `(record, evidence) -> Diagnosis`. A module lists its own in `EXPLAINERS`, by kind of
entity. A library's explainer is asked first, and may return `None` to leave the record to the core's.
A module may also define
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

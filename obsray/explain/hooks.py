"""How a module takes part in `why`: a library's `observability/explanations.py`, or one in `entities/`.

It defines any of the names below. Each function reads only the `Evidence` that it is given.

- `EXPLAINERS` maps a kind of entity to its explainer, `(record, evidence) -> Diagnosis`. A library's explainer
  is asked first, and may return `None` to leave the record to the core's.
- `STATES` maps a state to the words that follow an entity's name, such as `"failed to start"`.
- `attention(evidence)` gives the records that a report on the whole cluster should examine.
- `is_resolved(event, evidence)` says whether an error has since been put right, so that the report leaves it out.
- `on_placement(wait, evidence)` may give a `Note` to add to the answer for work that waits for resources.
- `may_add_nodes(evidence)` says whether the library may still add a node, or `None` if it has not acted yet.
  While it may, a wait for resources is not a deadlock.
"""

import functools
from typing import Any

from obsray.telemetry import parts


@functools.cache
def declared(name: str) -> list[Any]:
    """What the modules define under this name, the core's first."""
    modules = parts.load("explanations", "obsray.explain.entities")
    return [getattr(module, name) for module in modules if hasattr(module, name)]

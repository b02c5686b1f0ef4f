"""Users' own events."""

import math
import re
from typing import Any

import msgspec

from obsray.telemetry import context, recorder
from obsray.telemetry.catalogue import SEVERITIES

MAX_ATTRIBUTE_BYTES = 64 << 10
_NAME = re.compile(r"[^\s\x00-\x1f\x7f*?\[\]]{1,200}")
_DEEPEST = 32


def emit(name: str, /, severity: str = "info", message: str | None = None, **attributes: Any) -> str | None:
    """Record the event `user.<name>`, tied to the running task, and return its id.

    Attributes are JSON values. Once this returns, the event outlives its process. Outside a cluster
    nothing is recorded, and the result is `None`.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"an event's name is 1 to 200 characters with no spaces or *?[], not {name!r:.220}")
    if severity not in SEVERITIES:
        raise ValueError(f"severity is one of {', '.join(SEVERITIES)}, not {severity!r}")
    if message is not None and not isinstance(message, str):
        raise TypeError(f"message must be text, not {type(message).__name__}")
    values = {key: _json_value(value, key, 0) for key, value in attributes.items()}
    if (size := len(msgspec.json.encode(values))) > MAX_ATTRIBUTE_BYTES:
        raise ValueError(f"the attributes of {name} take {size} bytes; the limit is {MAX_ATTRIBUTE_BYTES}")
    name = name if name.startswith("user.") else f"user.{name}"
    if (task := context.current()) is None:
        return recorder.record(name, None, severity=severity, message=message, attributes=values)
    return recorder.record(
        name, task.task_id, label=task.label, attempt=task.attempt, severity=severity, message=message,
        attributes=values, trace_id=task.trace_id, span_id=task.span_id,
    )  # fmt: skip


def _json_value(value: Any, path: str, depth: int) -> Any:
    if depth > _DEEPEST:
        raise ValueError(f"attribute {path:.80} is nested over {_DEEPEST} deep, or holds itself")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else str(value)
    if isinstance(value, float):
        # A loss that has become NaN is worth recording, and JSON has no number for it.
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, list | tuple):
        return [_json_value(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return {
            _json_value(str(k), path, 0): _json_value(v, f"{path}[{k!r}]", depth + 1)
            for k, v in value.items()
        }
    if getattr(value, "ndim", None) == 0 and callable(getattr(value, "item", None)):
        return _json_value(value.item(), path, depth + 1)
    raise TypeError(f"attribute {path} is a {type(value).__name__} that JSON cannot hold; convert it first")

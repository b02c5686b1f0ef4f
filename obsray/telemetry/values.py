"""Attributes from user code, made into JSON values of a bounded size."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from obsray.telemetry.recorder import MAX_TEXT, clip

MAX_ATTRIBUTES = 128

_NUMBERS = (int, float, bool)
_MAX_DEPTH = 4
_MAX_ITEMS = 128
_BUDGET = 60_000
"""Characters for all of one record's attributes, which is about what Loki takes with a line."""


def plain_attributes(attributes: Mapping[str, Any] | None, budget: int = _BUDGET) -> dict[str, Any] | None:
    if not attributes:
        return None
    if len(attributes) <= 16:
        for key, value in attributes.items():
            if type(key) is not str or len(key) > 100:
                break
            if type(value) is str:
                if len(value) >= 200:
                    break
            elif type(value) not in _NUMBERS or not abs(value) < 1 << 63:  # NaN fails this too.
                break
        else:
            return dict(attributes)
    return _Copier(budget).mapping(attributes, 0)


class _Copier:
    """Copies one record's attributes, and counts the characters that are left for them."""

    def __init__(self, budget: int) -> None:
        self._left = budget

    def mapping(self, values: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        items = itertools.islice(values.items(), MAX_ATTRIBUTES)
        return {self._text(key, 200): self._value(value, depth) for key, value in items if self._left > 0}

    def _value(self, value: Any, depth: int) -> Any:
        self._left -= 8
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int) and abs(value) < 1 << 63:
            return int(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if depth < _MAX_DEPTH and isinstance(value, Mapping):
            return self.mapping(value, depth + 1)
        if depth < _MAX_DEPTH and isinstance(value, list | tuple):
            return [self._value(item, depth + 1) for item in value[:_MAX_ITEMS] if self._left > 0]
        # A little over `MAX_TEXT`, so that what was clipped already is left as it is.
        return self._text(value, MAX_TEXT + 100)

    def _text(self, value: object, limit: int) -> str:
        try:
            text = str(value)
        except Exception:
            text = f"<{type(value).__name__}>"
        text = clip(text, max(min(limit, self._left), 100))
        self._left -= len(text)
        return text

"""Node labels, and selectors over them: `v`, `!v`, `in(a,b)` and `!in(a,b)`."""

import functools
import re
from collections.abc import Mapping

from obsray.base.resources import HEAD_LABEL

NODE_ID = "ray.io/node-id"
ACCELERATOR_TYPE = "ray.io/accelerator-type"
HEAD = HEAD_LABEL
"""Only the head has it. Work that selects it follows the head from one node to the next."""
ANY = "*"
"""As a condition: the label has some value. Only `Exists` and `DoesNotExist` make it."""

_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_WORD}"
_RULE = "up to 63 letters, digits, '-', '_' and '.', starting and ending with a letter or digit"


@functools.lru_cache(4096)
def parse(condition: str) -> tuple[bool, frozenset[str]]:
    """Whether the label must be among the values or must not, and the values."""
    text = condition.removeprefix("!")
    listed = text.startswith("in(") and text.endswith(")")
    values = text[3:-1].split(",") if listed else [text]
    return not condition.startswith("!"), frozenset(value.strip() for value in values)


def unmet(selector: Mapping[str, str], labels: Mapping[str, str]) -> str | None:
    """The first key whose condition the labels do not meet."""
    for key, condition in selector.items():
        wanted, values = parse(condition)
        if (key in labels if ANY in values else labels.get(key) in values) != wanted:
            return key
    return None


def check(mapping: object, *, selector: bool) -> dict[str, str]:
    """Labels, or a selector, that follow Kubernetes' syntax."""
    what = "label_selector" if selector else "labels"
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{what} must be a dict of strings, not {type(mapping).__name__}")
    for key, text in mapping.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise ValueError(f"{what} must be a dict of strings, but has {key!r}: {text!r}")
        if not re.fullmatch(_KEY, key):
            raise ValueError(f"{what}: {key!r} is not a label name ({_RULE}, after an optional 'domain/')")
        for value in parse(text)[1] if selector else [text]:
            if value and not re.fullmatch(_WORD, value):
                raise ValueError(f"{what}: {text!r} is not a value for {key} ({_RULE})")
    return dict(mapping)

"""Users' attributes, rearranged with no value lost so that Loki takes their record.

Loki flattens nested maps into one list of names. By default it discards a record that has over 128.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec

from obsray.aggregator import ascii_names

MAX_VALUES = 80
"""Leaves room for the attributes that obsray and Loki add, and for a dozen or so of the resource's."""

OVERFLOW = "obsray.overflow"


def fitted(attributes: dict[str, Any]) -> dict[str, Any]:
    """Past `MAX_VALUES`, the largest maps become JSON text, and then the last keys go into `OVERFLOW`."""
    sizes = {key: _size(value) for key, value in attributes.items()}
    if (total := sum(sizes.values())) > MAX_VALUES:
        attributes = dict(attributes)
        for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if total <= MAX_VALUES or sizes[key] <= 1:
                break
            attributes[key] = _json(attributes[key])
            total -= sizes[key] - 1
        if total > MAX_VALUES:
            kept = [key for key in attributes if key != OVERFLOW][: MAX_VALUES - 1]
            rest, attributes = attributes, {key: attributes.pop(key) for key in kept}
            attributes[OVERFLOW] = _json(rest)
    return _told_apart(attributes)


def _size(value: Any) -> int:
    return sum(map(_size, value.values())) or 1 if type(value) is dict else 1


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _told_apart(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Spells out the keys that are not ASCII and that Loki would store under one name."""
    if not all(map(str.isascii, attributes)):
        stored = Counter(map(ascii_names.as_stored, attributes))
        attributes = {
            _free(ascii_names.spelled(key), key, attributes)
            if stored[ascii_names.as_stored(key)] > 1
            else key: value
            for key, value in attributes.items()
        }
    return {key: _told_apart(value) if type(value) is dict else value for key, value in attributes.items()}


def with_usable_keys(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """For a record's own keys. One inside a map needs no change, since it gets the map's as a prefix."""
    return {
        key if key.isascii() and key[:1].isalnum() else _free(ascii_names.usable(key), key, attributes): value
        for key, value in attributes.items()
    }


def _free(name: str, key: str, taken: Mapping[str, Any]) -> str:
    while name != key and name in taken:
        name += "_"
    return name

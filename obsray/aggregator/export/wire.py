"""Protobuf bytes, written directly. Building message objects would cost more than the task did.

A `number` is a field's number in the OTLP protos. A head is all that comes before a value of some size.
Tests read the result back with the generated classes.
"""

import struct
from binascii import unhexlify
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec

_DEEPEST = 12
"""Parsers stop at 100 nested messages and a map costs three, so deeper values go as JSON text."""

_STRING, _BOOL, _INT, _DOUBLE, _ARRAY, _MAP = b"\x0a", b"\x10", b"\x18", b"\x21", b"\x2a", b"\x32"
_CONTINUED = [bytes((n & 0x7F | 0x80, n >> 7 | 0x80)) for n in range(1 << 14)]
_SMALL = [bytes((n,)) if n < 0x80 else bytes((n & 0x7F | 0x80, n >> 7)) for n in range(1 << 14)]
_double = struct.Struct("<d").pack


def varint(number: int) -> bytes:
    return _SMALL[number] if number < 0x4000 else _CONTINUED[number & 0x3FFF] + varint(number >> 14)


def field_head(number: int, size: int) -> bytes:
    return _SMALL[number << 3 | 2] + varint(size)


def field(number: int, payload: bytes) -> bytes:
    return _SMALL[number << 3 | 2] + varint(len(payload)) + payload


def text(number: int, value: str) -> bytes:
    return field(number, value.encode(errors="replace"))


def enum(number: int, value: int) -> bytes:
    return _SMALL[number << 3] + varint(max(value, 0))


def time_head(number: int) -> bytes:
    return _SMALL[number << 3 | 1]


def time(number: int, nanoseconds: int) -> bytes:
    return time_head(number) + max(nanoseconds, 0).to_bytes(8, "little")


def raw_id(hex_id: Any, size: int) -> bytes:
    """Empty unless it is a valid id of a trace (16 bytes) or a span (8). One bad id gets a batch refused."""
    try:
        raw = unhexlify(hex_id)
    except (TypeError, ValueError):
        return b""
    return raw if len(raw) == size and any(raw) else b""


def any_value(value: object, depth: int = 0) -> bytes:
    if isinstance(value, str):
        data = value.encode(errors="replace")
        return _STRING + varint(len(data)) + data
    if isinstance(value, list) and depth < _DEEPEST:
        items = [any_value(item, depth + 1) for item in value]
        data = b"".join([b"\x0a" + varint(len(item)) + item for item in items])
        return _ARRAY + varint(len(data)) + data
    if isinstance(value, bool):
        return _BOOL + _SMALL[value]
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        return _INT + varint(value & 0xFFFF_FFFF_FFFF_FFFF)
    if isinstance(value, float):
        return _DOUBLE + _double(value)
    if isinstance(value, dict) and depth < _DEEPEST:
        data = pairs(1, value, depth + 1)
        return _MAP + varint(len(data)) + data
    return b"" if value is None else any_value(msgspec.json.encode(value).decode())


def pair_head(number: int, key: str, opening: bytes, size: int) -> bytes:
    inner = text(1, key) + field_head(2, len(opening) + size) + opening
    return field_head(number, len(inner) + size) + inner


def text_head(number: int, key: str, size: int) -> bytes:
    return pair_head(number, key, _STRING + varint(size), size)


def map_head(number: int, key: str, size: int) -> bytes:
    return pair_head(number, key, _MAP + varint(size), size)


def int_head(number: int, key: str, size: int) -> bytes:
    return pair_head(number, key, _INT, size)


def double_head(number: int, key: str) -> bytes:
    return pair_head(number, key, _DOUBLE, 8)


_usual_head = lru_cache(2048)(pair_head)


def pairs(number: int, values: Mapping[str, Any], depth: int = 0) -> bytes:
    parts: list[bytes] = []
    for key, value in values.items():
        data = any_value(value, depth)
        parts += ((_usual_head if len(key) < 64 else pair_head)(number, key, b"", len(data)), data)
    return b"".join(parts)


def present(number: int, values: Mapping[str, Any]) -> bytes:
    return pairs(number, {key: value for key, value in values.items() if value is not None})

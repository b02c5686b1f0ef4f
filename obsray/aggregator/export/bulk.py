"""`wire` for whole columns: the same bytes, with the loop over rows left to C.

A function returns columns of pieces, and `join` makes one value a row from any number of them.
"""

import struct
from binascii import unhexlify
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import pyarrow as pa

from obsray.aggregator.export import wire

Column = Iterable[bytes]

_SPREAD = (
    (28, 0x0000_0000_0FFF_FFFF, 0x00FF_FFFF_F000_0000),
    (14, 0x0000_3FFF_0000_3FFF, 0x0FFF_C000_0FFF_C000),
    (7, 0x007F_007F_007F_007F, 0x3F80_3F80_3F80_3F80),
)
"""Three halvings that move each 7 of a number's low 56 bits to a byte: a width, what stays, what moves."""


def join(*columns: Column) -> list[bytes]:
    return list(map(b"".join, zip(*columns, strict=False)))


def headed(values: Sequence[bytes], head: Callable[[int], bytes], optional: bool = False) -> list[Column]:
    """Each value after the head for its size. With `optional`, an empty value gives nothing at all."""
    sizes = list(map(len, values))
    heads = {size: head(size) if size or not optional else b"" for size in set(sizes)}
    return [map(heads.__getitem__, sizes), values]


def fields(number: int, payloads: Sequence[bytes], optional: bool = False) -> list[Column]:
    return headed(payloads, lambda size: wire.field_head(number, size), optional)


def text_pairs(number: int, key: str, texts: Sequence[bytes], optional: bool = False) -> list[Column]:
    return headed(texts, lambda size: wire.text_head(number, key, size), optional)


def int_pairs(number: int, key: str, numbers: Sequence[int]) -> list[Column]:
    """For numbers from 0 to 2**63."""
    top = min(numbers) >> 56
    if top and top == max(numbers) >> 56:
        return [repeat(wire.int_head(number, key, 9)), _low_varints(numbers), repeat(bytes([top]))]
    return headed(list(map(wire.varint, numbers)), lambda size: wire.int_head(number, key, size))


def _low_varints(times: Sequence[int]) -> list[bytes]:
    """The first eight bytes of nine-byte varints, computed for all at once in one long integer."""

    def everywhere(mask: int) -> int:
        return int.from_bytes(mask.to_bytes(8, "little") * len(times), "little")

    packed = int.from_bytes(struct.pack(f"<{len(times)}Q", *times), "little")
    for width, stays, moves in _SPREAD:
        packed = packed & everywhere(stays) | (packed & everywhere(moves)) << width // 7
    return _eights((packed | everywhere(0x8080_8080_8080_8080)).to_bytes(8 * len(times), "little"))


def fixed(code: str, numbers: Sequence[float]) -> list[bytes]:
    """Eight bytes each. The code is `struct`'s: q or d."""
    return _eights(struct.pack(f"<{len(numbers)}{code}", *numbers))


def _eights(data: bytes) -> list[bytes]:
    array = pa.Array.from_buffers(pa.binary(8), len(data) // 8, [None, pa.py_buffer(data)])
    pieces: list[bytes] = array.cast(pa.binary()).to_pylist()
    return pieces


def raw_ids(hex_ids: Sequence[Any], size: int) -> list[bytes]:
    """Empty where an id is empty or invalid."""
    try:
        raw = list(map(unhexlify, hex_ids))
        if set(map(len, raw)) <= {0, size} and bytes(size) not in raw:
            return raw
    except (TypeError, ValueError):
        pass
    return [wire.raw_id(hex_id, size) for hex_id in hex_ids]


def maps(dicts: Sequence[Mapping[str, Any]]) -> list[bytes]:
    """The contents of a `KeyValueList` each. Those that have the same keys are encoded together."""
    shapes: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, keys in enumerate(map(tuple, dicts)):
        shapes[keys].append(index)
    encoded = [b""] * len(dicts)
    for keys, indexes in shapes.items():
        if len(indexes) < 8:
            alike = [wire.pairs(1, dicts[index], 1) for index in indexes]
        else:
            by_key = zip(*[dicts[index].values() for index in indexes], strict=True)
            alike = join(*chain.from_iterable(map(_pairs, keys, by_key)))
        for index, pairs in zip(indexes, alike, strict=False):
            encoded[index] = pairs
    return encoded


def _pairs(key: str, values: Sequence[Any]) -> list[Column]:
    kinds = set(map(type, values))
    if kinds == {int} and min(values) >= 0 and max(values) < 1 << 63:
        return int_pairs(1, key, values)
    if kinds == {str}:
        return text_pairs(1, key, list(map(str.encode, values)))
    return headed(
        list(map(wire.any_value, values, repeat(1))), lambda size: wire.pair_head(1, key, b"", size)
    )


def request(
    places: Iterable[Any], items: Iterable[bytes], describe: Callable[..., tuple[Mapping[str, str], str]]
) -> bytes:
    """An export request of logs or spans. `describe` gives the resource and scope of an item's place."""
    groups: defaultdict[Any, list[bytes]] = defaultdict(list)
    for place, item in zip(places, items, strict=True):
        groups[place].append(item)
    encoded: list[bytes] = []
    for place, members in groups.items():
        resource, scope = describe(*place)
        parts = [
            wire.field(1, wire.text(1, scope)),
            *chain.from_iterable(zip(*fields(2, members), strict=True)),
        ]
        size = sum(map(len, parts))
        opening = wire.field(1, wire.pairs(1, resource)) + wire.field_head(2, size)
        encoded += (wire.field_head(1, len(opening) + size), opening, *parts)
    return b"".join(encoded)

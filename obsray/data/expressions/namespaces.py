"""The functions under `.str`, `.list`, `.dt`, `.struct` and `.map` of an expression. A null gives a null."""

import builtins
import functools
import itertools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data.blocks import columns
from obsray.data.expressions import kernels

E = TypeVar("E")


def _arrow(kernel: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(pc, kernel)(kernels.plain(value), *args, **kwargs)


def _or_nulls(function: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    """A block in which the column has only nulls may not know its type."""
    return value if pa.types.is_null(value.type) else function(value, *args, **kwargs)


class _Kernel:
    """A method that is one of Arrow's functions, and takes that function's options."""

    def __init__(self, kernel: str) -> None:
        self._kernel = kernel

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, namespace: "_Namespace[E] | None", owner: type) -> Callable[..., E]:
        if namespace is None:
            return self  # type: ignore[return-value]
        return functools.partial(namespace._kernel, self._name, self._kernel)


class _Namespace(Generic[E]):
    """Makes expressions that apply a function to one expression."""

    _prefix: str

    def __init__(self, call: Callable[..., E]) -> None:
        self._call = call

    def _apply(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> E:
        return self._call(f"{self._prefix}.{name}", functools.partial(_or_nulls, function), *args, **kwargs)

    def _kernel(self, name: str, kernel: str, /, *args: Any, **kwargs: Any) -> E:
        return self._apply(name, functools.partial(_arrow, kernel), *args, **kwargs)


class Texts(_Namespace[E]):
    """`match` takes a pattern of SQL's LIKE. Positions count characters, but `find` gives bytes."""

    _prefix = "str"
    len, byte_len, reverse = _Kernel("utf8_length"), _Kernel("binary_length"), _Kernel("utf8_reverse")
    upper, lower, capitalize, title, swapcase = (
        _Kernel(f"utf8_{name}") for name in ("upper", "lower", "capitalize", "title", "swapcase")
    )
    is_alpha, is_alnum, is_digit, is_decimal, is_numeric = (
        _Kernel(f"utf8_is_{name}") for name in ("alpha", "alnum", "digit", "decimal", "numeric")
    )
    is_space, is_lower, is_upper, is_title, is_printable = (
        _Kernel(f"utf8_is_{name}") for name in ("space", "lower", "upper", "title", "printable")
    )
    is_ascii, starts_with, ends_with = map(_Kernel, ("string_is_ascii", "starts_with", "ends_with"))
    contains, match, match_regex = map(_Kernel, ("match_substring", "match_like", "match_substring_regex"))
    find, find_regex = _Kernel("find_substring"), _Kernel("find_substring_regex")
    count, count_regex = _Kernel("count_substring"), _Kernel("count_substring_regex")
    replace, replace_regex = _Kernel("replace_substring"), _Kernel("replace_substring_regex")
    slice, replace_slice = _Kernel("utf8_slice_codeunits"), _Kernel("utf8_replace_slice")
    split, split_regex = _Kernel("split_pattern"), _Kernel("split_pattern_regex")
    split_whitespace, extract = _Kernel("utf8_split_whitespace"), _Kernel("extract_regex")
    center, lpad, rpad = _Kernel("utf8_center"), _Kernel("utf8_lpad"), _Kernel("utf8_rpad")

    def repeat(self, n: int) -> E:
        return self._kernel("repeat", "binary_repeat", n)

    def _trim(self, name: str, kernel: str, characters: str | None) -> E:
        if characters is None:
            return self._kernel(name, f"{kernel}_whitespace")
        return self._kernel(name, kernel, characters)

    def strip(self, characters: str | None = None) -> E:
        return self._trim("strip", "utf8_trim", characters)

    def lstrip(self, characters: str | None = None) -> E:
        return self._trim("lstrip", "utf8_ltrim", characters)

    def rstrip(self, characters: str | None = None) -> E:
        return self._trim("rstrip", "utf8_rtrim", characters)

    def pad(self, width: int, fillchar: str = " ", side: str = "right") -> E:
        sides = {"left": "utf8_lpad", "right": "utf8_rpad", "both": "utf8_center"}
        if side not in sides:
            raise ValueError(f"side must be 'left', 'right' or 'both', not {side!r}")
        return self._kernel("pad", sides[side], width, fillchar)


def _rounded_time(kernel: str, value: Any, unit: str) -> Any:
    """Arrow fails on a local time that a change of the clocks repeats or skips."""
    value = kernels.plain(value)
    if not getattr(value.type, "tz", None):
        return _arrow(kernel, value, 1, unit)
    local = pc.local_timestamp(value)
    rounded = _arrow(kernel, local, 1, unit)
    if unit in ("day", "week", "month", "quarter", "year"):
        return pc.assume_timezone(rounded, value.type.tz, ambiguous="earliest", nonexistent="latest")
    return pc.add_checked(value, pc.subtract(rounded, local))


class Times(_Namespace[E]):
    """Parts of dates and timestamps, in the column's own zone. A `unit` is such as `hour` or `month`."""

    _prefix = "dt"
    year, month, day, hour, minute, second = map(
        _Kernel, ("year", "month", "day", "hour", "minute", "second")
    )

    def strftime(self, fmt: str) -> E:
        return self._kernel("strftime", "strftime", fmt)

    def ceil(self, unit: str) -> E:
        return self._apply("ceil", functools.partial(_rounded_time, "ceil_temporal"), unit)

    def floor(self, unit: str) -> E:
        return self._apply("floor", functools.partial(_rounded_time, "floor_temporal"), unit)

    def round(self, unit: str) -> E:
        return self._apply("round", functools.partial(_rounded_time, "round_temporal"), unit)


def _lists(column: Any) -> pa.Array:
    """A tensor of one dimension is a list too."""
    array = columns.single(column)
    return array.storage if isinstance(array.type, pa.FixedShapeTensorType) else array


def _like(lists: pa.Array, edges: Any, items: pa.Array) -> pa.Array:
    kind = pa.LargeListArray if pa.types.is_large_list(lists.type) else pa.ListArray
    return kind.from_arrays(edges, items, mask=lists.is_null())


def _picked(column: Any, window: slice) -> pa.Array:
    lists = _lists(column)
    items, edges = columns.items_of(lists)
    chosen = [np.arange(start, stop)[window] for start, stop in itertools.pairwise(edges)]
    indices = np.concatenate([np.zeros(0, np.int64), *chosen])
    return _like(lists, np.cumsum([0, *map(len, chosen)]), items.take(indices))


def _item(column: Any, index: int) -> pa.Array:
    items, edges = columns.items_of(_lists(column))
    starts, stops = np.asarray(edges[:-1]), np.asarray(edges[1:])
    places = (stops if index < 0 else starts) + index
    return items.take(pa.array(places, mask=(places < starts) | (places >= stops)))


def _sorted(column: Any, order: str, null_placement: str) -> pa.Array:
    lists = _lists(column)
    items, edges = columns.items_of(lists)
    rows = np.repeat(np.arange(len(lists)), np.diff(edges))
    table = pa.table({"row": rows, "null": items.is_null(), "item": items})
    nulls = {"at_end": "ascending", "at_start": "descending"}[null_placement]
    return _like(
        lists,
        edges,
        table.sort_by([("row", "ascending"), ("null", nulls), ("item", order)])["item"].combine_chunks(),
    )


def _flattened(column: Any) -> pa.Array:
    lists = _lists(column)
    inner, outer_edges = columns.items_of(lists)
    items, inner_edges = columns.items_of(inner)
    return _like(lists, np.asarray(inner_edges)[outer_edges], items)


def _as_lists(column: Any) -> pa.Array:
    items, edges = columns.items_of(_lists(column))
    return _like(_lists(column), edges, items)


class Lists(_Namespace[E]):
    """Indexes and slices are Python's, but an index past the end gives null."""

    _prefix = "list"

    def len(self) -> E:
        return self._apply("len", lambda column: pc.list_value_length(_lists(column)))

    def get(self, index: int) -> E:
        return self._apply("get", _item, index)

    def slice(self, start: int | None = None, stop: int | None = None, step: int | None = None) -> E:
        return self[start:stop:step]

    def __getitem__(self, key: int | builtins.slice) -> E:
        return self._apply("slice", _picked, key) if isinstance(key, slice) else self.get(key)

    def sort(self, order: str = "ascending", null_placement: str = "at_end") -> E:
        if order not in ("ascending", "descending") or null_placement not in ("at_start", "at_end"):
            raise ValueError(
                "order is 'ascending' or 'descending', and null_placement 'at_start' or 'at_end'"
            )
        return self._apply("sort", _sorted, order, null_placement)

    def flatten(self) -> E:
        """Joins the lists in each list of lists."""
        return self._apply("flatten", _flattened)

    def to_list(self) -> E:
        return self._apply("to_list", _as_lists)


class Structs(_Namespace[E]):
    """The fields of a struct."""

    _prefix = "struct"

    def field(self, field_name: str | int) -> E:
        return self._kernel("field", "struct_field", [field_name])

    __getitem__ = field

    def field_by_index(self, index: int) -> E:
        return self.field(index)


def _of_map(column: Any, part: int) -> pa.Array:
    maps = columns.single(column)
    pairs, edges = columns.items_of(maps)
    return _like(maps, edges, pairs.flatten()[part])


class Maps(_Namespace[E]):
    """The keys or the values of each map, as a list."""

    _prefix = "map"

    def keys(self) -> E:
        return self._apply("keys", _of_map, 0)

    def values(self) -> E:
        return self._apply("values", _of_map, 1)

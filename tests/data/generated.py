"""Tables of every Arrow type, with nulls and extreme values, and a way to compare them bit for bit."""

import decimal
import os
import struct

import numpy as np
import pyarrow as pa
from hypothesis import settings, strategies as st

from obsray.data.blocks import types

ROUNDS = settings(max_examples=int(os.environ.get("OBSRAY_TEST_TABLES", "60")))

UNITS = ["s", "ms", "us", "ns"]
WHOLES = [getattr(pa, f"{sign}int{bits}")() for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [pa.float16(), pa.float32(), pa.float64()]
DECIMALS = [pa.decimal128(5, 2), pa.decimal128(38, 10), pa.decimal256(60, 0), pa.decimal64(12, 3)]
TEXTS = [pa.string(), pa.large_string()]
TIMES = [
    *(pa.timestamp(unit, zone) for unit in UNITS for zone in (None, "UTC", "Europe/Paris", "+05:30")),
    *map(pa.duration, UNITS),
    *[pa.date32(), pa.date64(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")],
]
OTHERS = [pa.bool_(), pa.binary(), pa.large_binary(), pa.binary(3), pa.null(), pa.uuid()]
CODED = [pa.dictionary(pa.int8(), pa.string(), True), pa.dictionary(pa.int32(), pa.int64())]
FLAT = st.one_of(*map(st.sampled_from, (WHOLES, FLOATS, DECIMALS, TEXTS, TIMES, OTHERS, CODED)))
ANY = st.recursive(
    FLAT,
    lambda inner: st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        inner.map(lambda kind: pa.list_(kind, 2)),
        inner.map(lambda kind: pa.map_(pa.string(), kind)),
        st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(pa.struct),
    ),
    max_leaves=3,
)
TEXT = st.text(max_size=5) | st.sampled_from(["", "NA", "007", "1", "1.5", "a,b", 'a"\n;', " x ", "true"])


def _between(low, high):
    edges = [n for n in (low, high, 2**53 + 1, 1_700_000_000_000_000_001) if low <= n <= high]
    return st.integers(low, high) | st.sampled_from(edges) | st.integers(max(low, -5), 5)


def _counts(kind):
    if pa.types.is_time(kind):
        return _between(0, 86_400 * 1000 ** UNITS.index(kind.unit) - 1)
    if pa.types.is_date(kind):
        return _between(-(2**31), 2**31 - 1).map(
            lambda days: days * (86_400_000 if kind == pa.date64() else 1)
        )
    return _between(-(2**63) + 1, 2**63 - 1)


def _leaves(kind):
    if pa.types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        return _between(int(limits.min), int(limits.max))
    if pa.types.is_floating(kind):
        return st.floats(width=kind.bit_width) | st.sampled_from([float("nan"), -0.0, 1.0])
    if pa.types.is_decimal(kind):
        most = 10**kind.precision - 1
        return _between(-most, most).map(lambda digits: decimal.Decimal(f"{digits}e-{kind.scale}"))
    if pa.types.is_fixed_size_binary(kind):
        return st.binary(min_size=kind.byte_width, max_size=kind.byte_width)
    if types.is_bytes(kind):
        return st.binary(max_size=4)
    return TEXT if types.is_text(kind) else st.booleans() if kind == pa.bool_() else st.none()


@st.composite
def arrays(draw, kind, size):
    nullable = draw(st.booleans())

    def several(values):
        return draw(st.lists(st.none() | values if nullable else values, min_size=size, max_size=size))

    if pa.types.is_dictionary(kind):
        return draw(arrays(kind.value_type, size)).dictionary_encode().cast(kind)
    if kind == pa.uuid():
        return pa.ExtensionArray.from_storage(kind, draw(arrays(kind.storage_type, size)))
    if pa.types.is_temporal(kind):
        return pa.array(several(_counts(kind)), f"int{kind.bit_width}").view(kind)
    if not pa.types.is_nested(kind):
        return pa.array(several(_leaves(kind)), kind)
    lengths = several(st.integers(0, 2))
    mask = pa.array([length is None for length in lengths], pa.bool_())
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays([draw(arrays(f.type, size)) for f in kind], kind.names, mask=mask)
    if pa.types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(draw(arrays(kind.value_type, 2 * size)), 2, mask=mask)
    edges = np.cumsum([0, *(length or 0 for length in lengths)]).tolist()
    if pa.types.is_map(kind):
        keys = pa.array([f"k{i}" for i in range(edges[-1])], pa.string())
        return pa.MapArray.from_arrays(edges, keys, draw(arrays(kind.item_type, edges[-1])), mask=mask)
    lists = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
    return lists.from_arrays(edges, draw(arrays(kind.value_type, edges[-1])), mask=mask)


@st.composite
def tables(draw, kinds=ANY):
    """Slices, as most blocks are."""
    size = draw(st.integers(2, 6))
    chosen = draw(st.lists(kinds, min_size=1, max_size=3))
    return pa.table({f"c{i}": draw(arrays(kind, size)) for i, kind in enumerate(chosen)}).slice(1)


def exactly(scalar):
    """Equal only for the same value: it tells -0.0 from 0.0, NaN from null, and counts nanoseconds."""
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if pa.types.is_dictionary(kind):
        return exactly(scalar.value)
    if pa.types.is_struct(kind):
        return [(name, exactly(scalar[name])) for name in kind.names]
    if pa.types.is_nested(kind):
        return list(map(exactly, scalar.values))
    if pa.types.is_date(kind):
        return "day", scalar.value // (86_400_000 if kind == pa.date64() else 1)
    if pa.types.is_temporal(kind):
        return "ns", scalar.value * 1000 ** (3 - UNITS.index(kind.unit))
    value = scalar.as_py()
    if pa.types.is_floating(kind):
        return "nan" if value != value else struct.pack("d", value)
    return type(value), value


def contents(table):
    return {name: list(map(exactly, table[name])) for name in table.column_names}

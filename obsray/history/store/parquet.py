"""Turning rows into a finished segment and its index, and searching that index."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from obsray.history.store import schema

_KEY_BYTES = 8
_OWN_GROUP = 2048
"""Events of one name get a row group to themselves from this many, so that others are read without them."""


def encode(rows: pa.Table, names: dict[str, int]) -> tuple[pa.Buffer, tuple[str, ...]]:
    """A Parquet file, and the event names that fill its leading row groups."""
    groups = tuple(name for name, count in names.items() if count >= _OWN_GROUP)
    rows = rows.cast(schema.dated(rows.schema))
    columns = rows.column_names
    rising = [name for name in columns if name in schema.RISING]
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        rows.schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=[name for name in columns if name in schema.REPETITIVE | schema.REPETITIVE_NUMBERS],
        column_encoding=dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
        write_statistics=["cursor", "time", "name"],
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        for name in groups:
            writer.write_table(rows.filter(pc.equal(rows["name"], name)), row_group_size=len(rows))
        if groups:
            rows = rows.filter(pc.invert(pc.is_in(rows["name"], pa.array(groups))))
        if len(rows):
            writer.write_table(rows, row_group_size=len(rows))
    return sink.getvalue(), groups


def keys_of(ids: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The index key of each id. Ids are hashes, so their first bytes nearly always tell them apart."""
    if isinstance(ids, pa.ChunkedArray):
        ids = ids.combine_chunks()
    padded = pc.ascii_rpad(ids.fill_null(""), _KEY_BYTES).cast(pa.binary())
    return pc.binary_slice(padded, 0, _KEY_BYTES).cast(pa.binary(_KEY_BYTES)).view(pa.uint64())


def index_of(rows: pa.Table) -> bytes:
    keys = pc.unique(keys_of(rows["entity_id"]))
    return bytes(memoryview(keys.buffers()[1])[: len(keys) * _KEY_BYTES])


def keys_in(index: bytes) -> pa.Array:
    return pa.Array.from_buffers(pa.uint64(), len(index) // _KEY_BYTES, [None, pa.py_buffer(index)])


def may_hold(index: bytes, keys: pa.Array) -> pa.Array:
    """For each key. Hashing costs more than probing, so the shorter side is the one that is hashed."""
    present = keys_in(index)
    if len(keys) < len(present):
        present = present.filter(pc.is_in(present, keys))
    return pc.is_in(keys, present)


def may_start_with(index: bytes, prefixes: Collection[str]) -> bool:
    return any(prefix.encode()[:_KEY_BYTES] in index for prefix in prefixes)

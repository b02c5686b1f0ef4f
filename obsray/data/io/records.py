"""Formats that hold one record after another: TFRecords and Avro. Each needs its extra."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from obsray.data import extras
from obsray.data.blocks import batches, columns, storing, tables, types
from obsray.data.blocks.batches import Row
from obsray.data.exceptions import ReadError
from obsray.data.io.encoders import Encoder
from obsray.data.io.files import Format, Part
from obsray.data.work.stages import Needed

_LISTS = {"bytes_list": pa.binary(), "float_list": pa.float32(), "int64_list": pa.int64()}


def in_tables(rows: Iterable[Row], chunk_bytes: int) -> Iterator[pa.Table]:
    """Few rows at first, since each may be large."""
    held: list[Row] = []
    size = 16
    for row in rows:
        held.append(row)
        if len(held) >= size:
            table, held = batches.from_rows(held), []
            size = max(1, min(16_384, min(chunk_bytes, 8 << 20) * len(table) // max(1, table.nbytes)))
            yield table
    if held:
        yield batches.from_rows(held)


def _framed(stream: pa.NativeFile) -> Iterator[bytes]:
    """The library's own reader opens only local paths, and checks no checksum."""
    checksum = extras.load("tfrecord", "tfrecords").TFRecordWriter.masked_crc
    while head := stream.read(12):
        if head[8:] != checksum(head[:8]):
            raise ReadError(
                "it is damaged, or is not a TFRecord file. If it is compressed, set arrow_open_stream_args."
            )
        (left,) = struct.unpack("<Q", head[:8])
        parts = []
        while left and (part := stream.read(min(left, 64 << 20))):
            parts.append(part)
            left -= len(part)
        record = b"".join(parts)
        if left or stream.read(4) != checksum(record):
            raise ReadError("a record is damaged or cut short.")
        yield record


@dataclass
class TfRecords(Format):
    """A row for each `tf.train.Example`. A feature with one value in every record of its file is no list."""

    lists: Sequence[str] = ()
    name = "TFRecords"

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        example = extras.load("tfrecord", "tfrecords").example_pb2.Example
        made: list[pa.Table] = []
        held: list[Any] = []
        kinds: dict[str, set[str]] = {}
        with part.file.open(self.compression) as stream:
            for record in _framed(stream):
                held.append(_features_of(example, record))
                # A table without columns would not know its number of rows.
                if len(held) % 1024 == 0 and any(held[-1024:]):
                    made.append(_of_features(held, kinds))
                    held = []
        last = _of_features(held, kinds)
        if held and not last.num_columns:
            if not made:
                raise ReadError("none of its records has a feature.")
            last = pa.table({made[0].column_names[0]: pa.nulls(len(held))})
        table = tables.concat([*made, last])
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name not in self.lists and types.is_list(column.type):
                ends = pc.min_max(pc.list_value_length(column)).as_py()
                if ends == {"min": 1, "max": 1}:
                    table = tables.with_column(table, name, pc.list_element(column, 0))
        yield table


def _features_of(example: Any, record: bytes) -> Any:
    try:
        parsed = example.FromString(record)
    except DecodeError as error:
        raise ReadError(f"a record is not a tf.train.Example: {error}") from None
    if len(UnknownFieldSet(parsed)):
        raise ReadError("a record has more than a tf.train.Example does, as a SequenceExample has.")
    return parsed.features.feature


def _of_features(records: list[Any], known: dict[str, set[str]]) -> pa.Table:
    """`known` has the kind of each feature in the file so far."""
    made = {}
    for name in sorted({name for features in records for name in features}):
        found = [(one := features.get(name), one and one.WhichOneof("kind")) for features in records]
        kinds = known.setdefault(name, set())
        kinds.update(kind for _, kind in found if kind)
        if len(kinds) > 1:
            raise ReadError(f"the feature {name!r} is a {' and a '.join(sorted(kinds))}.")
        values = [list(getattr(feature, kind).value) if kind else None for feature, kind in found]
        made[name] = pa.array(values, pa.list_(_LISTS[min(kinds)]) if kinds else pa.null())
    return pa.table(made)


class TfRecordsEncoder(Encoder):
    """Writes one file of `tf.train.Example`s."""

    name, extension = "TFRecords", "tfrecords"
    has_types = False

    def write(self, table: pa.Table) -> None:
        library = extras.load("tfrecord", "tfrecords")
        checksum = library.TFRecordWriter.masked_crc
        features = {field.name: _feature_values(field, table[field.name]) for field in table.schema}
        for row in range(len(table)):
            example = library.example_pb2.Example()
            for name, (kind, values) in features.items():
                feature = example.features.feature[name]
                if values[row] is not None:
                    getattr(feature, kind).SetInParent()
                    getattr(feature, kind).value.extend(values[row])
            record = example.SerializeToString(deterministic=True)
            size = struct.pack("<Q", len(record))
            self.stream.write(size + checksum(size) + record + checksum(record))


def _feature_values(field: pa.Field, column: pa.ChunkedArray) -> tuple[str, list[Any]]:
    array = columns.decoded(columns.single(column))
    array = (
        array.storage
        if isinstance(array.type, pa.FixedShapeTensorType) and len(array.type.shape) == 1
        else array
    )
    items, edges = (
        columns.items_of(array) if types.is_list(array.type) else (array, np.arange(len(array) + 1))
    )
    items = columns.decoded(items)
    kind = items.type
    if types.is_list(array.type) and items.null_count and not pa.types.is_nested(kind):
        raise storing.cannot_hold("TFRecords", field, "a list has a null in it")
    if pa.types.is_floating(kind):
        name, items = "float_list", items.cast(pa.float64())
        narrow = items.cast(pa.float32(), safe=False).cast(pa.float64())
        if pc.any(pc.and_(pc.not_equal(narrow, items), pc.invert(pc.is_nan(items)))).as_py():
            remedy = f"with_column({field.name!r}, col({field.name!r}).cast('float32'))"
            raise storing.cannot_hold(
                "TFRecords", field, f"its floats have 32 bits. To round them, use {remedy}"
            )
    elif types.is_text(kind) or types.is_bytes(kind):
        name, items = "bytes_list", items.cast(pa.large_binary())
    elif pa.types.is_integer(kind) or kind in (pa.bool_(), pa.null()):
        name, items = "int64_list", tables.cast(field.name, items, pa.int64())
    else:
        raise storing.cannot_hold(
            "TFRecords", field, "it has only whole numbers, floats, bytes and lists of them"
        )
    values, present = items.to_pylist(), array.is_valid().to_pylist()
    return name, [values[edges[row] : edges[row + 1]] if there else None for row, there in enumerate(present)]


class Avro(Format):
    name = "Avro"
    bytes_per_row = 500

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        with part.file.open(self.compression) as stream:
            records = extras.load("fastavro", "avro").reader(stream)
            yield from in_tables(
                (one if isinstance(one, dict) else {"item": one} for one in records), chunk_bytes
            )

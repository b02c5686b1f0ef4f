"""Formats that hold one record after another: TFRecords, WebDataset and Avro. Each needs its extra."""

import io
import json
import struct
import tarfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from obsray.data import extras
from obsray.data.blocks import batches, columns, storing, tables, types
from obsray.data.blocks.batches import Row
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.io.encoders import Encoder
from obsray.data.io.files import Format, Part
from obsray.data.work.stages import Needed

_LISTS = {"bytes_list": pa.binary(), "float_list": pa.float32(), "int64_list": pa.int64()}
_IMAGES = {
    "jpg": "JPEG",
    "jpeg": "JPEG",
    "png": "PNG",
    "ppm": "PPM",
    "pgm": "PPM",
    "pbm": "PPM",
    "pnm": "PPM",
}
_TEXTS, _WHOLES = ("txt", "text"), ("cls", "cls2")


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
        with part.file.open(self.compression) as stream:
            for record in _framed(stream):
                try:
                    held.append(example.FromString(record).features.feature)
                except Exception as error:
                    raise ReadError(f"a record is not a tf.train.Example: {error}") from None
                if len(held) == 1024:
                    made, held = [*made, _of_features(held)], []
        table = tables.concat([*made, _of_features(held)])
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name not in self.lists and types.is_list(column.type):
                ends = pc.min_max(pc.list_value_length(column)).as_py()
                if ends == {"min": 1, "max": 1}:
                    table = tables.with_column(table, name, pc.list_element(column, 0))
        yield table


def _of_features(records: list[Any]) -> pa.Table:
    made = {}
    for name in sorted({name for features in records for name in features}):
        found = [(one := features.get(name), one and one.WhichOneof("kind")) for features in records]
        kinds = {kind for _, kind in found if kind}
        if len(kinds) > 1:
            raise ReadError(f"the feature {name!r} is a {' and a '.join(sorted(kinds))}.")
        values = [list(getattr(feature, kind).value) if kind else None for feature, kind in found]
        made[name] = pa.array(values, pa.list_(_LISTS[kinds.pop()]) if kinds else pa.null())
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
    kind = items.type
    if items is not array and items.null_count:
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


def _ending(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _decoded(name: str, data: Any) -> Any:
    """Pickles stay bytes, since loading one runs its code."""
    ending = _ending(name)
    if not isinstance(data, bytes):
        return data
    if ending in _IMAGES:
        from PIL import Image

        return np.asarray(Image.open(io.BytesIO(data)))
    if ending == "npy":
        return np.load(io.BytesIO(data), allow_pickle=False)
    if ending == "json":
        return json.loads(data)
    return data.decode() if ending in _TEXTS else int(data) if ending in _WHOLES else data


def _through(codec: Any, default: Callable[[str, Any], Any], sample: Row) -> Row:
    """`codec` is true for the default, false for none, a function of a sample, or a list of those."""
    for one in codec if isinstance(codec, list) else [codec]:
        if callable(one):
            sample = one(sample)
        elif one:
            sample = {
                name: value if name.startswith("__") else default(name, value)
                for name, value in sample.items()
            }
    return sample


@dataclass
class WebDataset(Format):
    """A row for each run of a tar file's members whose names agree up to the first dot."""

    decoder: Any
    fileselect: Callable[[str], bool] | None
    filerename: Callable[[str], str] | None
    suffixes: Sequence[str] | None
    expand_json: bool
    name = "WebDataset"

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        library = extras.load("webdataset.tariterators", "webdataset")
        with part.file.open(self.compression) as stream:
            members = library.tar_file_iterator(
                stream, select_files=self.fileselect, rename_files=self.filerename
            )
            placed = ({**member, "__url__": part.file.path} for member in members)
            samples = library.group_by_keys(placed, lcase=False, suffixes=self.suffixes)
            try:
                yield from in_tables(map(self._row, samples), chunk_bytes)
            except tarfile.TarError as error:
                raise ReadError(f"it is not a whole tar file: {error}") from None

    def _row(self, sample: Row) -> Row:
        sample = _through(self.decoder, _decoded, sample)
        if self.expand_json and "json" in sample:
            fields = _decoded("json", sample["json"])
            if not isinstance(fields, dict) or fields.keys() & sample.keys():
                raise ReadError(f"expand_json needs an object with new names in {sample.get('__key__')}.json")
            sample |= fields
        return sample


def _encoded(name: str, value: Any) -> Any:
    ending, buffer = _ending(name), io.BytesIO()
    if value is None or isinstance(value, bytes):
        return value
    if ending == "json":
        return json.dumps(value, default=lambda array: array.tolist()).encode()
    if ending == "npy":
        np.save(buffer, value, allow_pickle=False)
    elif ending in _IMAGES:
        from PIL import Image

        Image.fromarray(value).save(buffer, _IMAGES[ending])
    elif isinstance(value, str) or (ending in _WHOLES and isinstance(value, int)):
        return str(value).encode()
    return buffer.getvalue() or value


class WebDatasetEncoder(Encoder):
    """Writes one tar file. A null is a member that the sample lacks."""

    name, extension = "WebDataset", "tar"
    has_types = False

    def __init__(self, stream: pa.NativeFile, schema: pa.Schema, options: Mapping[str, Any]) -> None:
        super().__init__(stream, schema, options)
        library = extras.load("webdataset", "webdataset")
        self._writer = library.TarWriter(stream, encoder=False, keep_meta=True, format="PAX_FORMAT")
        self._encoder = options["encoder"]
        self._last_key: str | None = None

    def write(self, table: pa.Table) -> None:
        for row in batches.to_rows(table):
            sample = _through(self._encoder, _encoded, row)
            sample.pop("__url__", None)
            given = sample.pop("__key__", None)
            key = uuid.uuid4().hex if given is None else str(given)
            base = key.rpartition("/")[2]
            if key == self._last_key or not base or "." in base or key.startswith("__"):
                raise SchemaError(
                    f"the __key__ {key!r} would not read back: it must differ from the one before it, have no dot, "
                    "and not start with __"
                )
            members = {name: value for name, value in sample.items() if value is not None}
            for name, value in members.items():
                if not isinstance(value, bytes | str) or "/" in name:
                    raise SchemaError(
                        f"WebDataset cannot hold the column {name!r} ({type(value).__name__}). Give it a name with "
                        "no slash that ends in .json, .npy, .png or .cls, or give an encoder."
                    )
            if not members:
                raise SchemaError(f"WebDataset cannot hold the sample {key!r}, which has only nulls")
            self._writer.write(
                {"__key__": key} | {n: v.encode() if isinstance(v, str) else v for n, v in members.items()}
            )
            self._last_key = key

    def close(self) -> None:
        self._writer.close()
        super().close()


class Avro(Format):
    name = "Avro"
    bytes_per_row = 500

    def read(self, part: Part, columns: Needed, chunk_bytes: int) -> Iterator[pa.Table]:
        with part.file.open(self.compression) as stream:
            records = extras.load("fastavro", "avro").reader(stream)
            yield from in_tables(
                (one if isinstance(one, dict) else {"item": one} for one in records), chunk_bytes
            )

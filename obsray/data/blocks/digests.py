"""Checksums of the values in a table. How it is sliced, and what lies under its nulls, does not count."""

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest


def of_table(table: pa.Table) -> int:
    digest = of_text((len(table), table.column_names, [str(kind) for kind in table.schema.types]))
    for column in table.combine_chunks().columns if len(table) else ():
        for chunk in column.chunks:
            digest = _of_array(chunk, digest)
    return digest


def of_text(value: object, digest: int = 0) -> int:
    return xxh3_64_intdigest(ascii(value).encode(), digest)


def _of_array(array: pa.Array, digest: int) -> int:
    kind, test = array.type, pa.types
    if not len(array) or test.is_null(kind):
        return digest
    if isinstance(kind, pa.BaseExtensionType):
        return _of_array(array.storage, digest)
    if test.is_dictionary(kind):
        return _of_array(array.indices, _of_array(array.dictionary, digest))
    if test.is_string_view(kind) or test.is_binary_view(kind):
        return _of_array(array.cast(pa.large_binary()), digest)
    if test.is_union(kind) or test.is_run_end_encoded(kind):
        return of_text(array.to_pylist(), digest)
    if array.null_count:
        digest = _of_array(array.is_valid(), of_text("nulls", digest))
    if test.is_struct(kind):
        for child in array.flatten():
            digest = _of_array(child, digest)
        return digest
    if test.is_map(kind):
        array = array.view(pa.list_(kind.field(0)))
    if test.is_nested(kind) or test.is_fixed_size_list(kind):
        return _of_array(array.flatten(), _of_array(array.value_lengths(), digest))
    return _of_values(array.drop_null() if array.null_count else array, digest)


def _of_values(array: pa.Array, digest: int) -> int:
    """For flat values without nulls."""
    if not len(array):
        return digest
    if pa.types.is_boolean(array.type):
        array = array.cast(pa.uint8())
    _, first, *data = array.buffers()
    start, stop = array.offset, array.offset + len(array)
    if not data:
        return xxh3_64_intdigest(first[start * array.type.byte_width : stop * array.type.byte_width], digest)
    large = pa.types.is_large_string(array.type) or pa.types.is_large_binary(array.type)
    offsets = np.frombuffer(first, np.int64 if large else np.int32, stop + 1)[start:]
    digest = xxh3_64_intdigest(np.diff(offsets).data, digest)
    return xxh3_64_intdigest(data[0][int(offsets[0]) : int(offsets[-1])], digest) if data[0] else digest

"""The type that holds the values of two others, and casts to it. A cast that would change a value raises."""

import pyarrow as pa

from obsray.data.blocks import columns, times, types
from obsray.data.blocks.types import ObjectType, RaggedTensorType, describe, is_tensor
from obsray.data.exceptions import SchemaError

_HOLLOW = (pa.struct([]), pa.list_(pa.null()))
"""The types of `{}` and `[]`, which say nothing of the values beside them."""
_COMPUTABLE = {
    pa.float16().id: pa.float32(),
    pa.string_view().id: pa.large_string(),
    pa.binary_view().id: pa.large_binary(),
}


def common_type(name: str, one: pa.DataType, other: pa.DataType) -> pa.DataType:
    try:
        return _common(one, other)
    except (pa.ArrowException, TypeError):
        raise SchemaError(
            f"the column {name!r} is {describe(one)} in one block and {describe(other)} in another"
        ) from None


def _common(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if one == other:
        return one
    for pair in ((one, other), (other, one)):
        if (kind := _absorbing(*pair)) is not None:
            return kind
    if is_tensor(one) and is_tensor(other):
        value_type = _common(one.value_type, other.value_type)
        shape = getattr(one, "shape", None)
        same = shape is not None and shape == getattr(other, "shape", None)
        return pa.fixed_shape_tensor(value_type, shape) if same else RaggedTensorType(value_type)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        fields = {field.name: field.type for field in one}
        for field in other:
            fields[field.name] = _common(fields.get(field.name, field.type), field.type)
        return pa.struct(fields)
    if types.is_list(one) and types.is_list(other):
        large = pa.types.is_large_list(one) or pa.types.is_large_list(other)
        return (pa.large_list if large else pa.list_)(_common(one.value_type, other.value_type))
    if pa.types.is_map(one) and pa.types.is_map(other):
        return pa.map_(_common(one.key_type, other.key_type), _common(one.item_type, other.item_type))
    if pa.types.is_timestamp(one) and pa.types.is_timestamp(other) and one.tz and other.tz != one.tz:
        one, other = pa.timestamp(one.unit, "UTC"), pa.timestamp(other.unit, other.tz and "UTC")
    schemas = [pa.schema([("", one)]), pa.schema([("", other)])]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _absorbing(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The rules that are not symmetric, for this order of the two."""
    if pa.types.is_null(other) or (isinstance(one, ObjectType) and other in _HOLLOW):
        return one
    if pa.types.is_dictionary(other) and not pa.types.is_null(one):
        return _common(one, other.value_type)
    if types.is_list(one) and isinstance(other, pa.FixedShapeTensorType) and len(other.shape) == 1:
        return _common(one, other.storage_type)
    if pa.types.is_timestamp(one) and one.tz is None and pa.types.is_date(other):
        return one
    if one == pa.uint64() and pa.types.is_signed_integer(other):
        return one
    if pa.types.is_decimal(one) and pa.types.is_integer(other):
        return _common(one, pa.decimal128(20, 0))
    if types.is_text(one) and types.is_text(other):
        return pa.large_string()
    if (pa.types.is_decimal(one) and pa.types.is_floating(other)) or (
        types.is_text(one) and types.is_bytes(other)
    ):
        raise TypeError("Arrow would round the decimals, or make bytes of the text")
    return None


def computable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The same values, in a type that Arrow can compare, group and add."""
    kind = column.type
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return computable(pa.chunked_array(map(columns.decoded, column.chunks), kind.value_type))
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return column.cast(pa.decimal128(kind.precision, kind.scale))
    return column.cast(_COMPUTABLE[kind.id]) if kind.id in _COMPUTABLE else column


def cast(name: str, column: pa.ChunkedArray | pa.Array, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == kind:
        return column
    try:
        if isinstance(column, pa.ChunkedArray):
            return pa.chunked_array([_cast(chunk, kind) for chunk in column.chunks], kind)
        return _cast(column, kind)
    except pa.ArrowException as error:
        raise SchemaError(
            f"the column {name!r} cannot go from {describe(column.type)} to {describe(kind)}: {error}"
        ) from None


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if pa.types.is_dictionary(array.type) and not pa.types.is_dictionary(kind):
        return _cast(columns.decoded(array), kind)
    if isinstance(kind, ObjectType):
        return columns.objects(columns.to_values(array))
    if isinstance(kind, RaggedTensorType):
        return columns.ragged(columns.to_values(array), kind.value_type)
    if isinstance(array.type, pa.FixedShapeTensorType):
        return _cast(array.storage, kind)
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.ExtensionArray.from_storage(kind, array.cast(kind.storage_type))
    if pa.types.is_struct(kind) and pa.types.is_struct(array.type) and kind.num_fields:
        present = {field.name: member for field, member in zip(array.type, array.flatten(), strict=True)}
        members = [_cast(present.get(field.name, pa.nulls(len(array))), field.type) for field in kind]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=array.is_null())
    if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and types.is_list(array.type):
        items, edges = columns.items_of(array)
        lists = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
        return lists.from_arrays(edges, _cast(items, kind.value_type), kind, mask=array.is_null())
    if pa.types.is_map(kind) and pa.types.is_map(array.type):
        pairs, edges = columns.items_of(array)
        keys, items = map(_cast, pairs.flatten(), (kind.key_type, kind.item_type))
        return pa.MapArray.from_arrays(pa.array(edges, pa.int32()), keys, items, kind, mask=array.is_null())
    if (pa.types.is_time(kind) or pa.types.is_timestamp(kind)) and types.is_text(array.type):
        return times.from_text(array, kind)
    return array.cast(kind)

"""Brings columns to the fewer types that a table format has. A value that would change is an error."""

import pyarrow as pa

from obsray.data.blocks import casting, digests, types
from obsray.data.exceptions import SchemaError

_WIDER = {
    pa.uint8(): pa.int16(), pa.uint16(): pa.int32(), pa.uint32(): pa.int64(), pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(), pa.date64(): pa.date32(),
}  # fmt: skip


def plain_type(kind: pa.DataType, unit: str = "us") -> pa.DataType:
    """The nearest of the types that SQL has too. Times with a zone become the same instants in UTC."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type, unit)
    if isinstance(kind, pa.FixedShapeTensorType) and len(kind.shape) == 1:
        return plain_type(kind.storage_type, unit)
    if isinstance(kind, pa.BaseExtensionType):
        raise TypeError("it has no such type")
    if types.is_list(kind):
        return pa.list_(plain_type(kind.value_type, unit))
    if pa.types.is_map(kind):
        return pa.map_(plain_type(kind.key_type, unit), plain_type(kind.item_type, unit))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type, unit)) for field in kind])
    if pa.types.is_timestamp(kind):
        return pa.timestamp(unit, kind.tz and "UTC")
    if pa.types.is_decimal(kind):
        # SQL's scale lies between 0 and the precision. ORC's library aborts the process at any other.
        scale = max(0, kind.scale)
        return pa.decimal128(min(38, max(0, kind.precision - kind.scale) + scale), min(38, scale))
    return (
        pa.string()
        if types.is_text(kind)
        else pa.binary()
        if types.is_bytes(kind)
        else _WIDER.get(kind, kind)
    )


def plain_field(format: str, field: pa.Field, unit: str = "us") -> pa.Field:
    try:
        return pa.field(field.name, plain_type(field.type, unit))
    except (TypeError, ValueError) as error:
        raise cannot_hold(format, field, error) from None


def cannot_hold(format: str, field: pa.Field, reason: object) -> SchemaError:
    return SchemaError(
        f"{format} cannot hold the column {field.name!r} ({types.describe(field.type)}): {reason}"
    )


def exactly(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The rows in a stored table's schema. Columns that they lack are null."""
    made = []
    for field in schema:
        column = table[field.name] if field.name in table.column_names else pa.nulls(len(table), field.type)
        if column.type != field.type:
            column = _converted(field, column)
        if column.null_count and not field.nullable:
            raise SchemaError(f"the column {field.name!r} has nulls, which the table does not allow")
        made.append(column)
    return pa.Table.from_arrays(made, schema=schema)


def _converted(field: pa.Field, column: pa.ChunkedArray) -> pa.ChunkedArray:
    column = casting.computable(column)
    both = f"the column {field.name!r} is {types.describe(column.type)}, and {field.type} where it is written"
    try:
        # Raises for kinds that Arrow would convert all the same, such as text and numbers.
        wide = casting.common_type(field.name, column.type, field.type)
    except SchemaError:
        raise SchemaError(both) from None
    stored = casting.cast(field.name, column, field.type)
    # Arrow's own check misses rounded floats, dropped fields and dropped times of day.
    if wide != field.type:
        before, after = (pa.table([casting.cast(field.name, c, wide)], ["v"]) for c in (column, stored))
        if digests.of_table(before) != digests.of_table(after):
            raise SchemaError(f"{both}, which would change its values. Convert it first.")
    return stored

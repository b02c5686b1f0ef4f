"""Column types beyond Arrow's plain ones. Tensors of one shape use Arrow's `fixed_shape_tensor`."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

_TEXTS = {kind.id for kind in (pa.string(), pa.large_string(), pa.string_view())}
_BYTES = {kind.id for kind in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1))}
_LISTS = {make(pa.null()).id for make in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)}
_LISTS.add(pa.list_(pa.null(), 1).id)


class RaggedTensorType(pa.ExtensionType):  # type: ignore[misc]
    """Arrays whose shape differs from row to row."""

    def __init__(self, value_type: pa.DataType) -> None:
        storage = pa.struct({"data": pa.large_list(value_type), "shape": pa.list_(pa.int64())})
        super().__init__(storage, "obsray.ragged_tensor")

    @property
    def value_type(self) -> pa.DataType:
        return self.storage_type.field("data").type.value_type

    def __arrow_ext_serialize__(self) -> bytes:
        return b"1"

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "RaggedTensorType":
        return cls(storage_type.field("data").type.value_type)


class ObjectType(pa.ExtensionType):  # type: ignore[misc]
    """Python values that Arrow has no type for, pickled one by one."""

    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "obsray.object")

    def __arrow_ext_serialize__(self) -> bytes:
        return b"1"

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "ObjectType":
        return cls()


pa.register_extension_type(RaggedTensorType(pa.int8()))
pa.register_extension_type(ObjectType())


def is_tensor(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.FixedShapeTensorType | RaggedTensorType)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def is_text(kind: pa.DataType) -> bool:
    return kind.id in _TEXTS


def is_bytes(kind: pa.DataType) -> bool:
    return kind.id in _BYTES


def is_list(kind: pa.DataType) -> bool:
    return kind.id in _LISTS


def within(kind: pa.DataType) -> Iterator[pa.DataType]:
    """The type, and every type that it is made of."""
    yield kind
    if pa.types.is_dictionary(kind):
        yield from within(kind.value_type)
    elif isinstance(kind, pa.BaseExtensionType):
        yield from within(kind.storage_type)
    else:
        for index in range(kind.num_fields):
            yield from within(kind.field(index).type)


def holds_pickles(kind: pa.DataType) -> bool:
    return any(isinstance(part, ObjectType) for part in within(kind))


def describe(kind: Any) -> str:
    if isinstance(kind, pa.FixedShapeTensorType):
        return f"tensor(shape={tuple(kind.shape)}, dtype={kind.value_type})"
    if isinstance(kind, RaggedTensorType):
        return f"tensor(shape varies, dtype={kind.value_type})"
    return "object" if isinstance(kind, ObjectType) else str(kind)

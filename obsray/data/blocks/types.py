"""Column types beyond Arrow's plain ones. Tensors of one shape use Arrow's `fixed_shape_tensor`."""

from typing import Any

import pyarrow as pa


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


def describe(kind: Any) -> str:
    if isinstance(kind, pa.FixedShapeTensorType):
        return f"tensor(shape={tuple(kind.shape)}, dtype={kind.value_type})"
    if isinstance(kind, RaggedTensorType):
        return f"tensor(shape varies, dtype={kind.value_type})"
    return "object" if isinstance(kind, ObjectType) else str(kind)

"""Batches as TensorFlow's tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from obsray.data.blocks import casting, columns, tables, types
from obsray.data.exceptions import SchemaError

Columns = str | Sequence[str]


def dataset_of(
    batches: Iterable[pa.Table], schema: Callable[[], pa.Schema], parts: Sequence[tuple[Columns, Any]]
) -> Any:
    """`parts` has the columns of each member of the tuples, with their type specs if the user gave them."""
    import tensorflow as tf

    def each(names: Columns, make: Callable[[str], Any]) -> Any:
        return make(names) if isinstance(names, str) else {name: make(name) for name in names}

    def inferred(name: str) -> Any:
        tables.require(schema(), [name])
        return _spec(schema().field(name))

    specs = tuple(each(names, inferred) if given is None else given for names, given in parts)

    def member(table: pa.Table, names: Columns, spec: Any) -> Any:
        return each(names, lambda name: _tensor(table, name, spec if isinstance(names, str) else spec[name]))

    def generate() -> Iterator[Any]:
        for table in batches:
            yield tuple(member(table, names, spec) for (names, _), spec in zip(parts, specs, strict=True))

    options = tf.data.Options()
    # Each worker of a training run has its own share already.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return tf.data.Dataset.from_generator(generate, output_signature=specs).with_options(options)


def _spec(field: pa.Field) -> Any:
    import tensorflow as tf

    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    shape: list[int | None] = [None]
    if isinstance(kind, pa.FixedShapeTensorType):
        shape += [kind.shape[axis] for axis in kind.permutation or range(len(kind.shape))]
        kind = kind.value_type
    elif types.is_list(kind):
        shape.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    if types.is_text(kind) or types.is_bytes(kind):
        dtype = tf.string
    elif types.is_number(kind) or kind == pa.bool_():
        dtype = tf.as_dtype(kind.to_pandas_dtype())
    else:
        raise SchemaError(
            f"TensorFlow has no type for the column {field.name!r} ({types.describe(field.type)}): "
            "convert it, or give its type spec"
        )
    return (tf.RaggedTensorSpec if None in shape[1:] else tf.TensorSpec)(shape, dtype)


def _tensor(table: pa.Table, name: str, spec: Any) -> Any:
    import tensorflow as tf

    tables.require(table.schema, [name])
    array = columns.single(casting.computable(table[name]))
    items, edges = columns.items_of(array) if types.is_list(array.type) else (array, None)
    if any(one.null_count and not pa.types.is_floating(one.type) for one in (array, items)):
        raise SchemaError(f"the column {name!r} has nulls, which a tensor cannot hold: fill or filter them")
    ragged = isinstance(spec, tf.RaggedTensorSpec)
    if ragged and (isinstance(array.type, types.RaggedTensorType) or types.is_list(items.type)):
        return tf.ragged.constant(columns.to_values(array), spec.dtype, ragged_rank=spec.ragged_rank)
    values = tf.convert_to_tensor(columns.to_numpy(items), spec.dtype)
    if edges is None:
        return tf.RaggedTensor.from_tensor(values, ragged_rank=spec.ragged_rank) if ragged else values
    if ragged:
        return tf.RaggedTensor.from_row_splits(values, edges.astype("int64"))
    if len(set(edges[1:] - edges[:-1])) > 1:
        raise SchemaError(
            f"the lists of the column {name!r} differ in length, so it needs a RaggedTensorSpec"
        )
    return tf.reshape(values, [len(array), int(edges[1])])

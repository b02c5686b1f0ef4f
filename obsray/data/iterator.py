"""Iterating over a dataset, or over one consumer's share of it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from obsray.data import arguments, tensorflow_batches
from obsray.data.blocks import batches, tables
from obsray.data.blocks.batches import Row
from obsray.data.blocks.tables import Chunk
from obsray.data.collate_fn import CollateFn
from obsray.data.execution import bottleneck
from obsray.data.runs.base import Base
from obsray.data.schema import Schema

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset, MaterializedDataset

T = TypeVar("T")
Epoch = contextlib.AbstractContextManager[tuple[Iterator[pa.Table], Callable[[], None]]]
"""The blocks, and a function to call between batches that lets the work behind them go on."""


class _Repeatable(Generic[T]):
    """Each loop over it is a new epoch."""

    def __init__(self, start: Callable[[], Iterator[T]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[T]:
        return self._start()


class DataIterator:
    """Iterates over a dataset, or over one consumer's share of it. Each pass is an epoch."""

    def _epoch(self, prefetch: bool) -> Epoch:
        raise NotImplementedError

    def schema(self) -> Schema | None:
        raise NotImplementedError

    def stats(self) -> str:
        raise NotImplementedError

    def materialize(self) -> "MaterializedDataset":
        """One epoch's rows, as a dataset."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop the work behind this iterator and those that were split with it."""

    def _batches(
        self, size: int | None, prefetch: bool, shuffle: int | None, seed: int | None
    ) -> Iterator[pa.Table]:
        with self._epoch(prefetch) as (blocks, poll):
            blocks = (table for table in blocks if len(table))
            if shuffle is not None:
                blocks = _shuffled(blocks, shuffle, np.random.default_rng(seed))
            if size is not None:
                blocks = (chunk.table for chunk in tables.rebatch(map(Chunk, blocks), size))
            for table in blocks:
                yield table
                poll()

    def iter_rows(self) -> Iterable[Row]:
        def rows() -> Iterator[Row]:
            with self._epoch(True) as (blocks, poll):
                for table in blocks:
                    for start in range(0, len(table), 256):
                        yield from batches.to_rows(table.slice(start, 256))
                        poll()

        return _Repeatable(rows)

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
    ) -> Iterable[Any]:
        """Batches of `batch_size` rows, or whole blocks if that is `None`.

        With `local_shuffle_buffer_size`, rows are shuffled among at least that many.
        """
        form = batches.check_format(batch_format)
        size = arguments.optional_whole("batch_size", batch_size)
        buffer = arguments.optional_whole("local_shuffle_buffer_size", local_shuffle_buffer_size)

        def formatted() -> Iterator[Any]:
            for table in self._batches(size, prefetch_batches > 0, buffer, local_shuffle_seed):
                if not (drop_last and size and len(table) < size):
                    yield batches.to_batch(table, form)

        return _Repeatable(formatted)

    def iter_torch_batches(
        self,
        *,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        **options: Any,
    ) -> Iterable[Any]:
        """Batches as dicts of tensors, or what `collate_fn` makes of dicts of numpy arrays.

        `dtypes` is one dtype, or one for each column. The device `auto` is Train's, or the CPU.
        """
        if collate_fn is not None and dtypes is not None:
            raise ValueError("with collate_fn, convert to dtypes in that function")
        form = collate_fn.batch_format if isinstance(collate_fn, CollateFn) else "numpy"
        arrays = self.iter_batches(batch_format=form, **options)

        def tensors() -> Iterator[Any]:
            target = _training_device() if isinstance(device, str) and device == "auto" else device
            for batch in arrays:
                if collate_fn is not None:
                    made = collate_fn(
                        {name: array.copy() for name, array in batch.items()} if form == "numpy" else batch
                    )
                else:
                    made = {name: _tensor(name, array, dtypes) for name, array in batch.items()}
                yield _placed(made, target, pin_memory)

        return _Repeatable(tensors)

    def to_tf(
        self,
        feature_columns: tensorflow_batches.Columns,
        label_columns: tensorflow_batches.Columns,
        *,
        additional_columns: tensorflow_batches.Columns | None = None,
        batch_size: int = 1,
        feature_type_spec: Any = None,
        label_type_spec: Any = None,
        additional_type_spec: Any = None,
        **options: Any,
    ) -> Any:
        """A `tf.data.Dataset` of features, labels and any additional columns, such as weights.

        Each is a tensor for one name, and a dict of tensors for a list of names. Other options are `iter_batches`'s.
        """
        parts = [(feature_columns, feature_type_spec), (label_columns, label_type_spec)]
        parts += [] if additional_columns is None else [(additional_columns, additional_type_spec)]
        found = self.iter_batches(batch_size=batch_size, batch_format="pyarrow", **options)
        schema = functools.cache(lambda: getattr(self.schema(), "base_schema", pa.schema([])))
        return tensorflow_batches.dataset_of(found, schema, parts)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(
            "a DataIterator is not iterable: use iter_rows(), iter_batches() or iter_torch_batches()"
        )


def _shuffled(blocks: Iterator[pa.Table], buffer: int, random: np.random.Generator) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    rows = 0
    for table in blocks:
        held.append(table)
        rows += len(table)
        if rows >= 2 * buffer:
            mixed = tables.take(tables.concat(held).combine_chunks(), random.permutation(rows))
            held, rows = [mixed.slice(0, buffer)], buffer
            yield mixed.slice(buffer)
    if rows:
        yield tables.take(tables.concat(held).combine_chunks(), random.permutation(rows))


def _training_device() -> Any:
    module = sys.modules.get("obsray.train.torch")
    try:
        return module and module.get_device()
    except RuntimeError:
        # Not inside a training function.
        return None


def _tensor(name: str, array: Any, dtypes: Any) -> Any:
    import torch

    if array.dtype == object and all(isinstance(item, np.ndarray) for item in array):
        if len({item.shape for item in array}) > 1:
            raise TypeError(f"the arrays of the column {name!r} differ in shape: pad them in a collate_fn")
        array = np.stack(array)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"the column {name!r} has {array.dtype} values: drop it, or give a collate_fn")
    # A copy: tensors are writable, and the block is shared.
    tensor = torch.from_numpy(np.array(array))
    dtype = dtypes.get(name) if isinstance(dtypes, Mapping) else dtypes
    return tensor if dtype is None else tensor.to(dtype)


def _placed(value: Any, device: Any, pin: bool) -> Any:
    import torch

    if isinstance(value, torch.Tensor):
        value = value.pin_memory() if pin and torch.cuda.is_available() else value
        return value if device is None else value.to(device)
    if type(value) is dict:
        return {name: _placed(item, device, pin) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_placed(item, device, pin) for item in value)
    return value


class DatasetIterator(DataIterator):
    """Iterates over a whole dataset, and runs it again for each pass."""

    def __init__(self, dataset: "Dataset", origin: Base) -> None:
        self._dataset = dataset
        self._origin = origin

    @contextlib.contextmanager
    def _epoch(self, prefetch: bool) -> Generator[tuple[Iterator[pa.Table], Callable[[], None]]]:
        with self._origin._execute(iterated=True) as execution:
            yield execution.tables(), execution.poll

    def schema(self) -> Schema | None:
        return self._dataset.schema()

    def stats(self) -> str:
        return bottleneck.describe(self._origin._stats) if self._origin._stats else ""

    def materialize(self) -> "MaterializedDataset":
        return self._dataset.materialize()

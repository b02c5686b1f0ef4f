"""Functions that make a dataset from numbers or from values in memory."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

import obsray
from obsray.data import arguments, compute, extras, tables_api
from obsray.data.blocks import batches, frames, snapshots, tables
from obsray.data.context import DataContext
from obsray.data.dataset import Dataset, MaterializedDataset
from obsray.data.execution.executor import cluster_totals, sizing_for
from obsray.data.execution.launchers import on_my_node
from obsray.data.io import libraries
from obsray.data.io.source import Range
from obsray.data.plan import nodes
from obsray.data.work.pieces import INLINE_BYTES, Piece, Sizing


def range(
    n: int, *, override_num_blocks: int | None = None, concurrency: int | None = None, parallelism: int = -1
) -> Dataset:
    """The numbers from 0 to `n - 1`, in the column `id`."""
    blocks = arguments.block_count(override_num_blocks, parallelism)
    return Dataset(
        nodes.Read((), Range(arguments.whole("n", n, 0)), compute.resolve(concurrency=concurrency), blocks)
    )


def range_tensor(
    n: int,
    *,
    shape: Sequence[int] = (1,),
    override_num_blocks: int | None = None,
    concurrency: int | None = None,
    parallelism: int = -1,
) -> Dataset:
    """`n` arrays of that shape, each filled with its number, in the column `data`."""
    source = Range(arguments.whole("n", n, 0), tuple(arguments.whole("shape", side) for side in shape))
    blocks = arguments.block_count(override_num_blocks, parallelism)
    return Dataset(nodes.Read((), source, compute.resolve(concurrency=concurrency), blocks))


def _sizing() -> Sizing:
    if not obsray.is_initialized():
        obsray.init()
    context = DataContext.get_current()
    return sizing_for(context, cluster_totals(context))


def _stored(title: str, blocks: Iterable[pa.Table], count: int | None) -> MaterializedDataset:
    if count is not None:
        table = tables.concat(list(blocks))
        cuts = tables.even_cuts(len(table), max(1, min(count, len(table))))
        blocks = [table.slice(start, stop - start) for start, stop in itertools.pairwise(cuts)]
    limit = _sizing().block_bytes
    pieces = tuple(Piece.of(block) for table in blocks for block in tables.cut_to_size(table, limit))
    return MaterializedDataset(nodes.Input((), pieces, title))


def _listed(name: str, given: Any, kinds: Any) -> list[Any]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    for one in listed:
        if not isinstance(one, kinds):
            raise TypeError(f"{name}() cannot take a {type(one).__name__}")
    return listed


def from_items(
    items: Iterable[Any], *, override_num_blocks: int | None = None, parallelism: int = -1
) -> MaterializedDataset:
    """A row for each item. One that is not a dict goes in the column `item`."""
    rows = [snapshots.of_row(item if isinstance(item, Mapping) else {"item": item}) for item in items]
    count = arguments.block_count(override_num_blocks, parallelism) or max(16, 4 * _sizing().parallelism)
    return _stored("FromItems", [batches.from_rows(rows)], count)


def from_pandas(dfs: Any, override_num_blocks: int | None = None) -> MaterializedDataset:
    """A block for each DataFrame. Its index becomes a column, unless it is whole numbers without a name.

    `to_pandas()` of this very dataset has the index again.
    """
    import pandas as pd

    given = _listed("from_pandas", dfs, pd.DataFrame)
    stored = _stored(
        "FromPandas", list(map(batches.from_batch, given)), arguments.block_count(override_num_blocks)
    )
    stored._index = frames.Index.of(given)
    return stored


def from_arrow(tables: Any, *, override_num_blocks: int | None = None) -> MaterializedDataset:
    """A block for each Arrow table."""
    given = _listed("from_arrow", tables, pa.Table | pa.RecordBatch)
    # Small blocks stay in this process, where a later change to an array under them would reach them.
    blocks = [
        batches.from_batch(one, None if one.nbytes > INLINE_BYTES else batches.Origins()) for one in given
    ]
    return _stored("FromArrow", blocks, arguments.block_count(override_num_blocks))


def from_numpy(ndarrays: Any) -> MaterializedDataset:
    """A block for each array, whose first axis is the rows, in the column `data`."""
    arrays = _listed("from_numpy", ndarrays, np.ndarray)
    # A copy: small blocks stay in this process, where a later change to the array would reach them.
    blocks = [batches.from_batch({"data": np.atleast_1d(array).copy()}) for array in arrays]
    return _stored("FromNumpy", blocks, None)


def from_blocks(blocks: Sequence[Any]) -> MaterializedDataset:
    """A block for each Arrow table or DataFrame."""
    return _stored("FromBlocks", [batches.from_batch(block, batches.Origins()) for block in blocks], None)


def _from_refs(kind: str, refs: Any) -> MaterializedDataset:
    source = libraries.Refs(_listed(f"from_{kind.lower()}_refs", refs, obsray.ObjectRef), kind)
    return Dataset(nodes.Read((), source)).materialize()


def from_arrow_refs(tables: Any) -> MaterializedDataset:
    """A block for each reference to an Arrow table."""
    return _from_refs("Arrow", tables)


def from_pandas_refs(dfs: Any) -> MaterializedDataset:
    """A block for each reference to a DataFrame. Its index becomes a column, as in `from_pandas`."""
    return _from_refs("Pandas", dfs)


def from_numpy_refs(ndarrays: Any) -> MaterializedDataset:
    """A block for each reference to an array, whose first axis is the rows, in the column `data`."""
    return _from_refs("Numpy", ndarrays)


def from_dask(df: Any) -> MaterializedDataset:
    """A block for each partition of a Dask data frame, which is computed on the cluster."""
    from obsray.util.dask import ray_dask_get

    kept = df.persist(scheduler=ray_dask_get, ray_persist=True)
    return from_pandas_refs(list(ray_dask_get(kept.dask, kept.__dask_keys__(), ray_persist=True)))


def from_modin(df: Any) -> MaterializedDataset:
    """A block for each row partition of a Modin data frame. Modin must use its Ray engine, under `obsray run`."""
    from modin.distributed.dataframe.pandas import unwrap_partitions

    return from_pandas_refs(unwrap_partitions(df, axis=0))


def from_daft(df: Any) -> MaterializedDataset:
    """The rows of a Daft data frame. They pass through this process, whichever runner Daft uses."""
    return from_arrow(list(df.to_arrow_iter()) or df.to_arrow())


def from_huggingface(
    dataset: Any,
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """The rows of one split of a Hugging Face dataset. A streaming one is read by tasks, each time that it runs."""
    library, blocks = (
        extras.load("datasets", "huggingface"),
        arguments.block_count(override_num_blocks, parallelism),
    )
    read = tables_api.reader(concurrency=concurrency, override_num_blocks=blocks)
    if isinstance(dataset, library.IterableDataset):
        return read(libraries.HuggingFaceStream(dataset))
    if not isinstance(dataset, library.Dataset):
        splits = f": choose one of its splits, {list(dataset)}" if isinstance(dataset, Mapping) else ""
        raise TypeError(f"from_huggingface() cannot take a {type(dataset).__name__}{splits}")
    shown = dataset.format
    if shown["type"] == "custom":
        raise ValueError(
            "from_huggingface() reads the stored rows, and would skip this dataset's transform. Remove it with "
            "with_format(None), and apply it with map_batches()."
        )
    dataset = dataset if shown["output_all_columns"] else dataset.select_columns(shown["columns"])
    sizing = _sizing()
    size = max(
        sizing.min_block_bytes, min(sizing.block_bytes, dataset.data.nbytes // (4 * sizing.parallelism))
    )
    return _stored("FromHuggingFace", tables.gathered(libraries.hugging_face_tables(dataset), size), blocks)


def from_torch(dataset: Any, local_read: bool = False) -> Dataset:
    """Each item of a PyTorch dataset, in the column `item`. With `local_read`, only the driver's node reads it."""
    return tables_api.reader(scheduling_strategy=on_my_node() if local_read else None)(
        libraries.TorchItems(dataset)
    )


def from_tf(dataset: Any) -> MaterializedDataset:
    """Each element of a `tf.data.Dataset`, read in this process. The members of a tuple are `item_0`, `item_1`..."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: plain(member) for name, member in value.items()}
        if isinstance(value, tuple):
            names = getattr(value, "_fields", None) or (f"item_{place}" for place, _ in enumerate(value))
            return plain(dict(zip(names, value, strict=True)))
        return value.to_list() if hasattr(value, "to_list") else value.numpy()

    return from_items(map(plain, dataset))

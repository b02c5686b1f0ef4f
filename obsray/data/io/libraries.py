"""Sources for what other libraries hold: Hugging Face's and PyTorch's datasets, and stored objects."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

import obsray
from obsray.data.blocks import batches, columns, snapshots, tables
from obsray.data.blocks.tables import Chunk
from obsray.data.io import records
from obsray.data.io.source import ReadRequest, Source
from obsray.data.work.pieces import Work

_ROWS_AT_ONCE = 4096


def hugging_face_tables(dataset: Any) -> Iterator[pa.Table]:
    """Its rows as they are stored, so images and audio are bytes and paths. Its arrays become nested lists."""
    if dataset.features is not None:
        yield _stored(tables.empty(dataset.features.arrow_schema))
        yield from map(_stored, dataset.with_format("arrow").iter(_ROWS_AT_ONCE))
        return
    # The library infers each row's types apart, and cannot join rows that differ, as one with a null does.
    rows = map(_stored, dataset.with_format("arrow").iter(1))
    while some := list(itertools.islice(rows, 256)):
        yield tables.concat(some).combine_chunks()


def _stored(table: pa.Table) -> pa.Table:
    own = [getattr(kind, "extension_name", "").startswith("datasets.") for kind in table.schema.types]
    plain = [columns.single(c).storage if is_own else c for c, is_own in zip(table.columns, own, strict=True)]
    return pa.table(plain, table.column_names)


def _shard(dataset: Any, count: int, index: int, _: list[Chunk]) -> Iterator[Chunk]:
    return map(
        Chunk, hugging_face_tables(dataset.shard(count, index, contiguous=True) if count > 1 else dataset)
    )


@dataclass
class HuggingFaceStream(Source):
    """An `IterableDataset`. It is divided by its shards only on request, since steps such as `take` apply to each."""

    dataset: Any
    name = "ReadHuggingFace"

    def works(self, request: ReadRequest) -> list[Work]:
        count = max(1, min(request.blocks, self.dataset.num_shards)) if request.exact else 1
        return [Work(functools.partial(_shard, self.dataset, count, index)) for index in range(count)]


def _plain(item: Any) -> Any:
    if hasattr(item, "detach"):
        return item.detach().cpu().numpy()[()]
    return {name: _plain(value) for name, value in item.items()} if type(item) is dict else item


def _items(dataset: Any, places: range | None, chunk_bytes: int, _: list[Chunk]) -> Iterator[Chunk]:
    items = dataset if places is None else map(dataset.__getitem__, places)
    rows = (snapshots.of_row({"item": _plain(item)}) for item in items)
    return map(Chunk, records.in_tables(rows, chunk_bytes))


@dataclass
class TorchItems(Source):
    """A PyTorch dataset. One that has indexes is divided by them."""

    dataset: Any
    name = "ReadTorch"

    def works(self, request: ReadRequest) -> list[Work]:
        places: list[range | None] = [None]
        if not hasattr(self.dataset, "__iter__"):
            cuts = tables.even_cuts(len(self.dataset), max(1, min(request.blocks, len(self.dataset))))
            places = list(itertools.starmap(range, itertools.pairwise(cuts)))
        return [
            Work(functools.partial(_items, self.dataset, some, request.sizing.block_bytes)) for some in places
        ]


def _converted(kind: str, ref: Any, _: list[Chunk]) -> Iterator[Chunk]:
    value = obsray.get(ref)
    yield Chunk(batches.from_batch({"data": np.atleast_1d(value)} if kind == "Numpy" else value))


@dataclass
class Refs(Source):
    """Objects that tasks turn into blocks, so that no row passes through the driver."""

    refs: Sequence[Any]
    kind: str

    def __post_init__(self) -> None:
        self.name = f"From{self.kind}Refs"

    def works(self, request: ReadRequest) -> list[Work]:
        return [Work(functools.partial(_converted, self.kind, ref), whole=True) for ref in self.refs] or [
            Work(iter)
        ]

    def divisible(self, request: ReadRequest) -> bool:
        return False

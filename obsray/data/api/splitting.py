"""Methods that make several datasets, or iterators, from one."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from obsray.data import arguments, compute, streaming_split
from obsray.data.aggregate import AsList, Std, Sum
from obsray.data.blocks import tables
from obsray.data.exchange.combiner import Combine
from obsray.data.iterator import DataIterator
from obsray.data.plan import nodes, schemas
from obsray.data.runs.base import Base
from obsray.data.work.drawing import Draw
from obsray.data.work.pieces import PieceQueue
from obsray.data.work.sides import Side

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset, MaterializedDataset


class SplittingMethods(Base):
    """But for the streaming ones, these run the dataset once and keep its blocks. No row is copied."""

    def materialize(self) -> "MaterializedDataset":
        """Run the dataset and keep its blocks in the object store, which spills them if it must."""
        return self._holding(*self._gather())

    def _cut(self, cuts_for: Any) -> list["MaterializedDataset"]:
        pieces, kept = self._gather()
        queue = PieceQueue(pieces)
        nothing = [piece.cut(0, 0) for piece in ([p for p in pieces if p.rows] or pieces)[:1]]
        cuts = itertools.pairwise(cuts_for(queue.rows))
        return [self._holding(queue.take(stop - start) or nothing, kept) for start, stop in cuts]

    def split(
        self, n: int, *, equal: bool = False, locality_hints: Any = None
    ) -> list["MaterializedDataset"]:
        """`n` consecutive parts that differ by a row at most. `equal` drops the rows left over."""
        n = arguments.whole("n", n)
        return self._cut(lambda rows: tables.even_cuts(rows - rows % n if equal else rows, n))

    def split_at_indices(self, indices: Sequence[int]) -> list["MaterializedDataset"]:
        """Parts that start at row 0 and at each index."""
        cuts = [arguments.whole("an index", index, 0) for index in indices]
        if not cuts or cuts != sorted(cuts):
            raise ValueError(f"indices must be sorted, and at least one: {list(indices)}")
        return self._cut(lambda rows: [0, *(min(cut, rows) for cut in cuts), rows])

    def split_proportionately(self, proportions: Sequence[float]) -> list["MaterializedDataset"]:
        """A part for each proportion, and one more for the rest."""
        if not proportions or min(proportions) <= 0 or math.fsum(proportions) >= 1:
            raise ValueError(f"proportions must be positive and add up to less than 1: {list(proportions)}")
        return self._cut(
            lambda rows: [0, *(int(rows * s + 1e-9) for s in itertools.accumulate(proportions)), rows]
        )

    def train_test_split(
        self, test_size: float, *, shuffle: bool = False, seed: int | None = None, stratify: str | None = None
    ) -> tuple["MaterializedDataset", "MaterializedDataset"]:
        """`test_size` is a share if it is a float, and else a number of rows. They are the last ones."""
        dataset = self._derive(self._plan)
        if isinstance(test_size, float) and not 0 < test_size < 1:
            raise ValueError(f"test_size must be between 0 and 1, or a number of rows, not {test_size!r}")
        held = (dataset.random_shuffle(seed=seed) if shuffle else dataset).materialize()
        rows = held.count()
        if not isinstance(test_size, float) and arguments.whole("test_size", test_size) >= rows:
            raise ValueError(f"test_size is {test_size}, but the dataset has only {rows} rows")
        share = test_size if isinstance(test_size, float) else test_size / rows
        if stratify is not None:
            groups = held.groupby(stratify)
            train, test = (
                groups.map_groups(_side_of, fn_args=(share, side), batch_format="pyarrow").materialize()
                for side in ("train", "test")
            )
        else:
            train, test = held.split_at_indices([_train_rows(rows, share)])
        return train, test

    def streaming_train_test_split(
        self,
        test_size: float,
        *,
        split_type: str = "random",
        hash_column: str | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> tuple["Dataset", "Dataset"]:
        """Two datasets that each run this one, and keep about that share of its rows for the second.

        A row's side follows from `hash_column` or, for `random`, from the seed and all of the row's values. So no
        row is on both sides, in whatever order the rows come, and equal rows are on the same side. Those values must be
        the same each time that the dataset runs.
        """
        if not 0 < test_size < 1:
            raise ValueError(f"test_size must be between 0 and 1, not {test_size!r}")
        if split_type not in ("random", "hash"):
            raise ValueError(f"split_type must be 'random' or 'hash', not {split_type!r}")
        if (split_type == "hash") != (hash_column is not None) or (
            hash_column is not None and seed is not None
        ):
            raise ValueError("split_type='hash' takes hash_column and no seed, and 'random' no hash_column")
        if hash_column is None and any(map(_keeps_drawn_values, nodes.walk(self._plan))):
            raise ValueError(
                "the dataset has drawn values, which may differ between the two sides' executions and so put a "
                "row on both. Draw them after the split, materialize() first, or split by a hash_column."
            )
        for name in (
            filter(None, map(_unsteady_aggregate, nodes.walk(self._plan))) if hash_column is None else ()
        ):
            raise ValueError(
                f"{name} depends on the order of the rows, so it may differ between the two sides' executions "
                "and put a row on both. materialize() first, or split by a hash_column."
            )
        steps = (node.stage for node in nodes.walk(self._plan) if isinstance(node, nodes.Map))
        earlier = sum(isinstance(step, Side) and step.column == hash_column for step in steps)
        how, seed = compute.resolve(**options), arguments.optional_whole("seed", seed, 0)
        train, test = (
            self._derive(
                nodes.Map((self._plan,), Side(is_test, test_size, hash_column, seed or 0, earlier), how)
            )
            for is_test in (False, True)
        )
        return train, test

    def streaming_split(
        self, n: int, *, equal: bool = False, locality_hints: Any = None
    ) -> list[DataIterator]:
        """`n` iterators that share the rows as they are made, for other tasks or actors to consume.

        Each new loop over an iterator is its next epoch. With `equal`, all get the same number of
        rows, and fewer than `n` rows are dropped.
        """
        return streaming_split.create(self._derive(self._plan), arguments.whole("n", n), equal)


def _keeps_drawn_values(node: nodes.Node) -> bool:
    after_draw = isinstance(node, nodes.Map) and isinstance(getattr(node.inputs[0], "stage", None), Draw)
    return after_draw and isinstance(node, nodes.Map) and node.stage.keeps_rows


def _unsteady_aggregate(node: nodes.Node) -> str | None:
    """A sum of floats differs in its last digits with the order of its terms, and a list in its order."""
    if not isinstance(node, nodes.Map) or not isinstance(node.stage, Combine):
        return None
    schema = schemas.of(node.inputs[0]) or pa.schema([])
    exact = [field.name for field in schema if _adds_exactly(field.type)]
    rearranged = any(isinstance(step, nodes.AllToAll) for step in nodes.walk(node))
    for one in node.stage.combiner.aggregations:
        rounds = isinstance(one, Std) or (isinstance(one, Sum) and one.on not in exact)
        if rounds or (rearranged and isinstance(one, AsList)):
            return one.name
    return None


def _adds_exactly(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind))


def _train_rows(rows: int, test_share: float) -> int:
    return int(rows * (1 - test_share) + 1e-6)


def _side_of(group: Any, test_share: float, side: str) -> Any:
    cut = len(group) - int(len(group) * test_share + 0.5)
    return group.slice(0, cut) if side == "train" else group.slice(cut)

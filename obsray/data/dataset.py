"""The dataset. Its methods are in `obsray.data.api`, but for those that describe it."""

from typing import Any, NoReturn

import pyarrow as pa

from obsray.base import terminal
from obsray.data.api.absent import AbsentMethods
from obsray.data.api.consuming import ConsumingMethods
from obsray.data.api.exchanging import ExchangeMethods
from obsray.data.api.mapping import BlockMethods
from obsray.data.api.splitting import SplittingMethods
from obsray.data.api.table_writing import TableWritingMethods
from obsray.data.blocks import tables
from obsray.data.context import DataContext
from obsray.data.exceptions import ReadError
from obsray.data.execution import bottleneck
from obsray.data.execution.losses import Losses
from obsray.data.plan import describing, nodes, optimizer
from obsray.data.runs.execution import Execution
from obsray.data.schema import Schema
from obsray.data.work.pieces import Piece
from obsray.data.work.stats import ExecutionId


class Dataset(
    BlockMethods, ExchangeMethods, ConsumingMethods, SplittingMethods, TableWritingMethods, AbsentMethods
):
    """Rows in Arrow blocks, and a plan for making them that runs each time they are consumed."""

    _found_schema: pa.Schema | None = None

    def _derive(self, plan: nodes.Node) -> "Dataset":
        return Dataset(plan, self._context, self._name)

    def _holding(self, pieces: list[Piece], kept: Any) -> "MaterializedDataset":
        held = MaterializedDataset(nodes.Input((), tuple(pieces), kept=kept), self._context, self._name)
        held._stats = self._stats
        return held

    @property
    def context(self) -> DataContext:
        return self._context

    @property
    def name(self) -> str | None:
        return self._name

    def set_name(self, name: str | None) -> None:
        """Label the executions of this dataset and those derived from it, for `obsray why NAME`."""
        self._name = name

    @staticmethod
    def copy(ds: "Dataset") -> "Dataset":
        """The same plan, with settings of its own."""
        return type(ds)(ds._plan, ds._context, ds._name)

    def schema(self, fetch_if_missing: bool = True) -> Schema | None:
        """If need be, the dataset runs until its first row. `None` if it has none, and no known columns."""
        if self._found_schema is None:
            try:
                self._found_schema = nodes.known_schema(
                    self._plan, self._probe if fetch_if_missing else lambda _: None
                )
            except ReadError:
                if not self._context.max_errored_blocks:
                    raise
                self._found_schema = self._probe(self._plan) if fetch_if_missing else None
        return Schema(self._found_schema) if self._found_schema else None

    def _probe(self, node: nodes.Node) -> pa.Schema:
        # The run that the user asked for will meet the same bad rows, and keep them.
        losses = Losses(self._context, keeps_rows=False)
        with Execution(nodes.Limit((node,), 1), self._context, self._name, losses=losses) as execution:
            pieces = list(execution.pieces())
        return tables.common_schema(piece.schema for piece in [p for p in pieces if p.rows] or pieces)

    def columns(self, fetch_if_missing: bool = True) -> list[str] | None:
        schema = self.schema(fetch_if_missing)
        return schema.names if schema else None

    def num_blocks(self) -> int:
        """The number of blocks. A dataset that is not materialized runs to find out."""
        if isinstance(self._plan, nodes.Input):
            return len(self._plan.pieces)
        with self._execute() as execution:
            return sum(1 for _ in execution.pieces())

    def size_bytes(self) -> int:
        """Its size in memory. A dataset that is not materialized runs to find out."""
        with self._execute() as execution:
            return sum(piece.nbytes for piece in execution.pieces())

    def input_files(self) -> list[str]:
        reads = [node for node in nodes.walk(self._plan) if isinstance(node, nodes.Read)]
        return list(dict.fromkeys(file for read in reads for file in read.source.files()))

    def stats(self) -> str:
        """Rows, bytes and time of each operator in its last execution, its bottleneck, and what to change."""
        return bottleneck.describe(self._stats) if self._stats else ""

    @property
    def id(self) -> ExecutionId | None:
        """The id of its last execution, which `obsray.why(dataset)` explains."""
        return ExecutionId(self._stats.id) if self._stats else None

    def explain(self) -> None:
        """Print the plan as it was written, and as it will run."""
        plans = {"As written": self._plan, "As it runs": optimizer.optimize(self._plan, self._context)}
        text = "\n\n".join(
            f"{title}:\n{describing.tree(plan, details=True)}" for title, plan in plans.items()
        )
        print(terminal.safe(text, lines=True))

    def __repr__(self) -> str:
        return describing.tree(self._plan)

    def __iter__(self) -> NoReturn:
        raise TypeError("a Dataset is not iterable: use iter_rows() or iter_batches()")

    def __len__(self) -> NoReturn:
        raise TypeError("a Dataset has no len(), since counting may have to run it: use count()")

    def __bool__(self) -> bool:
        return True


class MaterializedDataset(Dataset):
    """A dataset whose blocks exist, so that consuming it again computes nothing."""

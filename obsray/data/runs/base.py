"""What every part of `Dataset` builds on: a plan, and a way to run it."""

from typing import TYPE_CHECKING, Any

from obsray.data.blocks import frames
from obsray.data.context import DataContext
from obsray.data.plan import nodes
from obsray.data.runs.execution import Execution
from obsray.data.work.pieces import Piece
from obsray.data.work.stats import ExecutionStats

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset, MaterializedDataset


class Base:
    """A dataset's plan and settings, and the figures of its last execution."""

    def __init__(self, plan: nodes.Node, context: DataContext | None = None, name: str | None = None) -> None:
        self._plan = plan
        self._context = (context or DataContext.get_current()).copy()
        self._name = name
        self._stats: ExecutionStats | None = None
        self._index: frames.Index | None = None

    def _derive(self, plan: nodes.Node) -> "Dataset":
        raise NotImplementedError

    def _holding(self, pieces: list[Piece], kept: Any) -> "MaterializedDataset":
        raise NotImplementedError

    def _execute(self, plan: nodes.Node | None = None, iterated: bool = False) -> Execution:
        """Run this dataset's plan, or one that was derived from it to answer a question."""
        execution = Execution(plan or self._plan, self._context, self._name, iterated)
        self._stats = execution.stats
        return execution

    def _gather(self) -> tuple[list[Piece], Any]:
        """All of its blocks, and what must be kept with them."""
        if isinstance(self._plan, nodes.Input):
            return list(self._plan.pieces), self._plan.kept
        with self._execute() as execution:
            return list(execution.pieces()), self._plan

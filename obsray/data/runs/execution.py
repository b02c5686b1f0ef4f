"""One run of a plan, as its consumer sees it."""

import contextlib
import os
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import pyarrow as pa

import obsray
from obsray.base.exceptions import (
    ObjectStoreFullError,
    RayActorError,
    RayError,
    RayTaskError,
    WorkerCrashedError,
)
from obsray.data.context import DataContext
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.execution.executor import Executor, cluster_totals, sizing_for
from obsray.data.execution.losses import Losses
from obsray.data.plan import nodes, planner
from obsray.data.plan.units import Units
from obsray.data.work.pieces import Piece, Sizing
from obsray.data.work.stats import ExecutionStats


def sizing_of(plan: nodes.Node, context: DataContext) -> Sizing:
    if not obsray.is_initialized():
        obsray.init()
    return sizing_for(context, cluster_totals(context), nodes.streaming_operators(plan))


def new_seed() -> int:
    return int.from_bytes(os.urandom(7))


class Execution:
    """The plan is cut into tasks once, at the start. Whatever is lost later, those same tasks make it again."""

    def __init__(
        self,
        plan: nodes.Node,
        context: DataContext,
        label: str | None,
        iterated: bool = False,
        units: Units | None = None,
        losses: Losses | None = None,
    ) -> None:
        self.sizing = units.layout.sizing if units else sizing_of(plan, context)
        self._context = context
        losses = losses or Losses(context)
        ordered = not iterated or context.preserve_order or nodes.needs_order(plan)
        seed = units.layout.seed if units else new_seed()
        last = planner.build(plan, context, self.sizing, ordered, seed, losses, units)
        self.stats = ExecutionStats(label or nodes.label(plan), iterated=iterated)
        self._executor = Executor(last, self.stats, context, cluster_totals(context), losses)

    @property
    def abandoned(self) -> list[Any]:
        """See `TaskOperator.abandoned`."""
        return self._executor.abandoned

    def poll(self) -> None:
        with self._explained():
            self._executor.poll()

    def pieces(self) -> Iterator[Piece]:
        yield from self.uncommitted()
        self.finished()

    def finished(self) -> None:
        self._executor.close("FINISHED")

    def committed(self, path: str, files: int, replaced: int) -> None:
        self._executor.committed(path, files, replaced)
        self._executor.close("FINISHED")

    def uncommitted(self) -> Iterator[Piece]:
        """For a write, which has finished only when it has `committed`."""
        while True:
            with self._explained():
                piece = self._executor.next()
            if piece is None:
                return
            yield piece

    def tables(self) -> Iterator[pa.Table]:
        return map(self.fetch, self.pieces())

    def fetch(self, piece: Piece) -> pa.Table:
        while True:
            try:
                table = piece.fetch()
            except RayError as error:
                if piece.block.lineage is None or isinstance(error, ObjectStoreFullError):
                    self.close(error)
                    raise
            else:
                if piece.block.lineage is not None:
                    piece.block.lineage.fruitless_rebuilds = 0
                return table
            self.restore(piece)

    def restore(self, piece: Piece) -> None:
        """Make its block again, which could not be read."""
        if self._executor.closed:
            with Execution(nodes.Input((), ()), self._context, self.stats.label) as again:
                again.restore(piece)
                list(again.pieces())
            return
        piece.block.value = None
        with self._explained():
            self._executor.restore(piece.block)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, ReadError | SchemaError):
                raise error.cause from None
            failed = ", ".join(op.name for op in self.stats.operators if op.state == "FAILED")
            if failed and isinstance(error, RayActorError | WorkerCrashedError):
                error.add_note(f"This ended the operator {failed}. See `obsray why {self.stats.id[:8]}`.")
            raise

    def close(self, error: BaseException | None = None) -> None:
        self._executor.close("FAILED" if isinstance(error, Exception) else "STOPPED", error)

    def __enter__(self) -> "Execution":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(error)

"""One run of a plan, as its consumer sees it."""

import os
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import pyarrow as pa

import obsray
from obsray.data.context import DataContext
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.execution.executor import Executor, cluster_totals, sizing_for
from obsray.data.execution.pieces import Piece
from obsray.data.execution.stats import ExecutionStats
from obsray.data.plan import nodes, planner
from obsray.exceptions import ObjectLostError, RayActorError, RayTaskError, WorkerCrashedError

_RESTARTS = 2


class Execution:
    """The runtime rebuilds lost blocks. Where it cannot, since the actor that made one has been let go,
    the plan runs again with the same seeds, and the rows that were already given are skipped.
    """

    def __init__(
        self, plan: nodes.Node, context: DataContext, label: str | None, iterated: bool = False
    ) -> None:
        if not obsray.is_initialized():
            obsray.init()
        self._plan = plan
        self._context = context
        self._label = label
        self._seed = int.from_bytes(os.urandom(8))
        self._iterated = iterated
        self._ordered = not iterated or context.preserve_order or nodes.needs_order(plan)
        self._given = self._skip = 0
        self._restarts = 0
        self._executor = self._start()

    def _start(self) -> Executor:
        totals = cluster_totals(self._context)
        self.sizing = sizing_for(self._context, totals, nodes.streaming_operators(self._plan))
        last = planner.build(self._plan, self._context, self.sizing, self._ordered, self._seed)
        stats = ExecutionStats(self._label or nodes.label(self._plan), iterated=self._iterated)
        return Executor(last, stats, self._context, totals)

    @property
    def stats(self) -> ExecutionStats:
        return self._executor.stats

    @property
    def kept(self) -> list[Any]:
        """What must outlive the blocks, for lost ones to be rebuilt."""
        return self._executor.kept

    def poll(self) -> None:
        self._guarded(self._executor.poll)

    def pieces(self) -> Iterator[Piece]:
        while (piece := self._next()) is not None:
            self._given += piece.rows
            yield piece

    def tables(self) -> Iterator[pa.Table]:
        while (piece := self._next()) is not None:
            if (table := self._guarded(piece.fetch)) is not None:
                self._given += piece.rows
                yield table

    def _next(self) -> Piece | None:
        while True:
            executor = self._executor
            piece: Piece | None = self._guarded(executor.next)
            if executor is not self._executor:
                continue
            if piece is None or not self._skip:
                return piece
            skipped = min(self._skip, piece.rows)
            self._skip -= skipped
            if skipped < piece.rows:
                return piece.cut(skipped, piece.rows)

    def _guarded(self, action: Any) -> Any:
        """The action's result, or `None` if the plan had to start again."""
        try:
            return action()
        except Exception as error:
            self._executor.close("FAILED", error)
            cause = error.cause if isinstance(error, RayTaskError) else error
            if self._lost_a_block(error, cause) and self._ordered and self._restarts < _RESTARTS:
                self._restarts += 1
                self._skip, self._executor = self._given, self._start()
                return None
            if cause is not error and isinstance(cause, ReadError | SchemaError):
                raise cause from None
            failed = ", ".join(op.name for op in self.stats.operators if op.state == "FAILED")
            if failed and isinstance(error, RayActorError | WorkerCrashedError):
                error.add_note(f"This ended the operator {failed}. See `obsray why {self.stats.id[:8]}`.")
            raise

    def _lost_a_block(self, error: Exception, cause: BaseException | None) -> bool:
        if not isinstance(cause, RayActorError):
            return isinstance(cause, ObjectLostError)
        # The death of a pool that still runs comes as it is, and fails that pool's operator.
        return cause is not error or all(op.state != "FAILED" for op in self.stats.operators)

    def close(self, error: BaseException | None = None) -> None:
        self._executor.close("FAILED" if isinstance(error, Exception) else "STOPPED", error)

    def __enter__(self) -> "Execution":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(error)

"""Operators that run no tasks, and what all operators share."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from obsray.data.work.lineage import Block
from obsray.data.work.pieces import Piece, PieceQueue
from obsray.data.work.stats import OperatorStats


@dataclass
class Allowance:
    """What the executor grants its operators for the coming step."""

    totals: dict[str, float]
    queue_bytes: float
    """An operator with this much output that nobody has taken starts and reads no more."""
    pooled: dict[str, float] = field(default_factory=dict)
    """The resources that this execution's actor pools hold or have asked for."""
    promised: dict[str, float] = field(default_factory=dict)
    """Those, and what pools that have not started will ask for."""
    may_borrow: bool = True
    starved: bool = False
    """Others hold every CPU."""
    recovering: bool = False
    """Lost blocks are being rebuilt. No new work starts and no task is paused, so that resources come free."""

    def room(self, needs: dict[str, float], taken: dict[str, float]) -> tuple[float, str]:
        """How many more with these needs fit beside `taken`, and the resource that decides it."""
        fits = [
            ((self.totals.get(name, 0) - taken.get(name, 0) + 1e-6) // n, name) for name, n in needs.items()
        ]
        return min(fits, default=(max(1.0, self.totals.get("CPU", 0)), "CPU"))


class Operator:
    """One step of a running plan, with the blocks that it has made and not yet passed on."""

    def __init__(self, name: str, inputs: Sequence["Operator"] = ()) -> None:
        self.inputs = inputs
        self.outputs = PieceQueue()
        self.stats = OperatorStats(name)
        self.emitted: weakref.WeakSet[Block] = weakref.WeakSet()

    @property
    def ended(self) -> bool:
        return self.stats.state not in ("PENDING", "RUNNING")

    @property
    def drained(self) -> bool:
        return self.ended and not self.outputs

    def is_ahead(self, allowance: Allowance) -> bool:
        """Rows in units are safe only once written, so no operator runs far ahead of the next."""
        waiting = len(self.outputs) > 1 and self.outputs.first.unit is not None
        return waiting and allowance.queue_bytes != float("inf")

    def advance(self, allowance: Allowance) -> None:
        """Do all that needs no waiting."""
        raise NotImplementedError

    def awaited(self, allowance: Allowance) -> list[Any]:
        """The generators and references whose readiness lets it go on."""
        return []

    def receive(self, ready: Any) -> None:
        raise NotImplementedError

    def emit(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self.outputs.extend([piece])
            self.emitted.add(piece.block)
            if not piece.closes:
                self._count(piece)

    def _count(self, piece: Piece) -> None:
        self.stats.blocks += 1
        self.stats.rows += piece.rows
        self.stats.nbytes += piece.nbytes

    def end(self, state: str) -> None:
        """End this operator, and stop those before it."""
        if not self.ended:
            self.stats.state, self.stats.wait = state, None
        for upstream in self.inputs:
            upstream.end("STOPPED")
            upstream.outputs.drain()


class InputOperator(Operator):
    """Gives blocks that exist already."""

    def __init__(self, name: str, pieces: Sequence[Piece]) -> None:
        super().__init__(name)
        self._pieces = pieces

    def advance(self, allowance: Allowance) -> None:
        self.emit(self._pieces)
        self.end("FINISHED")


class UnionOperator(Operator):
    """Passes on the blocks of several operators."""

    def __init__(self, inputs: Sequence[Operator], ordered: bool) -> None:
        super().__init__("Union", inputs)
        self._ordered = ordered

    def advance(self, allowance: Allowance) -> None:
        for upstream in self.inputs:
            while (
                upstream.outputs
                and self.outputs.nbytes < allowance.queue_bytes
                and not self.is_ahead(allowance)
            ):
                self.stats.state = "RUNNING"
                self.emit([upstream.outputs.pop()])
            if self._ordered and not upstream.drained:
                return
        if all(upstream.drained for upstream in self.inputs):
            self.end("FINISHED")


class MixOperator(Operator):
    """Passes on a block of whichever input is furthest behind its share, and waits for it if it must."""

    def __init__(self, inputs: Sequence[Operator], weights: Sequence[float], to_shortest: bool) -> None:
        super().__init__("Mix", inputs)
        self._weights = dict(zip(inputs, weights, strict=True))
        self._rows = dict.fromkeys(inputs, 0)
        self._to_shortest = to_shortest

    def advance(self, allowance: Allowance) -> None:
        while self._rows and self.outputs.nbytes < allowance.queue_bytes:
            behind = min(self._rows, key=lambda one: self._rows[one] / self._weights[one])
            if behind.outputs:
                self.stats.state = "RUNNING"
                self._rows[behind] += behind.outputs.first.rows
                self.emit([behind.outputs.pop()])
            elif not behind.ended:
                return
            elif self._to_shortest:
                self._rows.clear()
            else:
                del self._rows[behind]
        if not self._rows:
            self.end("FINISHED")


class LimitOperator(Operator):
    """Passes on the first rows, and then stops the operators before it."""

    def __init__(self, upstream: Operator, rows: int) -> None:
        super().__init__("Limit", [upstream])
        self._rows = rows

    def advance(self, allowance: Allowance) -> None:
        (upstream,) = self.inputs
        while upstream.outputs and self.outputs.nbytes < allowance.queue_bytes:
            self.stats.state = "RUNNING"
            self.emit([upstream.outputs.pop(self._rows - self.stats.rows)])
            if self.stats.rows == self._rows:
                self.end("FINISHED")
        if upstream.drained:
            self.end("FINISHED")

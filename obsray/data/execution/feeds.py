"""Where an operator's work comes from: a list of reads, the blocks before it, or an exchange."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence

from obsray.data.execution.operators import Operator
from obsray.data.work.pieces import Piece, PieceQueue, Work
from obsray.data.work.stats import Incident

Rounds = Generator[list[Work] | Incident, list[Piece], Iterable[Work]]
"""Yields what it notices, and rounds of work, whose blocks it gets in order. Returns the work for the result."""

_LOOK_AHEAD = 256


class Feed:
    """A fixed list of work."""

    inputs: Sequence[Operator] = ()
    final = True
    """False while the work is a round of an exchange, whose blocks come back to `collect`."""

    def __init__(self, works: Iterable[Work] = ()) -> None:
        self._works = deque(works)
        self.noticed: list[Incident] = []

    def extend(self, works: Iterable[Work]) -> None:
        self._works.extend(works)

    def poll(self, idle: bool) -> None:
        """Take what is needed from the inputs. `idle` is whether all work given out is done."""

    @property
    def ready(self) -> bool:
        return bool(self._works)

    @property
    def exhausted(self) -> bool:
        return not self._works

    @property
    def left(self) -> int | None:
        """About how much work is still to come, if that is known."""
        if not self.final or not all(upstream.ended for upstream in self.inputs):
            return None
        return len(self._works) + sum(len(upstream.outputs) for upstream in self.inputs)

    @property
    def first(self) -> Work:
        return self._works[0]

    def pop(self) -> Work:
        return self._works.popleft()

    def collect(self, pieces: Iterable[Piece]) -> None:
        raise NotImplementedError

    def clear(self) -> None:
        self._works.clear()


class OpenFeed(Feed):
    """No work, and no end: for an operator that only rebuilds blocks."""

    @property
    def exhausted(self) -> bool:
        return False


class Gate:
    """Holds reads back until a join has summarised its other side. Only the executor's thread may touch it."""

    pieces: list[Piece] | None = None
    """`None` while it is closed. Empty if there will be no summary."""
    keys: Sequence[str] = ()
    """If set, `pieces` are no summaries but that side's own few blocks, and these are their key columns."""


class GatedFeed(Feed):
    """A fixed list of work, which `complete` finishes once every gate is open."""

    def __init__(
        self, works: Iterable[Work], gates: Sequence[Gate], complete: Callable[[Work], Work]
    ) -> None:
        super().__init__(works)
        self._closed = gates
        self._complete = complete

    def poll(self, idle: bool) -> None:
        if self._closed and all(gate.pieces is not None for gate in self._closed):
            self._closed, self._works = (), deque(map(self._complete, self._works))

    @property
    def ready(self) -> bool:
        return bool(self._works) and not self._closed


class BlockFeed(Feed):
    """A task for each block. With a batch size, tasks get whole batches, so only a unit's last is short."""

    def __init__(self, upstream: Operator, batch_size: int | None, ordered: bool) -> None:
        super().__init__()
        self._ordered = ordered
        self.inputs = [upstream]
        self._batch_size = batch_size
        self._held: dict[int | None, PieceQueue] = {}

    def poll(self, idle: bool) -> None:
        upstream, size = self.inputs[0], self._batch_size
        while not self._works and upstream.outputs:
            piece = upstream.outputs.pop()
            if piece.closes:
                self._flush(piece.unit)
                self._works.append(Work(unit=piece.unit, closes=piece.closes))
            elif size is None:
                self._works.append(Work(inputs=[piece], unit=piece.unit))
            elif piece.rows:
                held = self._held.setdefault(piece.unit, PieceQueue())
                held.extend([piece])
                if rows := held.rows // size * size:
                    self._works.append(Work(inputs=held.take(rows), unit=piece.unit))
        if upstream.drained:
            self._flush(None)
        if not self._ordered and self._works and self.first.unit is not None and not self.first.closes:
            # A unit is recorded only once it is closed, which must not wait until the next work has a slot.
            busy = {
                *(work.unit for work in self._works),
                *(unit for unit, held in self._held.items() if held),
            }
            for piece in upstream.outputs.take_closings(busy, _LOOK_AHEAD):
                self._held.pop(piece.unit, None)
                self._works.appendleft(Work(unit=piece.unit, closes=piece.closes))

    def _flush(self, unit: int | None) -> None:
        if held := self._held.pop(unit, None):
            self._works.append(Work(inputs=held.drain(), unit=unit))

    @property
    def exhausted(self) -> bool:
        return not self._works and not self._held and self.inputs[0].drained


class WholeUnitsFeed(Feed):
    """A task for as many whole units as have `rows` rows together. The blocks must come unit by unit."""

    def __init__(self, upstream: Operator, rows: int, root_of: Callable[[int], int]) -> None:
        super().__init__()
        self.inputs = [upstream]
        self._rows = rows
        self._root_of = root_of
        self._held = PieceQueue()
        self._units: list[int] = []

    def poll(self, idle: bool) -> None:
        upstream = self.inputs[0]
        while not self._works and upstream.outputs:
            # Units of two roots never share a file, since a later run may keep one root's and redo the other's.
            if self._units and self._root_of(upstream.outputs.first.unit or 0) != self._root_of(
                self._units[0]
            ):
                self._flush()
            piece = upstream.outputs.pop()
            self._held.extend([piece] if piece.rows else [])
            self._units += piece.closes
            if piece.closes and self._held.rows >= self._rows:
                self._flush()
        if self._units and upstream.drained:
            self._flush()

    def _flush(self) -> None:
        units, self._units = tuple(self._units), []
        self._works += [Work(inputs=self._held.drain(), unit=units[0]), Work(unit=units[0], closes=units)]

    @property
    def exhausted(self) -> bool:
        return not self._works and not self._units and self.inputs[0].drained


class ExchangeFeed(Feed):
    """Gathers all of its inputs, which spill if they must, and then runs an exchange's rounds."""

    def __init__(self, inputs: Sequence[Operator], start: Callable[[list[list[Piece]]], Rounds]) -> None:
        super().__init__()
        self.inputs = inputs
        self.final = False
        self._start = start
        self._gathered: list[list[Piece]] = [[] for _ in inputs]
        self._rounds: Rounds | None = None
        self._results: list[Piece] = []

    def poll(self, idle: bool) -> None:
        if self.final:
            return
        for gathered, upstream in zip(self._gathered, self.inputs, strict=True):
            gathered += upstream.outputs.drain()
        idle = idle and self._may_begin()
        while idle and not self.final and not self._works and all(op.drained for op in self.inputs):
            try:
                if self._rounds is None:
                    self._rounds = self._start(self._gathered)
                    step = next(self._rounds)
                else:
                    results, self._results = self._results, []
                    step = self._rounds.send(results)
                if isinstance(step, Incident):
                    self.noticed.append(step)
                else:
                    self._works.extend(step)
                del step
            except StopIteration as end:
                self._works.extend(end.value)
                self.final, self._gathered = True, []

    def _may_begin(self) -> bool:
        return True

    @property
    def exhausted(self) -> bool:
        return self.final and not self._works

    def collect(self, pieces: Iterable[Piece]) -> None:
        self._results += pieces

    def clear(self) -> None:
        super().clear()
        self.final, self._gathered, self._results, self._rounds = True, [], [], None


class SummarizingFeed(ExchangeFeed):
    """Before its rounds, it summarises the input that ends first, and so opens the gate of the other."""

    def __init__(
        self,
        inputs: Sequence[Operator],
        start: Callable[[list[list[Piece]]], Rounds],
        side: int,
        summary: Callable[[list[Piece], Gate], list[Work]],
        gate: Gate,
    ) -> None:
        """`summary` gives the work that makes the summaries, or opens the gate itself."""
        super().__init__(inputs, start)
        self._side = side
        self._summary: Callable[[list[Piece], Gate], list[Work]] | None = summary
        self._gate = gate

    def _may_begin(self) -> bool:
        if self._summary is not None and self.inputs[self._side].drained:
            self._works.extend(self._summary(self._gathered[self._side], self._gate))
            self._summary = None
        if self._summary is None and not self._works and self._gate.pieces is None:
            self._gate.pieces, self._results = self._results, []
        return self._gate.pieces is not None

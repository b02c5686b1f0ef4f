"""One execution for each epoch, shared by several consumers through an actor."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

import obsray
from obsray.base.exceptions import ObjectStoreFullError, RayError
from obsray.data.execution import bottleneck
from obsray.data.execution.launchers import beside_me, remote
from obsray.data.execution.sharing import Sharing
from obsray.data.iterator import DataIterator
from obsray.data.runs.execution import Execution
from obsray.data.schema import Schema
from obsray.data.work.lineage import Block
from obsray.data.work.pieces import Piece

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset, MaterializedDataset

_PATIENCE = 10.0
"""How long the others wait for a consumer that takes nothing. Then its blocks pile up, and spill."""
_BLOCKS_BEHIND = 4


class _Epoch:
    """One pass over the dataset, and what each consumer has taken of it."""

    def __init__(self, dataset: "Dataset", consumers: int, equal: bool) -> None:
        context = dataset.context.copy()
        context.preserve_order = True
        self.execution = Execution(dataset._plan, context, dataset.name, iterated=True)
        self.gone: set[int] = set()
        self._pieces = self.execution.pieces()
        self._sharing = Sharing(consumers, equal)
        self._changed = threading.Condition()
        self._asked = [time.monotonic()] * consumers
        self._taken = [0] * consumers
        self._unread: list[deque[Piece]] = [deque(maxlen=2) for _ in range(consumers)]
        """What each consumer took last. It asks for one piece ahead, so it has read all the earlier ones."""
        self._dealing = False
        self._error: Exception | None = None

    def next(self, consumer: int) -> Piece | None:
        hand = self._sharing.queues[consumer]
        with self._changed:
            while not hand and not self._sharing.finished and consumer not in self.gone:
                if self._error is not None:
                    raise self._error
                if self._dealing or self._someone_is_behind():
                    self._changed.wait(0.5)
                else:
                    self._deal()
            self._asked[consumer] = time.monotonic()
            self._changed.notify_all()
            if not hand:
                return None
            self._unread[consumer].append(hand.pop())
            self._taken[consumer] += 1
            return self._unread[consumer][-1]

    def restored(self, consumer: int, position: int, unreadable: Any) -> Piece:
        """The piece that the consumer got in that position, with a value other than `unreadable`."""
        with self._changed:
            piece = self._unread[consumer][position - self._taken[consumer]]
            self._changed.wait_for(lambda: not self._dealing)
            if self._error is not None:
                raise self._error
            if piece.block.lost or piece.block.value == unreadable:
                with self._using_execution():
                    self.execution.restore(piece)
            return piece

    def _someone_is_behind(self) -> bool:
        now, budget = time.monotonic(), self.execution.sizing.store_bytes / 4 / len(self._asked)
        return any(
            len(hand) > _BLOCKS_BEHIND and hand.nbytes > budget and now - asked < _PATIENCE
            for hand, asked in zip(self._sharing.queues, self._asked, strict=True)
        )

    @contextlib.contextmanager
    def _using_execution(self) -> Iterator[None]:
        """The lock is let go meanwhile, so that others can take what they have been dealt."""
        self._dealing = True
        self._changed.release()
        try:
            yield
        except Exception as error:
            self._error = error
            raise
        finally:
            self._changed.acquire()
            self._dealing = False
            self._changed.notify_all()

    def _deal(self) -> None:
        with self._using_execution():
            piece = next(self._pieces, None)
        if piece is None:
            self._sharing.finish()
        else:
            self._sharing.add(piece)
        self._tidy()

    def leave(self, consumer: int) -> None:
        with self._changed:
            self.gone.add(consumer)
            self._tidy()
            self._changed.notify_all()

    def _tidy(self) -> None:
        for consumer in self.gone:
            self._sharing.queues[consumer].drain()
            self._unread[consumer].clear()
        if len(self.gone) == len(self._asked) and not self._dealing:
            self.execution.close()


def _without_lineage(piece: Piece) -> Piece:
    """A lineage can be far larger than its piece. Only a block that has one keeps a checksum."""
    block = piece.block
    return replace(piece, block=Block(block.value, block.digest if block.lineage else None))


class SplitCoordinator:
    """There is no barrier between epochs: each has its own execution, until all consumers have left it."""

    def __init__(self, dataset: "Dataset", consumers: int, equal: bool) -> None:
        self._dataset = dataset
        self._equal = equal
        self._lock = threading.Lock()
        self._current = [-1] * consumers
        self._epochs: dict[int, _Epoch] = {}
        self._newest: Execution | None = None

    def begin(self, consumer: int) -> int:
        self.leave(consumer, self._current[consumer])
        with self._lock:
            number = self._current[consumer] + 1
            if number not in self._epochs:
                self._epochs[number] = _Epoch(self._dataset, len(self._current), self._equal)
                self._newest = self._epochs[number].execution
            self._current[consumer] = number
            return number

    def next(self, consumer: int, number: int) -> Piece | None:
        piece = self._next(consumer, number)
        return piece and _without_lineage(piece)

    def restored(self, consumer: int, number: int, position: int, unreadable: list[Any]) -> Piece:
        return _without_lineage(self._epochs[number].restored(consumer, position, unreadable[0]))

    def rest(self, consumer: int, number: int) -> "MaterializedDataset":
        """All that the consumer has not taken yet."""
        return self._dataset._holding(list(iter(lambda: self._next(consumer, number), None)), None)

    def _next(self, consumer: int, number: int) -> Piece | None:
        if self._current[consumer] != number:
            raise RuntimeError("a later loop over this iterator has begun, and only one can run at a time")
        epoch = self._epochs.get(number)
        return epoch.next(consumer) if epoch else None

    def leave(self, consumer: int, number: int) -> None:
        with self._lock:
            if (epoch := self._epochs.get(number)) is not None:
                epoch.leave(consumer)
                if len(epoch.gone) == len(self._current):
                    del self._epochs[number]

    def stats(self) -> str:
        return bottleneck.describe(self._newest.stats) if self._newest else ""

    def schema(self) -> Schema | None:
        return self._dataset.schema()

    def close(self) -> None:
        for number in list(self._epochs):
            for consumer in range(len(self._current)):
                self.leave(consumer, number)


class SplitIterator(DataIterator):
    """One consumer's share of a `streaming_split`. It can be sent to another process."""

    def __init__(self, coordinator: Any, index: int) -> None:
        self._coordinator = coordinator
        self._index = index

    def _tables(self, prefetch: bool) -> Generator[pa.Table]:
        coordinator, index = self._coordinator, self._index
        number = obsray.get(coordinator.begin.remote(index))
        ask = coordinator.next.options(enable_task_events=False)
        try:
            coming, position = ask.remote(index, number), 0
            while (piece := obsray.get(coming)) is not None:
                coming = ask.remote(index, number) if prefetch else None
                yield self._fetch(piece, number, position)
                coming, position = coming or ask.remote(index, number), position + 1
        finally:
            if obsray.is_initialized():
                coordinator.leave.remote(index, number)

    def _fetch(self, piece: Piece, number: int, position: int) -> pa.Table:
        while True:
            try:
                return piece.fetch()
            except RayError as error:
                if piece.block.digest is None or isinstance(error, ObjectStoreFullError):
                    raise
            restored = self._coordinator.restored.remote(self._index, number, position, [piece.block.value])
            piece = obsray.get(restored)

    @contextlib.contextmanager
    def _epoch(self, prefetch: bool) -> Generator[tuple[Iterator[pa.Table], Callable[[], None]]]:
        with contextlib.closing(self._tables(prefetch)) as tables:
            yield tables, lambda: None

    def schema(self) -> Schema | None:
        schema: Schema | None = obsray.get(self._coordinator.schema.remote())
        return schema

    def stats(self) -> str:
        return str(obsray.get(self._coordinator.stats.remote()))

    def materialize(self) -> "MaterializedDataset":
        number = obsray.get(self._coordinator.begin.remote(self._index))
        try:
            rest: MaterializedDataset = obsray.get(self._coordinator.rest.remote(self._index, number))
        finally:
            self._coordinator.leave.remote(self._index, number)
        # The coordinator owns the blocks, so its handle is kept with them.
        return rest._holding(rest._gather()[0], self._coordinator)

    def close(self) -> None:
        with contextlib.suppress(obsray.exceptions.RayError):
            obsray.get(self._coordinator.close.remote(), timeout=10)
        obsray.kill(self._coordinator)


def create(dataset: "Dataset", consumers: int, equal: bool) -> list[DataIterator]:
    if not obsray.is_initialized():
        obsray.init()
    options = {"num_cpus": 0, "max_concurrency": 4 * consumers + 2, "scheduling_strategy": beside_me()}
    coordinator = remote(SplitCoordinator).options(**options).remote(dataset, consumers, equal)
    return [SplitIterator(coordinator, index) for index in range(consumers)]

"""One execution for each epoch, shared by several consumers through an actor."""

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

import obsray
from obsray.data.execution import bottleneck
from obsray.data.execution.dealer import Dealer
from obsray.data.execution.execution import Execution
from obsray.data.execution.launchers import remote
from obsray.data.execution.pieces import Piece
from obsray.data.iterator import DataIterator
from obsray.data.schema import Schema

if TYPE_CHECKING:
    from obsray.data.dataset import Dataset, MaterializedDataset

_PATIENCE = 10.0
"""How long the others wait for a consumer that takes nothing. Then its blocks pile up, and spill."""
_BLOCKS_BEHIND = 4


class _Epoch:
    def __init__(self, dataset: "Dataset", consumers: int, equal: bool) -> None:
        context = dataset.context.copy()
        context.preserve_order = True
        self.execution = Execution(dataset._plan, context, dataset.name, iterated=True)
        self.gone: set[int] = set()
        self._pieces = self.execution.pieces()
        self._dealer = Dealer(consumers, equal)
        self._changed = threading.Condition()
        self._asked = [time.monotonic()] * consumers
        self._dealing = False
        self._error: Exception | None = None

    def next(self, consumer: int) -> Piece | None:
        hand = self._dealer.hands[consumer]
        with self._changed:
            while not hand and not self._dealer.finished and consumer not in self.gone:
                if self._error is not None:
                    raise self._error
                if self._dealing or self._someone_is_behind():
                    self._changed.wait(0.5)
                else:
                    self._deal()
            self._asked[consumer] = time.monotonic()
            self._changed.notify_all()
            return hand.pop() if hand else None

    def _someone_is_behind(self) -> bool:
        now, budget = time.monotonic(), self.execution.sizing.store_bytes / 4 / len(self._asked)
        return any(
            len(hand) > _BLOCKS_BEHIND and hand.nbytes > budget and now - asked < _PATIENCE
            for hand, asked in zip(self._dealer.hands, self._asked, strict=True)
        )

    def _deal(self) -> None:
        """The lock is let go meanwhile, so that others can take what they have been dealt."""
        self._dealing = True
        self._changed.release()
        try:
            piece = next(self._pieces, None)
        except Exception as error:
            self._error = error
            raise
        finally:
            self._changed.acquire()
            self._dealing = False
            self._changed.notify_all()
        if piece is None:
            self._dealer.finish()
        else:
            self._dealer.add(piece)
        self._tidy()

    def leave(self, consumer: int) -> None:
        with self._changed:
            self.gone.add(consumer)
            self._tidy()
            self._changed.notify_all()

    def _tidy(self) -> None:
        for consumer in self.gone:
            self._dealer.hands[consumer].drain()
        if len(self.gone) == len(self._asked) and not self._dealing:
            self.execution.close()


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

    def empty(self) -> "MaterializedDataset":
        return self._dataset._holding([], None)

    def close(self) -> None:
        for number in list(self._epochs):
            for consumer in range(len(self._current)):
                self.leave(consumer, number)


class SplitIterator(DataIterator):
    def __init__(self, coordinator: Any, index: int) -> None:
        self._coordinator = coordinator
        self._index = index

    def _pieces(self, prefetch: bool) -> Generator[Piece]:
        coordinator, index = self._coordinator, self._index
        number = obsray.get(coordinator.begin.remote(index))
        ask = coordinator.next.options(enable_task_events=False)
        try:
            coming = ask.remote(index, number)
            while (piece := obsray.get(coming)) is not None:
                coming = ask.remote(index, number) if prefetch else None
                yield piece
                coming = coming or ask.remote(index, number)
        finally:
            if obsray.is_initialized():
                coordinator.leave.remote(index, number)

    @contextlib.contextmanager
    def _epoch(self, prefetch: bool) -> Generator[tuple[Iterator[pa.Table], Callable[[], None]]]:
        with contextlib.closing(self._pieces(prefetch)) as pieces:
            yield (piece.fetch() for piece in pieces), lambda: None

    def schema(self) -> Schema | None:
        schema: Schema | None = obsray.get(self._coordinator.schema.remote())
        return schema

    def stats(self) -> str:
        return str(obsray.get(self._coordinator.stats.remote()))

    def materialize(self) -> "MaterializedDataset":
        empty: MaterializedDataset = obsray.get(self._coordinator.empty.remote())
        # The coordinator owns the blocks, so its handle is kept with them.
        return empty._holding(list(self._pieces(True)), self._coordinator)

    def close(self) -> None:
        with contextlib.suppress(obsray.exceptions.RayError):
            obsray.get(self._coordinator.close.remote(), timeout=10)
        obsray.kill(self._coordinator)


def create(dataset: "Dataset", consumers: int, equal: bool) -> list[DataIterator]:
    from obsray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if not obsray.is_initialized():
        obsray.init()
    # Beside its creator, with which it ends anyway: the loss of another node then costs only blocks.
    here = NodeAffinitySchedulingStrategy(obsray.get_runtime_context().get_node_id(), soft=True)
    options = {"num_cpus": 0, "max_concurrency": 3 * consumers + 2, "scheduling_strategy": here}
    coordinator = remote(SplitCoordinator).options(**options).remote(dataset, consumers, equal)
    return [SplitIterator(coordinator, index) for index in range(consumers)]

"""The streaming executor. It has no thread: it runs while its consumer asks it for blocks."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import obsray
from obsray.data.context import DataContext
from obsray.data.execution import rebuilding
from obsray.data.execution.feeds import OpenFeed
from obsray.data.execution.launchers import Job, PoolLauncher
from obsray.data.execution.losses import Losses
from obsray.data.execution.operators import Allowance, Operator
from obsray.data.execution.rebuilding import Rebuilder
from obsray.data.execution.reporter import Reporter
from obsray.data.execution.task_operator import TaskOperator
from obsray.data.work.lineage import Block
from obsray.data.work.pieces import Piece, Sizing
from obsray.data.work.stats import ExecutionStats

_STEP = 0.1
_STALL, _LONG_STALL = 1.0, 10.0
"""How long no task may run, while the consumer waits, before tasks borrow CPUs.

The long one is for a cluster that had a CPU free at the start: there, workers are probably starting.
"""
_REFRESH = 2.0


def cluster_totals(context: DataContext) -> dict[str, float]:
    totals = dict(obsray.cluster_resources())
    limits = context.execution_options.resource_limits
    for name, limit in (
        ("CPU", limits.cpu),
        ("GPU", limits.gpu),
        ("object_store_memory", limits.object_store_memory),
    ):
        if limit is not None:
            totals[name] = min(limit, totals.get(name, limit))
    return totals


def sizing_for(context: DataContext, totals: dict[str, float], operators: int = 1) -> Sizing:
    cpus, store = totals.get("CPU", 0), int(totals.get("object_store_memory", 1 << 30))
    # An operator has two tasks for each CPU, each with an input and two blocks of output at most.
    # That fills half of the store, and the queues may take a quarter.
    affordable = max(256 << 10, int(store / (12 * max(1, cpus) * operators)))
    wanted = context.target_max_block_size or store
    block = min(wanted, affordable)
    partition = min(2 * wanted, max(256 << 10, int(store / (6 * max(1, cpus)))))
    return Sizing(cpus, store, block, min(block, context.target_min_block_size), partition)


def _upstream_first(operator: Operator) -> Iterator[Operator]:
    for upstream in operator.inputs:
        yield from _upstream_first(upstream)
    yield operator


class Executor:
    """Advances a plan's operators, and hands out the last one's blocks. One thread at a time may use it."""

    _starved_lately = False
    """The last execution of this process had to borrow, as each epoch of a training run will."""

    def __init__(
        self,
        last: Operator,
        stats: ExecutionStats,
        context: DataContext,
        totals: dict[str, float],
        losses: Losses,
    ) -> None:
        self._last = last
        self._losses = losses
        self._rebuilder = Rebuilder(self._operator_for)
        self._spares: list[TaskOperator] = []
        self._restoring: list[Block] = []
        self._operators = list(_upstream_first(last))
        self._runners = [op for op in self._operators if isinstance(op, TaskOperator)]
        self._context = context
        crowded = bool(self._runners) and context.borrow_cpus and _no_cpu_is_free()
        self._patience = _STALL if crowded else _LONG_STALL
        starved = crowded and Executor._starved_lately
        self._allowance = Allowance(totals, 0, may_borrow=context.borrow_cpus, starved=starved)
        self.stats = stats
        stats.operators = [op.stats for op in self._operators]
        self._reporter = Reporter(stats, context.enable_progress_bars)
        self._accounted = self._refreshed = time.monotonic()
        self._stalled_for = 0.0
        self.closed = False
        if starved:
            self._reporter.borrowing()

    @property
    def abandoned(self) -> list[Any]:
        return [ref for op in self._runners for ref in op.abandoned]

    def next(self) -> Piece | None:
        """The next block, or `None` after the last."""
        with self._running():
            self._step(0)
            while not self._last.outputs and not self._last.ended:
                self._step(_STEP)
            if self._last.outputs:
                return self._last.outputs.pop()
            self._losses.flush()
        return None

    def committed(self, path: str, files: int, replaced: int) -> None:
        self._reporter.committed(path, files, replaced)

    def restore(self, block: Block) -> None:
        """Run until this lost block exists again."""
        self._restoring = [block]
        with self._running():
            while block.lost:
                self._step(_STEP)
        self._restoring = []

    def _operator_for(self, job: Job) -> TaskOperator:
        """The operator that runs such tasks, or a spare one if it has ended or was another execution's."""
        for operator in self._runners:
            if operator.launcher.job is job and not operator.ended:
                return operator
        spare = TaskOperator(OpenFeed(), job, self._losses, ordered=False)
        spare.stats.name = f"Rebuild({job.name})"
        for operators in (self._spares, self._runners, self._operators):
            operators.insert(0, spare)
        self._reporter.added(spare.stats)
        return spare

    @property
    def _has_answer(self) -> bool:
        if self._restoring:
            return not self._restoring[0].lost
        return bool(self._last.outputs) or self._last.ended

    def poll(self) -> None:
        """Keep the operators busy while the consumer works through a block."""
        if not self.closed and time.monotonic() - self._accounted > _STEP / 4:
            with self._running():
                self._step(0)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        away = time.monotonic() - self._accounted
        self.stats.consumer_seconds += away
        self._account(waited=False)
        try:
            with self._reporter.current():
                yield
        except BaseException as error:
            self.close("FAILED" if isinstance(error, Exception) else "STOPPED", error)
            raise

    def _step(self, timeout: float) -> None:
        allowance = self._allow()
        self._advance(allowance)
        # Bounded, so that a flood of small blocks cannot keep the first from the consumer.
        for _ in range(64):
            owners = {ready: op for op in self._runners for ready in op.awaited(allowance)}
            timeout = 0 if self._has_answer else timeout
            if not owners:
                time.sleep(timeout / 10)
                break
            waited = list(owners)
            ready = obsray.wait(waited, num_returns=len(waited), timeout=0, fetch_local=False)[0]
            if not ready and timeout:
                ready = obsray.wait(waited, timeout=timeout, fetch_local=False)[0]
            if not ready:
                break
            for one in ready:
                with _blamed(owners[one]):
                    owners[one].receive(one)
            self._advance(allowance)
            timeout = 0
        self._account(waited=True)

    def _recover(self, allowance: Allowance) -> None:
        lost = [block for block in self._restoring if block.lost]
        lost += (block for op in self._runners for block in op.missing())
        if self._rebuilder.want(lost):
            self._rebuilder.want(
                rebuilding.lost_alike(lost, (block for op in self._operators for block in op.emitted))
            )
        allowance.recovering = self._rebuilder.busy
        # Idle actors may hold just what a rebuild needs.
        crowded = allowance.recovering and any(self._is_crowded_out(op, allowance) for op in self._runners)
        for operator in self._runners if crowded else () if allowance.recovering else self._spares:
            if not operator.has_work:
                operator.launcher.rest()

    def _is_crowded_out(self, operator: TaskOperator, allowance: Allowance) -> bool:
        least = 0 if isinstance(operator.launcher, PoolLauncher) else 1
        fit, _ = allowance.room(operator.launcher.compute.needs, allowance.pooled)
        return operator.stats.wait is not None and fit < least

    def _advance(self, allowance: Allowance) -> None:
        self._recover(allowance)
        # A join may open the gate of a read that comes before it in the list.
        gated = (op for op in self._runners if op.stats.state == "PENDING" and not op.inputs)
        for operator in itertools.chain(self._operators, gated):
            if not operator.ended:
                with _blamed(operator):
                    operator.advance(allowance)
                if isinstance(operator, TaskOperator) and isinstance(operator.launcher, PoolLauncher):
                    self._count_pools(allowance)

    def _count_pools(self, allowance: Allowance) -> None:
        pooled: Counter[str] = Counter()
        promised: Counter[str] = Counter()
        for operator in self._runners:
            if isinstance(pool := operator.launcher, PoolLauncher) and not operator.ended:
                pooled.update({name: n * len(pool.members) for name, n in pool.compute.needs.items()})
                size = max(len(pool.members), pool.strategy.initial_size)
                promised.update({name: n * size for name, n in pool.compute.needs.items()})
        allowance.pooled, allowance.promised = dict(pooled), dict(promised)

    def _allow(self) -> Allowance:
        allowance, now = self._allowance, time.monotonic()
        if now - self._refreshed > _REFRESH:
            self._refreshed, allowance.totals = now, cluster_totals(self._context)
            allowance.starved = allowance.starved and _no_cpu_is_free()
        allowance.queue_bytes = (
            allowance.totals.get("object_store_memory", 1 << 30) / 4 / len(self._operators)
        )
        if self._stalled_for > self._patience:
            self._unstall(allowance)
        if self._pools_compete(allowance):
            allowance.queue_bytes = float("inf")
        return allowance

    def _unstall(self, allowance: Allowance) -> None:
        self._stalled_for = 0.0
        if allowance.may_borrow and (allowance.starved or _no_cpu_is_free()):
            allowance.starved = True
            if [op for op in self._runners if op.borrow(allowance)]:
                self._reporter.borrowing()

    def _pools_compete(self, allowance: Allowance) -> bool:
        """A pool can start only when another has ended, so that one runs to its end and its output spills."""
        pools = [op for op in self._runners if isinstance(op.launcher, PoolLauncher) and not op.ended]
        waiting = [op for op in pools if op.stats.wait and op.stats.wait.reason == "ACTOR_NOT_READY"]
        return len(pools) > 1 and any(
            allowance.room(op.launcher.compute.needs, allowance.pooled)[0] < 0 for op in waiting
        )

    def _account(self, waited: bool) -> None:
        now = time.monotonic()
        elapsed, self._accounted = now - self._accounted, now
        self.stats.seconds += elapsed
        for operator in self._runners:
            if operator.stats.state == "RUNNING":
                operator.account(elapsed, elapsed if waited else 0.0, self._allowance)
        if self._has_answer or any(op.is_active(self._allowance) for op in self._runners):
            # While borrowing, the next task that reserves a CPU will not start either.
            self._stalled_for = self._patience if self._allowance.starved else 0.0
        elif waited:
            self._stalled_for += elapsed
        self._reporter.update()

    def close(self, state: str, error: BaseException | None = None) -> None:
        if not self.closed:
            self.closed, Executor._starved_lately = True, self._allowance.starved
            try:
                self._last.end("STOPPED")
                self._last.outputs.drain()
                for spare in self._spares:
                    spare.end("FINISHED" if state == "FINISHED" else "STOPPED")
                self._losses.flush()
            finally:
                self._reporter.close(state, error)


def _no_cpu_is_free() -> bool:
    return bool(obsray.available_resources().get("CPU", 0) < 1)


@contextlib.contextmanager
def _blamed(operator: Operator) -> Iterator[None]:
    try:
        yield
    except Exception:
        operator.stats.state = "FAILED"
        raise

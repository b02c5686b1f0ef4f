"""Turns a logical plan into operators, fusing what can share a task."""

import functools
import random
from dataclasses import dataclass, field, replace

from obsray.data.compute import Compute
from obsray.data.context import DataContext
from obsray.data.execution.feeds import BlockFeed, ExchangeFeed, Feed
from obsray.data.execution.launchers import Launcher, PoolLauncher
from obsray.data.execution.operators import InputOperator, LimitOperator, Operator, UnionOperator
from obsray.data.execution.pieces import Sizing
from obsray.data.execution.task import Recipe
from obsray.data.execution.task_operator import TaskOperator
from obsray.data.io.source import ReadRequest
from obsray.data.plan import nodes, pushdown
from obsray.data.plan.stages import Head, Stage


@dataclass
class _Group:
    """Stages that share a task."""

    compute: Compute
    stages: list[Stage] = field(default_factory=list)

    @property
    def batch_size(self) -> int | None:
        for stage in self.stages:
            if stage.batch_size or stage.needs_whole_blocks:
                return stage.batch_size
        return None

    @property
    def calls_user(self) -> bool:
        return any(stage.calls_user for stage in self.stages)


def _shared(earlier: Compute, later: Compute, stage: Stage) -> Compute | None:
    """What to run both with, or `None` if fusing would change what either asked for."""
    if isinstance(stage, Head):
        return earlier
    if stage.stands_alone or earlier.pool is not None or earlier.options != later.options:
        return None
    if later.pool is not None:
        return later if earlier.max_tasks is None else None
    return earlier if earlier.max_tasks == later.max_tasks else None


@dataclass
class _Planner:
    context: DataContext
    sizing: Sizing
    ordered: bool
    seeds: random.Random

    def build(self, node: nodes.Node, width: int = 0) -> Operator:
        """`width` is how many blocks the user's functions further on could work on at once."""
        maps: list[nodes.Map] = []
        while isinstance(node, nodes.Map):
            maps.append(node)
            node = node.inputs[0]
        groups = self._groups(maps[::-1])
        for group in groups:
            pool = group.compute.pool
            if group.calls_user:
                asked = (pool.max_size or pool.min_size) if pool else group.compute.max_tasks or 0
                cpus = group.compute.needs.get("CPU") or 1
                width = max(width, asked, int(self.sizing.cpus / cpus), 1)
        if isinstance(node, nodes.Read):
            operator = self._read(node, groups, width)
        elif isinstance(node, nodes.AllToAll):
            operator = self._exchange(node, groups)
        elif isinstance(node, nodes.Input):
            operator = InputOperator(node.name, node.pieces)
        elif isinstance(node, nodes.Limit):
            operator = LimitOperator(self.build(node.inputs[0], width), node.rows)
        else:
            operator = UnionOperator([self.build(upstream, width) for upstream in node.inputs], self.ordered)
        for group in groups:
            operator = self._operator(None, BlockFeed(operator, group.batch_size), group)
        return operator

    def _groups(self, maps: list[nodes.Map]) -> list[_Group]:
        groups: list[_Group] = []
        for node in maps:
            stage = node.stage.with_seed(self.seeds.getrandbits(63))
            compute = _shared(groups[-1].compute, node.compute, stage) if groups else None
            if compute is None:
                groups.append(_Group(node.compute, [stage]))
            else:
                groups[-1].compute = compute
                groups[-1].stages.append(stage)
        return groups

    def _fused(self, compute: Compute, groups: list[_Group]) -> _Group:
        """Take the first group, if it can run in the tasks of a read or an exchange."""
        if groups:
            first = groups[0]
            leading = next((stage for stage in first.stages if not isinstance(stage, Head)), first.stages[0])
            if shared := _shared(compute, first.compute, leading):
                return replace(groups.pop(0), compute=shared)
        return _Group(compute)

    def _read(self, node: nodes.Read, groups: list[_Group], width: int) -> Operator:
        blocks = node.blocks or 2 * max(width, self.sizing.parallelism)
        request = ReadRequest(
            node.columns, node.limit, blocks, node.blocks is not None, self.sizing, self.seeds.getrandbits(63)
        )
        works = node.source.works(request)
        # Too few files for the blocks that were asked for, or to keep the user's function busy.
        too_few = (
            len(works) < (node.blocks or width) and node.limit is None and node.source.divisible(request)
        )
        if too_few:
            cuts = [(blocks * i) // len(works) for i in range(len(works) + 1)]
            works = [replace(work, divide=cuts[i + 1] - cuts[i]) for i, work in enumerate(works)]
        batch_size = groups[0].batch_size if groups else None
        short_batches = batch_size and node.source.rows_at_least() < 8 * batch_size * len(works)
        apart = short_batches or (too_few and (width or node.blocks))
        group = _Group(node.compute) if apart else self._fused(node.compute, groups)
        return self._operator(node.name, Feed(works), group, node)

    def _exchange(self, node: nodes.AllToAll, groups: list[_Group]) -> Operator:
        start = functools.partial(node.exchange.rounds, sizing=self.sizing, seed=self.seeds.getrandbits(63))
        feed = ExchangeFeed([self.build(upstream) for upstream in node.inputs], start)
        apart = not groups or groups[0].batch_size or groups[0].compute.pool
        return self._operator(node.name, feed, _Group(Compute()) if apart else self._fused(Compute(), groups))

    def _operator(
        self, source: str | None, feed: Feed, group: _Group, read: nodes.Read | None = None
    ) -> Operator:
        names = [stage.name for stage in group.stages if not isinstance(stage, Head)]
        name = "->".join([source, *names] if source else names) or "Head"
        retried = group.compute.options.get("retry_exceptions")
        recipe = Recipe(
            source,
            group.stages,
            self.sizing.block_bytes,
            tuple(retried) if isinstance(retried, list | tuple) else (),
        )
        launcher = (
            PoolLauncher(name, group.compute, recipe, self.context) if group.compute.pool
            else Launcher(name, group.compute, recipe)
        )  # fmt: skip
        return TaskOperator(feed, launcher, self.ordered, read.source.file_check() if read else None)


def build(plan: nodes.Node, context: DataContext, sizing: Sizing, ordered: bool, seed: int) -> Operator:
    """The last operator, whose `inputs` lead to the others."""
    return _Planner(context, sizing, ordered, random.Random(seed)).build(pushdown.optimize(plan))

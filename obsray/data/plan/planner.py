"""Turns a logical plan into operators, fusing what can share a task."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa

from obsray.data.compute import Compute
from obsray.data.context import DataContext
from obsray.data.exceptions import ReadError
from obsray.data.exchange import key_filter
from obsray.data.exchange.exchanges import Gather, PlannedJoin
from obsray.data.execution.failures import Tolerance
from obsray.data.execution.feeds import (
    BlockFeed,
    ExchangeFeed,
    Feed,
    GatedFeed,
    Rounds,
    SummarizingFeed,
    WholeUnitsFeed,
)
from obsray.data.execution.launchers import Job
from obsray.data.execution.losses import Losses
from obsray.data.execution.operators import InputOperator, LimitOperator, MixOperator, Operator, UnionOperator
from obsray.data.execution.task import Recipe
from obsray.data.execution.task_operator import TaskOperator
from obsray.data.io.files import FileSource
from obsray.data.io.source import ReadRequest
from obsray.data.plan import nodes, optimizer, unreadable
from obsray.data.plan.units import Units, root_of
from obsray.data.work.pieces import Piece, Sizing, Work
from obsray.data.work.stages import Stage
from obsray.data.work.stats import Incident

_FEW_TASKS, _MOST_TASKS = 64, 1024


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
    if stage.follows:
        return earlier
    if stage.stands_alone or earlier.pool is not None or earlier.options != later.options:
        return None
    if later.pool is not None:
        return later if earlier.max_tasks is None else None
    return earlier if earlier.max_tasks == later.max_tasks else None


def _among_keys(among: Sequence[nodes.KeysOf], work: Work) -> Work:
    """The summaries are inputs of the read's task, so a lost one is rebuilt like any block."""
    given: list[key_filter.Given] = []
    inputs: list[Piece] = []
    for keys in among:
        pieces = keys.gate.pieces
        if pieces and keys.gate.keys:
            given.append(key_filter.Given(keys.column, keys.gate.keys[keys.key], len(pieces)))
            inputs += pieces
        elif pieces:
            given.append(key_filter.Given(keys.column))
            inputs.append(pieces[keys.key])
    assert work.source is not None
    return replace(work, source=functools.partial(key_filter.filtered, work.source, given), inputs=inputs)


@dataclass
class _Planner:
    """The settings that hold while one plan is turned into operators."""

    context: DataContext
    sizing: Sizing
    ordered: bool
    seeds: random.Random
    losses: Losses
    units: Units | None = None
    in_units: bool = False
    """What it builds now lies between a root and a write that can be resumed."""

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
        if self.in_units and isinstance(node, nodes.Limit | nodes.Mix):
            node = nodes.AllToAll((node,), Gather())
        if isinstance(node, nodes.Read):
            operator = self._read(node, groups, width)
        elif isinstance(node, nodes.AllToAll):
            operator = self._exchange(node, groups)
        elif isinstance(node, nodes.Input):
            operator = self._input(node)
        elif isinstance(node, nodes.Limit):
            operator = LimitOperator(self.build(node.inputs[0], width), node.rows)
        elif isinstance(node, nodes.Mix):
            inputs = [self.build(upstream, width) for upstream in node.inputs]
            operator = MixOperator(inputs, node.weights, node.to_shortest)
        else:
            operator = UnionOperator([self.build(upstream, width) for upstream in node.inputs], self.ordered)
        for group in groups:
            feed: Feed = BlockFeed(operator, group.batch_size, self.ordered)
            if self.in_units and group.stages[0].writes and group.batch_size:
                feed = WholeUnitsFeed(operator, group.batch_size, root_of)
            operator = self._operator(None, feed, group)
        return operator

    def _input(self, node: nodes.Input) -> Operator:
        pieces = self.units.recut(node.pieces) if self.units else list(node.pieces)
        operator = InputOperator(node.name, pieces)
        if self.units and self.in_units:
            works = [Work(inputs=[piece]) for piece in pieces]
            pieces[:] = [
                Piece.closing(work.closes) if work.closes else replace(work.inputs[0], unit=work.unit)
                for work in self.units.divide(self.units.new_root(), works, operator.stats, computed=False)
            ]
        return operator

    def _groups(self, maps: list[nodes.Map]) -> list[_Group]:
        groups: list[_Group] = []
        for node in maps:
            stage = node.stage.with_seed(self.seeds.getrandbits(63))
            compute = _shared(groups[-1].compute, node.compute, stage) if groups else None
            if (
                groups
                and self.in_units
                and stage.writes
                and not stage.stands_alone
                and node.compute == Compute()
            ):
                # A result that waits for a task to write it would be lost with the driver.
                compute = groups[-1].compute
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
            leading = next((stage for stage in first.stages if not stage.follows), first.stages[0])
            if shared := _shared(compute, first.compute, leading):
                return replace(groups.pop(0), compute=shared)
        return _Group(compute)

    def _blocks(self, node: nodes.Read, width: int, batch_size: int | None) -> int:
        blocks, source = node.blocks or 2 * max(width, self.sizing.parallelism), node.source
        # A task is what a killed job redoes and what an error drops, so each file gets its own,
        # unless that would make many short batches.
        if (self.in_units or self.context.max_errored_blocks) and not node.blocks:
            full = source.rows_at_least() // batch_size if batch_size else _MOST_TASKS
            if isinstance(source, FileSource):
                blocks = max(blocks, min(len(source.parts()), max(_FEW_TASKS, full), _MOST_TASKS))
            else:
                blocks = max(blocks, min(_FEW_TASKS, full))
        return self.units.blocks(blocks) if self.units else blocks

    def _read(self, node: nodes.Read, groups: list[_Group], width: int) -> Operator:
        errors: list[ReadError] = []
        if self.context.max_errored_blocks and isinstance(node.source, FileSource):
            trial = ReadRequest(node.columns, node.limit, 1, False, self.sizing, 0)
            source, errors = unreadable.without_them(
                node.source, trial, lambda: self.losses.may_drop_block(None)
            )
            node = replace(node, source=source)
        batch_size = groups[0].batch_size if groups else None
        blocks = self._blocks(node, width, batch_size)
        hints, among = (node.hints, node.among) if isinstance(node, nodes.Scan) else (None, ())
        exact, seed = node.blocks is not None, self.seeds.getrandbits(63)
        request = ReadRequest(node.columns, node.limit, blocks, exact, self.sizing, seed, hints)
        works = node.source.works(request)
        # Too few files for the blocks that were asked for, or to keep the user's function busy.
        too_few = (
            len(works) < (node.blocks or width) and node.limit is None and node.source.divisible(request)
        )
        if too_few:
            cuts = [(blocks * i) // len(works) for i in range(len(works) + 1)]
            works = [replace(work, divide=cuts[i + 1] - cuts[i]) for i, work in enumerate(works)]
        short = batch_size and node.source.rows_at_least() < 8 * batch_size * len(works)
        short_batches = short and not self.in_units
        apart = short_batches or (too_few and (width or node.blocks))
        group = _Group(node.compute) if apart else self._fused(node.compute, groups)
        feed = Feed(() if self.in_units else works)
        if among:
            feed = GatedFeed(works, [keys.gate for keys in among], functools.partial(_among_keys, among))
        operator = self._operator(node.name, feed, group, node.source.file_check())
        operator.stats.follows_keys = bool(among)
        operator.stats.errored_blocks += len(errors)
        operator.stats.untold += (Incident("errored_block", str(error)) for error in errors)
        if self.units and self.in_units:
            feed.extend(self.units.divide(self.units.new_root(), works, operator.stats, computed=False))
        return operator

    def _exchange(self, node: nodes.AllToAll, groups: list[_Group]) -> Operator:
        seed, units = self.seeds.getrandbits(63), self.units if self.in_units else None
        root = units.new_root() if units else 0
        start = functools.partial(node.exchange.rounds, sizing=self.sizing, seed=seed)

        def divided(units: Units, inputs: list[list[Piece]]) -> Rounds:
            return units.divide(root, list((yield from start(inputs))), operator.stats, computed=True)

        before = replace(self, in_units=False, ordered=True) if units else self
        inputs = [before.build(upstream) for upstream in node.inputs]
        begin = functools.partial(divided, units) if units else start
        feed = ExchangeFeed(inputs, begin)
        if isinstance(node, nodes.GatingJoin):
            assert isinstance(node.exchange, PlannedJoin) and node.exchange.summarized is not None
            summary = functools.partial(node.exchange.summary, sizing=self.sizing)
            feed = SummarizingFeed(inputs, begin, node.exchange.summarized[0], summary, node.gate)
        apart = not groups or groups[0].batch_size or groups[0].compute.pool
        group = _Group(Compute()) if apart else self._fused(Compute(), groups)
        operator = self._operator(node.name, feed, group, repeatable=node.exchange.repeatable)
        return operator

    def _operator(
        self,
        source: str | None,
        feed: Feed,
        group: _Group,
        check_file: Callable[[str, pa.Schema], None] | None = None,
        repeatable: bool = False,
    ) -> Operator:
        names = [stage.name for stage in group.stages if not stage.hidden]
        name = "->".join([source, *names] if source else names) or group.stages[0].name
        tolerance = Tolerance.of(group.compute, self.context)
        recipe = Recipe(source, group.stages, self.sizing.block_bytes, tolerance, repeatable)
        job = Job(name, group.compute, recipe, self.context)
        return TaskOperator(feed, job, self.losses, self.ordered, check_file)


def build(
    plan: nodes.Node,
    context: DataContext,
    sizing: Sizing,
    ordered: bool,
    seed: int,
    losses: Losses,
    units: Units | None = None,
) -> Operator:
    """The last operator, whose `inputs` lead to the others."""
    if units:
        # Each unit goes at its own pace, unless files have a least size and so take rows from several.
        ordered = isinstance(plan, nodes.Map) and plan.stage.batch_size is not None
    planner = _Planner(context, sizing, ordered, random.Random(seed), losses, units, units is not None)
    return planner.build(optimizer.optimize(plan, context))

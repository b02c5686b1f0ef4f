"""Rewrites a plan into one that gives the same rows with less work. No task runs."""

from dataclasses import replace

from obsray.data.context import DataContext
from obsray.data.exchange import exchanges
from obsray.data.exchange.combiner import Combine
from obsray.data.io.source import Hints
from obsray.data.plan import filters, limits, nodes, pruning
from obsray.data.work import stages


def optimize(plan: nodes.Node, context: DataContext) -> nodes.Node:
    """The result is for one execution, since its joins hold that execution's gates."""
    if not context.optimize_plans:
        return plan
    plan = filters.with_key_filters(filters.pushed(_adaptable(plan, context.may_drop_rows)))
    plan = pruning.with_late_decoding(pruning.pruned(limits.pushed(plan, context.may_drop_rows)))
    return plan if context.may_drop_rows else _frugal(plan)


def _adaptable(node: nodes.Node, lossy: bool, joined: bool = False) -> nodes.Node:
    """`lossy`: a task that fails may be dropped, so each file keeps a task of its own."""
    if nodes.is_seeded(node):
        return node
    if isinstance(node, nodes.Read):
        return nodes.Scan(**vars(node), hints=Hints(joined=joined and not lossy))
    joined = joined and isinstance(node, nodes.Map) and not node.stage.calls_user
    if isinstance(node, nodes.AllToAll) and isinstance(node.exchange, exchanges.JoinSides):
        node = replace(node, exchange=exchanges.PlannedJoin(node.exchange.join, node.exchange.partitions))
        joined = True
    return replace(node, inputs=tuple(_adaptable(upstream, lossy, joined) for upstream in node.inputs))


def _frugal(node: nodes.Node, unseen: bool = False) -> nodes.Node:
    """`unseen`: its blocks are joined or reduced before the user or a function of the user's gets them."""
    if nodes.is_seeded(node):
        return node
    if isinstance(node, nodes.Map):
        stage = node.stage
        reduces = isinstance(stage, stages.TopK) or (
            isinstance(stage, Combine) and stage.combiner.needed is not None
        )
        unseen = reduces or (unseen and not stage.calls_user)
    elif isinstance(node, nodes.AllToAll):
        exchange = node.exchange
        if unseen and isinstance(exchange, exchanges.PlannedJoin):
            node = replace(node, exchange=replace(exchange, frugal=True))
        elif unseen and isinstance(exchange, exchanges.Aggregate) and exchange.combiner.needed is not None:
            node = replace(node, exchange=exchanges.FrugalAggregate(exchange.combiner, exchange.partitions))
        unseen = isinstance(exchange, exchanges.PlannedJoin)
    return replace(node, inputs=tuple(_frugal(upstream, unseen) for upstream in node.inputs))

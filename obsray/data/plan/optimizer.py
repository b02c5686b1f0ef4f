"""Rewrites a plan into one that gives the same rows with less work. No task runs."""

from dataclasses import replace

from obsray.data.context import DataContext
from obsray.data.exchange import exchanges
from obsray.data.plan import filters, limits, nodes, pruning


def optimize(plan: nodes.Node, context: DataContext) -> nodes.Node:
    """The result is for one execution, since its joins hold that execution's gates."""
    if not context.optimize_plans:
        return plan
    plan = filters.with_key_filters(filters.pushed(_adaptable(plan)))
    return pruning.with_late_decoding(pruning.pruned(limits.pushed(plan, context.may_drop_rows)))


def _adaptable(node: nodes.Node) -> nodes.Node:
    if nodes.is_seeded(node):
        return node
    if isinstance(node, nodes.Read):
        return nodes.Scan(**vars(node))
    if isinstance(node, nodes.AllToAll) and isinstance(node.exchange, exchanges.JoinSides):
        node = replace(node, exchange=exchanges.PlannedJoin(node.exchange.join, node.exchange.partitions))
    return replace(node, inputs=tuple(map(_adaptable, node.inputs)))

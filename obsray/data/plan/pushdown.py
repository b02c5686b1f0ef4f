"""Moves limits and the choice of columns towards the reads."""

from dataclasses import replace

from obsray.data.plan.nodes import AllToAll, Limit, Map, Node, Read, Union
from obsray.data.plan.stages import Head, Needed


def optimize(plan: Node) -> Node:
    return _prune(_push_limits(plan), None)


def _push_limits(node: Node) -> Node:
    node = replace(node, inputs=tuple(map(_push_limits, node.inputs)))
    return _limited(node.inputs[0], node.rows) if isinstance(node, Limit) else node


def _limited(node: Node, rows: int) -> Node:
    if isinstance(node, Limit):
        return _limited(node.inputs[0], min(rows, node.rows))
    if isinstance(node, Map) and node.stage.keeps_rows and rows:
        return replace(node, inputs=(_limited(node.inputs[0], rows),))
    if isinstance(node, Union):
        node = replace(node, inputs=tuple(_limited(upstream, rows) for upstream in node.inputs))
    elif isinstance(node, Read):
        node = Map((replace(node, limit=rows),), Head(rows), node.compute)
    elif isinstance(node, Map | AllToAll):
        node = Map((node,), Head(rows))
    return Limit((node,), rows)


def _prune(node: Node, needed: Needed) -> Node:
    if isinstance(node, Read):
        return replace(node, columns=needed)
    if isinstance(node, Map):
        needed = node.stage.needs(needed)
    elif isinstance(node, AllToAll):
        needed = node.exchange.needs(needed)
    return replace(node, inputs=tuple(_prune(upstream, needed) for upstream in node.inputs))

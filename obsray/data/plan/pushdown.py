"""Moves limits and the choice of columns towards the reads."""

from dataclasses import replace

from obsray.data.plan.nodes import AllToAll, Limit, Map, Node, Read, Union
from obsray.data.work.stages import Head, Needed


def optimize(plan: Node, lossy: bool = False) -> Node:
    """`lossy`: reads and functions may drop rows that fail, so a limit cannot count on their input."""
    return _prune(_push_limits(plan, lossy), None)


def _push_limits(node: Node, lossy: bool) -> Node:
    node = replace(node, inputs=tuple(_push_limits(upstream, lossy) for upstream in node.inputs))
    return _limited(node.inputs[0], node.rows, lossy) if isinstance(node, Limit) else node


def _limited(node: Node, rows: int, lossy: bool) -> Node:
    if isinstance(node, Limit):
        return _limited(node.inputs[0], min(rows, node.rows), lossy)
    if isinstance(node, Map) and node.stage.keeps_rows and rows and not (lossy and node.stage.calls_user):
        return replace(node, inputs=(_limited(node.inputs[0], rows, lossy),))
    if isinstance(node, Union):
        node = replace(node, inputs=tuple(_limited(upstream, rows, lossy) for upstream in node.inputs))
    elif isinstance(node, Read):
        node = Map((node if lossy else replace(node, limit=rows),), Head(rows), node.compute)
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

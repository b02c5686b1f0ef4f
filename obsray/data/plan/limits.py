"""Moves limits towards the reads, and makes a top-k of a sort before a limit."""

from dataclasses import replace

from obsray.data.exchange import exchanges
from obsray.data.plan.nodes import AllToAll, Limit, Map, Node, Read, Union
from obsray.data.work.stages import Head, TopK

_MOST_CANDIDATES = 100_000


def pushed(node: Node, lossy: bool) -> Node:
    """`lossy`: reads, functions and expressions may drop rows that fail, so a limit cannot count on their input."""
    node = replace(node, inputs=tuple(pushed(upstream, lossy) for upstream in node.inputs))
    return _limited(node.inputs[0], node.rows, lossy) if isinstance(node, Limit) else node


def _limited(node: Node, rows: int, lossy: bool) -> Node:
    if isinstance(node, Limit):
        return _limited(node.inputs[0], min(rows, node.rows), lossy)
    if (
        isinstance(node, Map)
        and node.stage.keeps_rows
        and rows
        and not (lossy and node.stage.may_fail_on_a_row)
    ):
        return replace(node, inputs=(_limited(node.inputs[0], rows, lossy),))
    if isinstance(node, Union):
        node = replace(node, inputs=tuple(_limited(upstream, rows, lossy) for upstream in node.inputs))
    elif isinstance(node, Read):
        node = Map((node if lossy else replace(node, limit=rows),), Head(rows), node.compute)
    elif isinstance(node, Map | AllToAll):
        node = Map((_top(node, rows),), Head(rows))
    return Limit((node,), rows)


def _top(node: Node, rows: int) -> Node:
    sort = node.exchange if isinstance(node, AllToAll) else None
    if type(sort) is not exchanges.Sort or sort.whole or sort.boundaries or not 0 < rows <= _MOST_CANDIDATES:
        return node
    return AllToAll((Map(node.inputs, TopK(sort.order, rows)),), exchanges.SortCandidates(sort.order))

"""The columns that every block of a step is sure to have. No code of the user's runs to find them."""

import weakref

import pyarrow as pa

from obsray.data.blocks import keys, tables
from obsray.data.exchange import exchanges
from obsray.data.exchange.combiner import Combine
from obsray.data.expressions import analysis
from obsray.data.plan.nodes import AllToAll, Input, Map, Node, Read
from obsray.data.work import stages

_found: "weakref.WeakKeyDictionary[Node, pa.Schema | None]" = weakref.WeakKeyDictionary()


def of(node: Node) -> pa.Schema | None:
    """`None` if they are unknown, or if the step will fail. A column whose type is unknown has the null type.

    A computed column of exact numbers may get a wider type than this from its values.
    """
    if node not in _found:
        try:
            _found[node] = _derived(node, [of(upstream) for upstream in node.inputs])
        except analysis.FAILURES:
            _found[node] = None
    return _found[node]


def _derived(node: Node, inputs: list[pa.Schema | None]) -> pa.Schema | None:
    if isinstance(node, Read):
        return node.source.exact_schema()
    if isinstance(node, Input):
        return _if_equal([piece.schema for piece in node.pieces])
    if isinstance(node, Map):
        return _after_stage(node.stage, inputs[0])
    if isinstance(node, AllToAll) and isinstance(node.exchange, exchanges.Aggregate):
        return _of_groups(node.exchange, of(node.inputs[0].inputs[0]))
    if None in inputs:
        return None
    if isinstance(node, AllToAll) and isinstance(node.exchange, exchanges.JoinSides):
        return node.exchange.join.schema(*inputs)
    return None if isinstance(node, AllToAll) and not node.exchange.keeps_rows else _if_equal(inputs)


def _if_equal(schemas: list[pa.Schema]) -> pa.Schema | None:
    return schemas[0] if schemas and len(schemas[0]) and all(map(schemas[0].equals, schemas)) else None


def _after_stage(stage: stages.Stage, schema: pa.Schema | None) -> pa.Schema | None:
    if schema is None or isinstance(stage, Combine):
        return None
    if isinstance(stage, stages.Where | stages.TopK | stages.Head | stages.Sample | stages.ShuffleBatches):
        return schema
    if stage.calls_user or not stage.has_schema:
        return schema if stage.has_schema else None
    return stage.apply(tables.empty(schema)).schema


def _of_groups(exchange: exchanges.Aggregate, schema: pa.Schema | None) -> pa.Schema | None:
    combiner = exchange.combiner
    if schema is None or not combiner.by:
        return None
    if combiner.needed is None:
        return pa.schema(
            [*keys.of(tables.empty(schema), combiner.by).schema, *((n, pa.null()) for n in combiner.names)]
        )
    return combiner.finish(combiner.start(tables.empty(schema))).schema

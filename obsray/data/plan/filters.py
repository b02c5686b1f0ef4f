"""Moves conditions towards the reads, and lets one side of a join filter the reads of the other.

No condition passes a function of the user's. One that could fail on some value passes no step that drops rows,
since it would then see rows that it was not meant to.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from obsray.data.compute import Compute
from obsray.data.exchange import exchanges
from obsray.data.execution.feeds import Gate
from obsray.data.expressions import Expr, analysis
from obsray.data.plan import estimates, nodes, schemas
from obsray.data.plan.nodes import AllToAll, Map, Node, Scan
from obsray.data.work import stages


@dataclass(frozen=True, eq=False)
class _Joinable(Expr):
    """Is false only for rows that a join would drop. Only a read computes it."""

    keys: nodes.KeysOf

    @property
    def columns(self) -> frozenset[str]:
        return frozenset([self.keys.column])

    def renamed(self, names: Mapping[str, str]) -> Expr:
        return _Joinable(replace(self.keys, column=names.get(self.keys.column, self.keys.column)))


def _is_safe(condition: Expr, schema: pa.Schema) -> bool:
    return isinstance(condition, _Joinable) or analysis.cannot_fail(condition, schema)


def _filtered(node: Node, conditions: Sequence[Expr]) -> Node:
    real = [one for one in conditions if not isinstance(one, _Joinable)]
    return Map((node,), stages.Where(analysis.all_of(real))) if real else node


def _is_movable(node: Node) -> bool:
    return (
        isinstance(node, Map)
        and isinstance(node.stage, stages.Where)
        and not node.stage.calls_user
        and node.compute == Compute()
    )


def pushed(node: Node, conditions: Sequence[Expr] = ()) -> Node:
    """A plan that gives the rows of this one for which all conditions are true."""
    if nodes.is_seeded(node):
        return _filtered(node, conditions)
    if isinstance(node, Scan):
        return _at_read(node, conditions)
    schema = schemas.of(node) if conditions or _is_movable(node) else None
    if schema is None:
        return _filtered(replace(node, inputs=tuple(map(pushed, node.inputs))), conditions)
    if isinstance(node, AllToAll) and isinstance(node.exchange, exchanges.Aggregate):
        return _through_groups(node, node.exchange.combiner.by, schema, conditions)
    below: list[list[Expr]] = [[] for _ in node.inputs]
    staying = []
    for condition in conditions:
        moved = _moved(node, schema, condition) if condition.columns <= {*schema.names} else {}
        for index, renamed in moved.items():
            below[index].append(renamed)
        if not moved:
            staying.append(condition)
            for index, follows in _implied(node, schema, condition).items():
                below[index].append(follows)
    if _is_movable(node):
        assert isinstance(node, Map) and isinstance(node.stage, stages.Where)
        return _filtered(pushed(node.inputs[0], [*analysis.parts(node.stage.condition), *below[0]]), staying)
    return _filtered(replace(node, inputs=tuple(map(pushed, node.inputs, below))), staying)


def _at_read(node: Scan, conditions: Sequence[Expr]) -> Node:
    real = [one for one in conditions if not isinstance(one, _Joinable)]
    among = [one.keys for one in conditions if isinstance(one, _Joinable)]
    hints = replace(node.hints, condition=analysis.all_of(real)) if real else node.hints
    return _filtered(replace(node, hints=hints, among=(*node.among, *among)), real)


def _through_groups(node: AllToAll, by: Sequence[str], schema: pa.Schema, conditions: Sequence[Expr]) -> Node:
    """A condition on the keys drops whole groups, so it may as well drop their rows."""
    (combine,) = node.inputs
    before = schemas.of(combine.inputs[0])
    assert before is not None
    same = {
        n
        for n in by
        if before.field(n).type == schema.field(n).type and not pa.types.is_floating(schema.field(n).type)
    }
    combine = replace(
        combine, inputs=(pushed(combine.inputs[0], [c for c in conditions if c.columns <= same]),)
    )
    return _filtered(replace(node, inputs=(combine,)), [c for c in conditions if not c.columns <= same])


def _moved(node: Node, schema: pa.Schema, condition: Expr) -> dict[int, Expr]:
    """The inputs that can take the condition over, each with the condition in its own names."""
    if isinstance(node, nodes.Union):
        return dict.fromkeys(range(len(node.inputs)), condition)
    if isinstance(node, AllToAll):
        return _through_exchange(node, schema, condition)
    if not isinstance(node, Map) or node.stage.calls_user:
        return {}
    stage = node.stage
    if isinstance(stage, stages.Rename):
        before = schemas.of(node.inputs[0])
        assert before is not None
        return {0: condition.renamed(dict(zip(schema.names, before.names, strict=True)))}
    passes = (
        isinstance(stage, stages.Select)
        or (isinstance(stage, stages.WithColumn) and stage.column not in condition.columns)
        or (
            isinstance(stage, stages.WithColumns)
            and all(n and n not in condition.columns for n, _ in stage.values)
        )
        or (isinstance(stage, stages.Where) and _is_safe(condition, schema))
    )
    return {0: condition} if passes else {}


def _through_exchange(node: AllToAll, schema: pa.Schema, condition: Expr) -> dict[int, Expr]:
    exchange = node.exchange
    if isinstance(exchange, exchanges.Sort):
        return {} if exchange.whole or exchange.boundaries else {0: condition}
    if not isinstance(exchange, exchanges.JoinSides) or not _is_safe(condition, schema):
        return {}
    join, names = exchange.join, _names_on_sides(node)
    sides = [side for side in (0, 1) if condition.columns <= names[side].keys()]
    if len(sides) == 1 and not join.can_divide(sides[0]):
        return {}
    return {side: condition.renamed(names[side]) for side in sides}


def _implied(node: Node, schema: pa.Schema, condition: Expr) -> dict[int, Expr]:
    """What the inputs can filter by, although the condition itself must stay where it is."""
    if not isinstance(node, AllToAll) or not _is_safe(condition, schema):
        return {}
    if not isinstance(node.exchange, exchanges.JoinSides) or node.exchange.join.kind != "inner":
        return {}
    follow = {
        side: (analysis.implied(condition, frozenset(names)), names)
        for side, names in enumerate(_names_on_sides(node))
    }
    return {side: one.renamed(names) for side, (one, names) in follow.items() if one is not None}


def _schemas_of_sides(node: AllToAll) -> list[pa.Schema]:
    """They are known wherever the join's own is."""
    return [schemas.of(side) for side in node.inputs]


def _names_on_sides(node: AllToAll) -> list[dict[str, str]]:
    """For each side of a join, the result's columns that have that side's very values, and their names there."""
    assert isinstance(node.exchange, exchanges.JoinSides)
    join, sides = node.exchange.join, _schemas_of_sides(node)
    on, names = (join.on, join.right_on), [dict[str, str](), dict[str, str]()]
    for name, (side, own) in join.origins(*sides).items():
        if own not in on[side]:
            names[side][name] = own
            continue
        pair = [keys[on[side].index(own)] for keys in on]
        kind, other = (schema.field(key).type for schema, key in zip(sides, pair, strict=True))
        # Floats that match may differ, as 0.0 and -0.0 do. Keys of two types are cast.
        if kind == other and not pa.types.is_floating(kind) and not pa.types.is_dictionary(kind):
            names[0][name], names[1][name] = pair
    return names


def with_key_filters(node: Node) -> Node:
    """Outer joins come first, since their keys make the sides of the inner ones smaller."""
    if nodes.is_seeded(node):
        return node
    if isinstance(node, AllToAll) and isinstance(node.exchange, exchanges.PlannedJoin):
        node = _gated(node, node.exchange)
    return replace(node, inputs=tuple(map(with_key_filters, node.inputs)))


def _gated(node: AllToAll, exchange: exchanges.PlannedJoin) -> Node:
    if schemas.of(node) is None:
        return node
    sides, on = _schemas_of_sides(node), (exchange.join.on, exchange.join.right_on)
    pairs = [
        pair
        for pair in zip(*on, strict=True)
        if all(pa.types.is_integer(side.field(key).type) for side, key in zip(sides, pair, strict=True))
    ]
    sizes, gate = [estimates.of(side) for side in node.inputs], Gate()
    for first in sorted((0, 1), key=lambda side: sizes[side].rows) if pairs else ():
        other = 1 - first
        if exchange.join.keeps_unmatched(other) or not sizes[first].narrows(sizes[other]):
            continue
        wanted = [_Joinable(nodes.KeysOf(gate, index, pair[other])) for index, pair in enumerate(pairs)]
        inputs = list(node.inputs)
        inputs[other] = pushed(inputs[other], wanted)
        if any(
            keys.gate is gate
            for one in nodes.walk(inputs[other])
            if isinstance(one, Scan)
            for keys in one.among
        ):
            summarized = first, tuple(pair[first] for pair in pairs)
            return nodes.GatingJoin(tuple(inputs), replace(exchange, summarized=summarized), gate)
    return node

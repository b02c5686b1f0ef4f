"""Reads only the columns that are used, drops each after its last use, and decodes text late."""

from dataclasses import replace

import pyarrow as pa

from obsray.data.exchange import exchanges
from obsray.data.exchange.combiner import Combine
from obsray.data.plan import nodes, schemas
from obsray.data.plan.nodes import AllToAll, Map, Node, Read, Scan
from obsray.data.work import stages
from obsray.data.work.stages import Needed


def pruned(node: Node, needed: Needed = None, seeded: bool = False) -> Node:
    """`seeded`: a later step draws by a seed, so the sizes of blocks must stay as they are."""
    if isinstance(node, Read):
        return replace(node, columns=needed)
    seeded = seeded or nodes.is_seeded(node)
    if isinstance(node, AllToAll) and isinstance(node.exchange, exchanges.PlannedJoin):
        used = _used_by_join(node, node.exchange, needed)
        inputs = tuple(map(_narrowed, node.inputs, used))
        return replace(node, inputs=inputs, exchange=replace(node.exchange, used=used))
    if isinstance(node, AllToAll):
        needed = node.exchange.needs(needed)
        if not seeded:
            return replace(node, inputs=tuple(_narrowed(upstream, needed) for upstream in node.inputs))
    elif isinstance(node, Map):
        stage = node.stage if seeded else _for_fewer(node, needed)
        return replace(node, stage=stage, inputs=(pruned(node.inputs[0], stage.needs(needed), seeded),))
    return replace(node, inputs=tuple(pruned(upstream, needed, seeded) for upstream in node.inputs))


def _has(node: Node, needed: Needed) -> bool:
    """Where a needed column is missing, all others stay, so that the error can list them."""
    schema = None if needed is None else schemas.of(node)
    return schema is not None and needed is not None and needed <= {*schema.names}


def _for_fewer(node: Map, needed: Needed) -> stages.Stage:
    stage = node.stage
    if not needed or not _has(node, needed):
        return stage
    if isinstance(stage, stages.Where):
        return stages.Where(stage.condition, needed)
    if type(stage) in (stages.Select, stages.Drop):
        schema = schemas.of(node)
        assert schema is not None
        return stages.Select([name for name in schema.names if name in needed])
    return stage


def _narrowed(node: Node, needed: Needed) -> Node:
    """For the input of an exchange, whose blocks are stored."""
    fewer = pruned(node, needed)
    exact = isinstance(fewer, Map) and isinstance(fewer.stage, stages.Where | stages.Select)
    if needed and isinstance(node, Map | AllToAll) and not exact and _has(node, needed):
        return Map((fewer,), stages.Keep(sorted(needed)))
    return fewer


def _used_by_join(node: AllToAll, exchange: exchanges.PlannedJoin, needed: Needed) -> tuple[Needed, Needed]:
    join, (left, right) = exchange.join, map(schemas.of, node.inputs)
    if left is None or right is None or schemas.of(node) is None:
        return None, None
    origins = join.origins(left, right)
    if needed is None or not needed <= origins.keys():
        given = {side for side, _ in origins.values()} if join.kind.endswith(("semi", "anti")) else {0, 1}
        return None if 0 in given else frozenset(join.on), None if 1 in given else frozenset(join.right_on)
    used = [set(join.on), set(join.right_on)]
    for name in needed:
        side, own = origins[name]
        used[side].add(own)
        if name != own:
            # It has its suffix only as long as the other side has the name too.
            used[1 - side].add(own)
    # A key that has a suffix keeps it.
    used[1].update(
        own for name, (side, own) in origins.items() if side == 0 and name != own and own in used[0]
    )
    return frozenset(used[0]), frozenset(used[1])


def with_late_decoding(node: Node) -> Node:
    """Lets a read give text as a dictionary, as far as the steps after it that drop rows or group them."""
    chain: list[Map] = []
    while isinstance(node, Map):
        chain.insert(0, node)
        node = node.inputs[0]
    node = replace(node, inputs=tuple(map(with_late_decoding, node.inputs)))
    count, texts = _encodable(node, [step.stage for step in chain]) if isinstance(node, Scan) else (0, [])
    if isinstance(node, Scan) and texts:
        node = replace(node, hints=replace(node.hints, encoded=frozenset(field.name for field in texts)))
        if not (count and isinstance(chain[count - 1].stage, Combine)):
            chain.insert(count, Map((), stages.Decode(pa.schema(texts))))
    for step in chain:
        node = replace(step, inputs=(node,))
    return node


def _encodable(read: Scan, after: list[stages.Stage]) -> tuple[int, list[pa.Field]]:
    """How many of the stages may get dictionaries, and for which columns."""
    count, computed, last_used = 0, set[str](), set[str]()
    for index, stage in enumerate(after, 1):
        if isinstance(stage, stages.WithColumn) and not stage.calls_user:
            computed |= {stage.column, *stage.value.columns}
            continue
        groups = isinstance(stage, Combine) and stage.combiner.needed is not None
        if not (groups or isinstance(stage, stages.TopK | stages.Where)) or stage.calls_user:
            break
        count, last_used = index, set(computed)
        if groups:
            break
    schema = schemas.of(read) if count or read.among else None
    kinds = (pa.string(), pa.large_string())
    read_texts = [
        f for f in schema or () if f.type in kinds and (read.columns is None or f.name in read.columns)
    ]
    return count, [field for field in read_texts if field.name not in last_used]

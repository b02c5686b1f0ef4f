"""The logical plan: a tree of what was asked for. Building one runs nothing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from obsray.data.blocks import tables
from obsray.data.compute import Compute
from obsray.data.exchange.exchanges import Exchange
from obsray.data.execution.feeds import Gate
from obsray.data.io.source import Hints, Source
from obsray.data.work.pieces import Piece
from obsray.data.work.stages import Needed, Stage


@dataclass(frozen=True, eq=False)
class Node:
    """One step of a logical plan, with the steps that feed it."""

    inputs: tuple["Node", ...]

    @property
    def name(self) -> str:
        return type(self).__name__


@dataclass(frozen=True, eq=False)
class Read(Node):
    """Reads a source."""

    source: Source
    compute: Compute = field(default_factory=Compute)
    blocks: int | None = None
    columns: Needed = None
    limit: int | None = None

    @property
    def name(self) -> str:
        return self.source.name


@dataclass(frozen=True)
class KeysOf:
    """Says that a read need only give the rows whose `column` may be among one key's values in a join."""

    gate: Gate
    key: int
    """Its place among the keys that the join summarises."""
    column: str


@dataclass(frozen=True, eq=False)
class Scan(Read):
    """A read as the optimiser leaves it."""

    hints: Hints = field(default_factory=Hints)
    among: tuple[KeysOf, ...] = ()


@dataclass(frozen=True, eq=False)
class Input(Node):
    """Blocks that exist already."""

    pieces: tuple[Piece, ...]
    title: str = "Input"
    kept: Any = None
    """What must live as long as they do, such as the actor that owns them."""

    @property
    def name(self) -> str:
        return self.title


@dataclass(frozen=True, eq=False)
class Map(Node):
    """Applies one stage to each block."""

    stage: Stage
    compute: Compute = field(default_factory=Compute)

    @property
    def name(self) -> str:
        return self.stage.name


@dataclass(frozen=True, eq=False)
class Limit(Node):
    """Keeps the first rows."""

    rows: int


@dataclass(frozen=True, eq=False)
class Union(Node):
    pass


@dataclass(frozen=True, eq=False)
class Mix(Node):
    """Takes its inputs' blocks in turns, so that their rows come in the ratio of the weights."""

    weights: tuple[float, ...]
    to_shortest: bool


@dataclass(frozen=True, eq=False)
class AllToAll(Node):
    """Applies an exchange to all blocks."""

    exchange: Exchange

    @property
    def name(self) -> str:
        return self.exchange.name


@dataclass(frozen=True, eq=False)
class GatingJoin(AllToAll):
    """A join whose gate the reads of one side wait at."""

    gate: Gate


def walk(node: Node) -> Iterator[Node]:
    yield node
    for upstream in node.inputs:
        yield from walk(upstream)


def is_seeded(node: Node) -> bool:
    """Whether the user gave it a seed, or it mixes. Its rows then depend on how its input is cut, which must stay."""
    step = node.stage if isinstance(node, Map) else node.exchange if isinstance(node, AllToAll) else None
    return getattr(step, "seed", None) is not None or isinstance(node, Mix)


def needs_order(plan: Node) -> bool:
    """Whether its result, or the batches that a pool gets, depend on the order of blocks."""
    return any(
        isinstance(node, Limit | Mix | AllToAll)
        or (isinstance(node, Map) and (node.stage.seeded or node.compute.pool))
        for node in walk(plan)
    )


def streaming_operators(plan: Node) -> int:
    """About how many of its operators will run at the same time."""
    unfused = sum(
        node.compute != getattr(node.inputs[0], "compute", Compute())
        for node in walk(plan)
        if isinstance(node, Map)
    )
    return unfused + max(1, sum(isinstance(node, Read) for node in walk(plan)))


def label(node: Node) -> str:
    names = [node.name]
    while node.inputs:
        node = node.inputs[0]
        names.append(node.name)
    return "->".join(reversed(names if len(names) <= 6 else [*names[:3], "...", *names[-2:]]))


def known_rows(node: Node) -> int | None:
    """The number of rows, where that needs no execution."""
    counts = [known_rows(upstream) for upstream in node.inputs]
    known = [count for count in counts if count is not None]
    if isinstance(node, Read):
        return node.source.rows()
    if isinstance(node, Input):
        return sum(piece.rows for piece in node.pieces)
    if len(known) < len(counts):
        return None
    if isinstance(node, Limit):
        return min(node.rows, known[0])
    if isinstance(node, Map):
        # The user's function is run even so: it may fail, or be there for its effect.
        return known[0] if node.stage.keeps_rows and not node.stage.calls_user else None
    return (
        sum(known)
        if isinstance(node, Union) or (isinstance(node, AllToAll) and node.exchange.keeps_rows)
        else None
    )


def known_schema(
    node: Node, otherwise: Callable[[Node], pa.Schema | None] = lambda _: None
) -> pa.Schema | None:
    """The schema, worked out from the inputs' where it can be. For the rest `otherwise` is asked."""
    if isinstance(node, Input):
        pieces = [piece for piece in node.pieces if piece.rows] or node.pieces
        return tables.common_schema(piece.schema for piece in pieces)
    if isinstance(node, Read):
        return node.source.schema() or otherwise(node)
    derived = isinstance(node, Limit | Union | Mix) or (
        isinstance(node, AllToAll) and node.exchange.keeps_rows
    )
    if not derived and not (isinstance(node, Map) and node.stage.has_schema):
        return otherwise(node)
    schemas = [known_schema(upstream, otherwise) for upstream in node.inputs]
    if any(schema is None for schema in schemas):
        return None
    schema = tables.common_schema(schemas)
    return next(node.stage.run(iter([tables.empty(schema)]), 0)).schema if isinstance(node, Map) else schema

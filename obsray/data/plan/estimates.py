"""Guesses at how many rows a step gives. They choose which side of a join runs first, and change no result."""

from dataclasses import dataclass

from obsray.data.exchange import exchanges
from obsray.data.expressions import analysis
from obsray.data.plan import nodes
from obsray.data.work import stages

_KEPT_BY_KEYS = _GROUPS_PER_ROW = 0.25


@dataclass(frozen=True)
class Estimate:
    """The rows that a step would give if nothing before it dropped any, and the share of them that is left."""

    full: float
    share: float = 1.0

    @property
    def rows(self) -> float:
        return self.full * self.share

    def narrows(self, other: "Estimate") -> bool:
        """Whether its keys are likely to rule out rows of the other side. Those of a whole table seldom are."""
        return self.share < 0.75 and self.rows <= 4 * other.rows


def of(node: nodes.Node) -> Estimate:
    inputs = [of(upstream) for upstream in node.inputs]
    if isinstance(node, nodes.Read):
        among = len({keys.gate for keys in node.among}) if isinstance(node, nodes.Scan) else 0
        return Estimate(node.source.rows_at_least(), _KEPT_BY_KEYS**among)
    if isinstance(node, nodes.Input):
        # Rows in memory are often a choice of keys.
        return Estimate(2 * sum(piece.rows for piece in node.pieces), 0.5)
    first = inputs[0]
    if isinstance(node, nodes.Limit):
        return Estimate(first.full, min(first.share, node.rows / max(1, first.full)))
    if isinstance(node, nodes.Union):
        full = sum(one.full for one in inputs)
        return Estimate(full, sum(one.rows for one in inputs) / max(1, full))
    if isinstance(node, nodes.Map) and isinstance(node.stage, stages.Where):
        return Estimate(first.full, first.share * analysis.share_kept(node.stage.condition))
    if isinstance(node, nodes.AllToAll) and isinstance(node.exchange, exchanges.Aggregate):
        return Estimate(first.full * _GROUPS_PER_ROW, first.share)
    if isinstance(node, nodes.AllToAll) and isinstance(node.exchange, exchanges.JoinSides):
        return Estimate(max(one.full for one in inputs), first.share * inputs[1].share)
    return first

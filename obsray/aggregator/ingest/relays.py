"""The aggregator's view of other nodes' relays: who has shipped everything, as of when. No I/O and no clock.

Each receipt carries a round. A relay that hears of a new one notes how far its journals go, and says
so once it has shipped that far.
"""

from collections.abc import Collection
from typing import NamedTuple

from obsray.history.journals import Chunk
from obsray.history.writing.blocks import Block

_SILENCE = 5.0
"""Seconds without a word after which a query stops waiting for a node."""
_FIRST_WORD = 15.0
"""A new node's relay gets longer, since it may still be starting."""


class Shipment(NamedTuple):
    node_id: str
    chunks: list[Chunk]
    block: Block | None
    present: frozenset[str]
    """The writers that still have files there."""
    shipped_round: int
    last: bool
    is_urgent: bool
    """The relay has more to send, or is about to exit."""


class Relays:
    """The round that each node has shipped, and how long a query should still wait for it."""

    def __init__(self, first_round: int) -> None:
        self.round = first_round
        self._shipped: dict[str, int] = {}
        self._patience: dict[str, float] = {}

    def next_round(self) -> int:
        self.round += 1
        return self.round

    def heard(self, node_id: str, shipped_round: int, last: bool, now: float) -> None:
        self._shipped[node_id] = shipped_round
        self._patience[node_id] = now if last else now + _SILENCE

    def is_sending(self, node_id: str, now: float) -> bool:
        """Whether its relay has been heard lately, and has not sent its last."""
        return node_id in self._shipped and self._patience.get(node_id, now) > now

    def awaited(self, alive: Collection[str], wanted_round: int, now: float) -> list[str]:
        """Nodes that have not shipped that round, and are worth waiting for."""
        for node_id in alive:
            self._patience.setdefault(node_id, now + _FIRST_WORD)
        self._patience = {
            node: until for node, until in self._patience.items() if until > now or node in alive
        }
        return [
            node_id
            for node_id, until in self._patience.items()
            if until > now and self._shipped.get(node_id, 0) < wanted_round
        ]

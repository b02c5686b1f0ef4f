"""Deals a stream of blocks to consumers. The deal depends on the blocks alone, not on who asks first."""

from obsray.data.execution.pieces import Piece, PieceQueue


class Dealer:
    def __init__(self, consumers: int, equal: bool) -> None:
        self.hands = [PieceQueue() for _ in range(consumers)]
        self.finished = False
        self._equal = equal
        self._dealt = [0] * consumers
        self._held = PieceQueue()

    def add(self, piece: Piece) -> None:
        if not piece.rows:
            return
        self._held.extend([piece])
        # Nobody gets more than an equal share of the rows so far, so the end can still make all equal.
        share = (sum(self._dealt) + self._held.rows) // len(self.hands)
        while self._held:
            poorest = self._dealt.index(min(self._dealt))
            if self._equal and self._dealt[poorest] + self._held.first.rows > share:
                break
            self._give(poorest, [self._held.pop()])

    def finish(self) -> None:
        share = (sum(self._dealt) + self._held.rows) // len(self.hands)
        for consumer, dealt in enumerate(self._dealt):
            self._give(consumer, self._held.take(share - dealt))
        self._held.drain()
        self.finished = True

    def _give(self, consumer: int, pieces: list[Piece]) -> None:
        self.hands[consumer].extend(pieces)
        self._dealt[consumer] += sum(piece.rows for piece in pieces)

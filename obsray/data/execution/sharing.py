"""Shares a stream of blocks among consumers. Who gets which depends on the blocks alone, not on who asks first."""

from obsray.data.work.pieces import Piece, PieceQueue


class Sharing:
    """A queue of blocks for each consumer, and how many rows each has been given."""

    def __init__(self, consumers: int, equal: bool) -> None:
        self.queues = [PieceQueue() for _ in range(consumers)]
        self.finished = False
        self._equal = equal
        self._given = [0] * consumers
        self._held = PieceQueue()

    def add(self, piece: Piece) -> None:
        if not piece.rows:
            return
        self._held.extend([piece])
        # Nobody gets more than an equal share of the rows so far, so the end can still make all equal.
        share = (sum(self._given) + self._held.rows) // len(self.queues)
        while self._held:
            fewest = self._given.index(min(self._given))
            if self._equal and self._given[fewest] + self._held.first.rows > share:
                break
            self._give(fewest, [self._held.pop()])

    def finish(self) -> None:
        share = (sum(self._given) + self._held.rows) // len(self.queues)
        for consumer, given in enumerate(self._given):
            self._give(consumer, self._held.take(share - given))
        self._held.drain()
        self.finished = True

    def _give(self, consumer: int, pieces: list[Piece]) -> None:
        self.queues[consumer].extend(pieces)
        self._given[consumer] += sum(piece.rows for piece in pieces)

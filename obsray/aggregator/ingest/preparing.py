"""What a busy relay does for the head: it makes its events into rows, sums them up and exports them.

This loads Arrow, so a relay imports it only when it first has enough to ship.
"""

from collections.abc import Callable

import msgspec
import pyarrow as pa

from obsray.aggregator.export import errands, sinks
from obsray.aggregator.export.errands import Outcome
from obsray.aggregator.export.from_node import NodeSender
from obsray.aggregator.metrics import tasks
from obsray.base import settings
from obsray.history.journals import Chunk
from obsray.history.writing import blocks
from obsray.wire.protos import events_pb2

_BACKLOG_WAIT = 1.0


class Preparer:
    """For the relay's thread. It holds the rows of one shipment, until that has its receipt."""

    def __init__(self, cluster_id: str, report: Callable[[list[Outcome]], None]) -> None:
        self._rows: pa.Table | None = None
        self._senders = {
            digest: NodeSender(sink, cluster_id, report)
            for sink in sinks.configured()
            if (digest := sink.shared_digest())
        }

    def prepare(self, chunks: list[Chunk], is_behind: bool) -> tuple[list[Chunk], events_pb2.Shipment]:
        """What is left of the chunks, and a shipment with the rest."""
        rest, rows = blocks.separate(chunks)
        if rows is None or rows.nbytes > settings.MAX_FRAME.get() // 2:
            return chunks, events_pb2.Shipment()
        self._rows, (batch,) = rows, rows.to_batches()
        shipment = events_pb2.Shipment(
            events=batch.serialize().to_pybytes(), attempts=msgspec.msgpack.encode(tasks.sum_up(rows))
        )
        for sender in self._senders.values() if is_behind else ():
            sender.wait(_BACKLOG_WAIT)  # Or a backlog would outrun the export, and fall to the head.
        shipment.sinks.extend(digest for digest, sender in self._senders.items() if sender.is_willing())
        return rest, shipment

    def run_errands(self, receipt: events_pb2.Receipt) -> None:
        rows, self._rows = self._rows, None
        for digest, sender in self._senders.items():
            if routes := {errand.id: errand.route for errand in receipt.errands if errand.sink == digest}:
                sender.send(blocks.numbered(rows, receipt.first_cursor), routes)

    def finish(self) -> None:
        for sender in self._senders.values():
            sender.wait(errands.PATIENCE)

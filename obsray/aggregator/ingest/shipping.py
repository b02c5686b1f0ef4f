"""The aggregator's gRPC service: relays' shipments in, the store's files out."""

import threading

import grpc
import msgspec
import pyarrow as pa

from obsray.aggregator.export.errands import Outcome
from obsray.aggregator.ingest import sharing
from obsray.aggregator.ingest.relays import Shipment
from obsray.aggregator.ingest.service import Service
from obsray.history.journals import Chunk
from obsray.history.liveness import CATCH_UP_SECONDS
from obsray.history.store import streams
from obsray.history.writing.blocks import Block
from obsray.telemetry.records import Writer
from obsray.wire import rpc
from obsray.wire.protos import events_pb2, events_pb2_grpc

_THREADS = 2048
"""Each relay has one call waiting at any time."""
_HOLD_BUSY, _HOLD_IDLE = 0.1, 0.4
"""A relay's call is answered late, so that it can be answered at once when a query comes."""
_HOLD_CROWDED = 0.3
"""The relay's next shipment then waits for every second cycle, which makes two a second."""


def _chunk(message: events_pb2.Chunk) -> Chunk:
    given = {field.name: value for field, value in message.writer.ListFields()}
    writer = msgspec.convert({"id": "", "source": "", "node_id": "", "pid": 0, **given}, Writer)
    return Chunk(
        writer,
        message.first,
        message.records[:],
        message.loss,
        message.damage,
        message.sealed,
        message.uncertain,
        message.as_rows,
        message.numbers[:],
    )


class _Aggregator(events_pb2_grpc.AggregatorServicer):
    """Answers on gRPC's threads."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def Ship(self, request: events_pb2.Shipment, context: grpc.ServicerContext) -> events_pb2.Receipt:
        service, began = self._service, self._service.snapshot().manifest.began
        if request.HasField("began") and request.began != began:
            return events_pb2.Receipt(round=service.round_after(request.known_round, 0), began=began)
        receipt = events_pb2.Receipt(began=began)
        shipment = Shipment(
            request.node_id, list(map(_chunk, request.chunks)), self._block(request, receipt),
            frozenset(request.present), request.shipped_round, request.last, request.more or request.last,
        )  # fmt: skip
        usual = _HOLD_CROWDED if service.is_crowded() else _HOLD_BUSY if shipment.chunks else _HOLD_IDLE
        hold = 0 if shipment.is_urgent else usual
        try:
            service.receive(shipment)
            receipt.stored = service.snapshot().manifest.generation
            receipt.round, receipt.archived = (
                service.round_after(request.known_round, hold),
                service.archived(),
            )
            return receipt
        except OSError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the records could not be stored: {error}")

    def _block(self, request: events_pb2.Shipment, receipt: events_pb2.Receipt) -> Block | None:
        def stored_at(first: int, last: int) -> None:
            receipt.first_cursor = first
            for errand_id, sink, route in self._service.delivery.leave_to_relay(request.sinks, first, last):
                receipt.errands.add(id=errand_id, sink=sink, route=route)

        if not (data := request.events):
            return None
        return Block(pa.Table.from_batches(streams.decode("events", data)), request.attempts, stored_at)

    def Report(self, request: events_pb2.ExportReport, context: grpc.ServicerContext) -> events_pb2.Noted:
        self._service.delivery.hear(
            request.node_id, msgspec.msgpack.decode(request.outcomes, type=list[Outcome])
        )
        return events_pb2.Noted()

    def Read(self, request: events_pb2.ReadRequest, context: grpc.ServicerContext) -> events_pb2.Piece:
        try:
            return events_pb2.Piece(
                data=sharing.read(self._service, request.name, request.start, request.end)
            )
        except FileNotFoundError:
            context.abort(grpc.StatusCode.NOT_FOUND, "the store has no such file")

    def CatchUp(
        self, request: events_pb2.CatchUpRequest, context: grpc.ServicerContext
    ) -> events_pb2.CaughtUp:
        return events_pb2.CaughtUp(stored=self._service.catch_up(CATCH_UP_SECONDS))


def serve(service: Service) -> None:
    """Serve until the process ends."""
    server = rpc.server(service.config.head.aggregator_address, service.config.token, _THREADS)
    events_pb2_grpc.add_AggregatorServicer_to_server(_Aggregator(service), server)  # type: ignore[no-untyped-call]
    server.start()
    threading.Event().wait()  # A server that nobody holds is stopped.

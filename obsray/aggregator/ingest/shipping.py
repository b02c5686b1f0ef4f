"""The aggregator's gRPC service: relays' shipments in, the store's files out."""

import threading

import grpc
import msgspec

from obsray.aggregator.ingest import sharing
from obsray.aggregator.ingest.service import Service
from obsray.history.journals import Chunk
from obsray.history.liveness import CATCH_UP_SECONDS
from obsray.telemetry.records import Writer
from obsray.wire import rpc
from obsray.wire.protos import events_pb2, events_pb2_grpc

_THREADS = 2048
"""Each relay has one call waiting at any time."""
_HOLD_BUSY, _HOLD_IDLE = 0.1, 0.4
"""A relay's call is answered late, so that it can be answered at once when a query comes."""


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
    )


class _Aggregator(events_pb2_grpc.AggregatorServicer):
    """Answers on gRPC's threads."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def Ship(self, request: events_pb2.Shipment, context: grpc.ServicerContext) -> events_pb2.Receipt:
        chunks, present = list(map(_chunk, request.chunks)), frozenset(request.present)
        hold = 0 if request.more or request.last else _HOLD_BUSY if chunks else _HOLD_IDLE
        service, began = self._service, self._service.snapshot().manifest.began
        if request.HasField("began") and request.began != began:
            return events_pb2.Receipt(round=service.round_after(request.known_round, 0), began=began)
        try:
            service.receive(request.node_id, chunks, present, request.shipped_round, request.last)
            stored, next_round = (
                service.snapshot().manifest.generation,
                service.round_after(request.known_round, hold),
            )
            return events_pb2.Receipt(
                round=next_round, began=began, stored=stored, archived=service.archived()
            )
        except OSError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the records could not be stored: {error}")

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

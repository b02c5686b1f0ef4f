"""The head's HTTP port. The aggregator answers health checks, scrapes, remote readers and receivers itself.

It hands every other connection to the dashboard's process, having only peeked at the first line.
With TLS on, the port speaks HTTPS too: the aggregator decrypts, and treats what is inside as a connection.
"""

import asyncio
import contextlib
import hmac
import socket
import ssl
import time

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router

from obsray.aggregator.ingest import sharing
from obsray.aggregator.ingest.service import Service
from obsray.base import daemon, leadership
from obsray.base.backoff import Backoff
from obsray.base.lingering import Lingering
from obsray.history.liveness import CATCH_UP_SECONDS
from obsray.wire import handover, tls

_SCRAPE_CATCH_UP = 2.0
_PEEK_BYTES = 64
_PEEK_AGAIN = Backoff(0.001, 0.05)
_SILENCE_SECONDS = 60.0
_TLS_HANDSHAKE = b"\x16"
_BUSY = b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n\r\nToo many requests wait. Try again.\n"


def _routes(service: Service) -> list[Route]:
    def metrics(request: Request) -> Response:
        service.catch_up(_SCRAPE_CATCH_UP)
        body, content_type = service.metrics.scrape(request.headers.get("accept", ""))
        return Response(body, headers={"Content-Type": content_type})

    def history(request: Request) -> Response:
        given, query = request.headers.get("authorization", "").encode("latin-1"), request.query_params
        if not hmac.compare_digest(given, f"Bearer {service.config.token}".encode()):
            return PlainTextResponse("The token is wrong or missing.\n", 401)
        if request.scope["path"].endswith("catch-up"):
            return PlainTextResponse("stored" if service.catch_up(CATCH_UP_SECONDS) else "behind")
        try:
            data = sharing.read(service, query["name"], int(query["start"]), int(query["end"]))
        except (KeyError, ValueError):
            return PlainTextResponse("Give name, start and end.\n", 400)
        except FileNotFoundError:
            return PlainTextResponse("The store has no such file.\n", 404)
        return Response(data, media_type="application/octet-stream")

    def active(request: Request) -> Response:
        if leadership.is_active(service.folder, service.config.head):
            return PlainTextResponse("ok\n")
        return PlainTextResponse("This head is not sure that it holds the lease.\n", 503)

    return [
        Route("/healthz", lambda request: PlainTextResponse("ok\n")),
        Route("/healthz/active", active),
        Route("/metrics", metrics),
        Route("/api/history/read", history),
        Route("/api/history/catch-up", history),
        *(receiver.route() for receiver in service.receivers),
    ]


async def _path_of(connection: socket.socket) -> str | None:
    """The start of the first request's path, or `None` for TLS. Raises `OSError` if no request comes."""
    deadline, tries = time.monotonic() + _SILENCE_SECONDS, 0
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            start = connection.recv(_PEEK_BYTES, socket.MSG_PEEK)
            if not start:
                break
            if start.startswith(_TLS_HANDSHAKE):
                return None
            if b"\n" in start or len(start) == _PEEK_BYTES:
                return start.decode("latin-1").partition(" ")[2].partition(" ")[0].partition("?")[0]
        await asyncio.sleep(_PEEK_AGAIN.delay(tries := tries + 1))
    raise ConnectionError("the client sent no request")


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def _decrypt(connection: socket.socket, inside: socket.socket, context: ssl.SSLContext) -> None:
    """Carry what a TLS connection holds to and from another socket, until either end closes."""
    loop, outer = asyncio.get_running_loop(), asyncio.StreamReader()
    with inside:
        protocol = asyncio.StreamReaderProtocol(outer)
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, connection.dup(), ssl=context)
        to_client = asyncio.StreamWriter(transport, protocol, outer, loop)
        inner, to_server = await asyncio.open_connection(sock=inside.dup())
    await asyncio.gather(_copy(outer, to_server), _copy(inner, to_client))


async def serve(service: Service, listener: socket.socket) -> None:
    """Serve until the process ends."""
    config, routes = service.config, _routes(service)
    to_self, own = socket.socketpair()
    to_dashboard = to_self if config.handover_fd is None else socket.socket(fileno=config.handover_fd)
    for sock in (listener, to_self, to_dashboard):
        sock.setblocking(False)

    context = tls.for_browsers(files) if (files := tls.files()) else None

    async def direct(connection: socket.socket, context: ssl.SSLContext | None) -> None:
        with connection, contextlib.suppress(OSError):
            if (path := await _path_of(connection)) is None:
                if context:
                    inside, plain = socket.socketpair()
                    plain.setblocking(False)
                    tasks.create_task(direct(plain, None))
                    await _decrypt(connection, inside, context)
                return
            is_own = any(route.path_regex.match(path) for route in routes)
            if not is_own:
                daemon.tell_supervisor(config, "wanted", "dashboard")
            try:
                handover.hand_over(connection, to_self if is_own else to_dashboard)
            except BlockingIOError:
                connection.recv(1 << 16)  # Closing with the request unread would discard the answer.
                connection.send(_BUSY)

    async with asyncio.TaskGroup() as tasks:
        server = handover.server(Lingering(Router(routes)))
        tasks.create_task(server.serve([handover.Listener(fileno=own.detach())]))
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                tasks.create_task(direct(connection, context))
            except OSError:  # There is no descriptor to spare, or the client has already gone.
                await asyncio.sleep(_PEEK_AGAIN.longest)

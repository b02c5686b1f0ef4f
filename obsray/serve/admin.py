"""How the dashboard reaches the controller. Its process is no driver, so it cannot call an actor.

One JSON line each way, on a loopback port. The port and its secret are in the cluster's key-value store,
which only holders of the cluster's token can read.
"""

import asyncio
import hmac
import secrets
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from obsray.wire.ports import Ports

TIMEOUT_S = 30.0


class Address(msgspec.Struct):
    """Where the controller listens for the dashboard, and the secret that it asks for."""

    port: int
    secret: str


class Request(msgspec.Struct):
    """To scale a deployment or, without one, for Serve's status."""

    application: str = ""
    deployment: str = ""
    replicas: int = 0
    secret: str = ""


async def listen(
    answer: Callable[[Request], tuple[int, Any]], ports: Ports
) -> tuple[asyncio.Server, Address]:
    secret = secrets.token_hex(16)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                request = msgspec.json.decode(await reader.readline(), type=Request)
                if hmac.compare_digest(request.secret.encode(), secret.encode()):
                    writer.write(msgspec.json.encode(answer(request)) + b"\n")
                    await writer.drain()
        except (OSError, ValueError, msgspec.DecodeError):
            pass
        finally:
            writer.close()

    server = await asyncio.start_server(serve, sock=ports.listen("127.0.0.1"))
    return server, Address(server.sockets[0].getsockname()[1], secret)


def ask(stored: bytes, request: Request) -> tuple[int, Any]:
    """An HTTP status and its body. Raises `OSError` if no controller answers."""
    address = msgspec.json.decode(stored, type=Address)
    with socket.create_connection(("127.0.0.1", address.port), TIMEOUT_S) as connection:
        connection.sendall(
            msgspec.json.encode(msgspec.structs.replace(request, secret=address.secret)) + b"\n"
        )
        with connection.makefile("rb") as reader:
            try:
                return msgspec.json.decode(reader.readline(), type=tuple[int, Any])
            except msgspec.DecodeError:
                raise ConnectionError("the controller did not answer") from None

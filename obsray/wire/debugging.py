"""The socket between a task at a breakpoint and `obsray debug`.

After the usual handshake, the task sends text and ends it with `PROMPT` when it wants a line. The client answers
with one line.
"""

import socket

from obsray.wire import tls
from obsray.wire.auth import AuthError, Handshake

PROMPT = "\0"
_HANDSHAKE_SECONDS = 10.0


def authenticated(
    sock: socket.socket, token: str, breakpoint_id: str, host: str | None = None
) -> socket.socket:
    """The client gives the `host` that it called. Raises `OSError` or `ValueError`, and closes the socket then."""
    try:
        sock.settimeout(_HANDSHAKE_SECONDS)
        if files := tls.files():
            context = tls.context(files, host is None)
            sock = context.wrap_socket(sock, server_side=host is None, server_hostname=host)
        handshake = Handshake(token, breakpoint_id, None if host is None else 0)
        sock.sendall(handshake.opening())
        while not handshake.done:
            # A byte at a time, so that nothing which follows the handshake is taken.
            if not (data := sock.recv(1)):
                raise AuthError("the peer hung up")
            sock.sendall(handshake.feed(data))
    except BaseException:
        sock.close()
        raise
    sock.settimeout(None)
    return sock

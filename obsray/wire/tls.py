"""Mutual TLS between nodes, from three settings."""

import contextlib
import functools
import os
from typing import TYPE_CHECKING

from obsray.base import settings

if TYPE_CHECKING:
    import ssl


def files() -> tuple[str, str, str] | None:
    """The authority, certificate and key, or `None` if TLS is off."""
    wanted = (settings.TLS_CA, settings.TLS_CERT, settings.TLS_KEY)
    ca, cert, key = (setting.get() for setting in wanted)
    if not (ca or cert or key):
        return None
    for setting in wanted:
        if not setting.get():
            raise settings.SettingError(f"TLS needs {setting.variable} too")
        if not os.path.isfile(setting.get()):
            raise settings.SettingError(f"{setting.variable}: {setting.get()} is not a file")
    return ca, cert, key


@functools.cache
def context(chosen: tuple[str, str, str], server: bool) -> "ssl.SSLContext":
    import ssl

    ca, cert, key = chosen
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_verify_locations(ca)
    made.load_cert_chain(cert, key)
    return made


def for_browsers(chosen: tuple[str, str, str]) -> "ssl.SSLContext":
    """An HTTPS server's. It asks for no certificate, since a browser has none; the token guards what it serves."""
    import ssl

    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    made.load_cert_chain(*chosen[1:])
    return made


class Layer:
    """TLS over bytes in memory, for a socket that an event loop reads."""

    def __init__(self, chosen: tuple[str, str, str], server_host: str | None) -> None:
        import ssl

        self._want_read = ssl.SSLWantReadError
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        server = server_host is None
        self._tls = context(chosen, server).wrap_bio(self._incoming, self._outgoing, server, server_host)
        self._unsent = b""

    def wrap(self, plain: bytes) -> bytes:
        """What to send for `plain`, with whatever the protocol itself has to say."""
        self._unsent += plain
        with contextlib.suppress(self._want_read):
            self._tls.do_handshake()
            if self._unsent:
                self._tls.write(self._unsent)
                self._unsent = b""
        return self._outgoing.read()

    def unwrap(self, wire: bytes) -> bytes:
        self._incoming.write(wire)
        pieces = []
        with contextlib.suppress(self._want_read):
            while piece := self._tls.read(1 << 16):
                pieces.append(piece)
        return b"".join(pieces)

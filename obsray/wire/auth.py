"""Both ends of a framed socket prove that they have the token, without sending it. No I/O.

    client: MAGIC, channel, nonce      server: nonce, proof      client: proof

Each proof also covers the name of the process that was called, so that another process which has
since been given the same port is not mistaken for it.
"""

import hmac
import os

MAGIC = b"obsray\x00\x01"
NO_ROOM = b"obsray: no descriptor left"
"""What a server says in place of its nonce, before it hangs up."""
_NONCE, _PROOF = 16, 32


class AuthError(ValueError):
    """The peer does not have the token, or is not the process that was called."""


class NoRoom(ValueError):
    """The peer has no file descriptor left for this connection."""


class Handshake:
    """One end. `channel` is given by the client, and learnt by the server."""

    def __init__(self, token: str, name: str, channel: int | None = None) -> None:
        self.channel = channel
        self.done = False
        self.rest = b""
        """Bytes that followed the handshake."""
        self._key = token.encode()
        self._name = name.encode()
        self._client = channel is not None
        self._nonce = os.urandom(_NONCE)
        self._nonces = b""

    def opening(self) -> bytes:
        return b"" if self.channel is None else MAGIC + bytes([self.channel]) + self._nonce

    def feed(self, data: bytes) -> bytes:
        """Take the peer's bytes, and return what to send."""
        self.rest += data
        if self._client:
            if self.rest == NO_ROOM:
                raise NoRoom(
                    "that process has as many files and sockets open as its hard limit allows (ulimit -Hn)"
                )
            if (reply := self._take(_NONCE + _PROOF)) is None:
                return b""
            self._nonces = self._nonce + reply[:_NONCE]
            self._check(b"server", reply[_NONCE:])
            return self._proof(b"client")
        if self._nonces:
            if (proof := self._take(_PROOF)) is not None:
                self._check(b"client", proof)
            return b""
        if not MAGIC.startswith(self.rest[: len(MAGIC)]):
            raise AuthError("the peer does not speak obsray's protocol")
        if (hello := self._take(len(MAGIC) + 1 + _NONCE)) is None:
            return b""
        self.channel, self._nonces = hello[len(MAGIC)], hello[-_NONCE:] + self._nonce
        return self._nonce + self._proof(b"server") + self.feed(b"")

    def _take(self, count: int) -> bytes | None:
        if len(self.rest) < count:
            return None
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def _proof(self, side: bytes) -> bytes:
        return hmac.digest(self._key, side + self._nonces + self._name, "sha256")

    def _check(self, side: bytes, proof: bytes) -> None:
        if not hmac.compare_digest(proof, self._proof(side)):
            raise AuthError("the peer has another token, or is another process")
        self.done = True

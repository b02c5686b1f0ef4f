"""Joining two sockets, so that each one's peer seems to speak to the other's."""

import socket
from functools import partial

from obsray.base import system
from obsray.wire.loop import READ, WRITE, Loop

_PIECE_BYTES = 256 << 10


class Splice:
    """Copies both ways until either side ends, and reads no faster than it can write. It belongs to its loop."""

    def __init__(self, loop: Loop, one: socket.socket, other: socket.socket) -> None:
        self._loop = loop
        self._other = {one: other, other: one}
        self._unsent = dict.fromkeys(self._other, b"")
        self._watched = dict.fromkeys(self._other, 0)
        self._watch()

    def _watch(self) -> None:
        for sock, other in self._other.items():
            events = (0 if self._unsent[other] else READ) | (WRITE if self._unsent[sock] else 0)
            if events != self._watched[sock]:
                self._watched[sock] = events
                self._loop.unwatch(sock.fileno())
                if events:
                    self._loop.watch(sock.fileno(), partial(self._on_event, sock), events)

    def _on_event(self, sock: socket.socket, mask: int) -> None:
        other = self._other[sock]
        try:
            if self._unsent[sock]:
                self._write(sock)
            if mask != WRITE and not self._unsent[other]:
                if not (data := sock.recv(_PIECE_BYTES)):
                    raise ConnectionResetError
                self._unsent[other] = data
                self._write(other)
        except BlockingIOError:
            pass
        except OSError:
            for each in self._other:
                self._loop.unwatch(each.fileno())
                each.close()
            return
        self._watch()

    def _write(self, sock: socket.socket) -> None:
        data = self._unsent[sock]
        try:
            self._unsent[sock] = data[sock.send(data, system.SEND_FLAGS) :]
        except BlockingIOError:
            return

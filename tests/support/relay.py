"""A network between a client and a port, which a test can break."""

import contextlib
import socket
import threading

from obsray.wire.endpoint import split_host


class Relay:
    """`mode` is "open", "closed" (connections are reset) or "silent" (they swallow whatever is sent)."""

    def __init__(self, target):
        self.mode, self._changing = "open", threading.Lock()
        self._target, self._sockets, self._swallowed = split_host(target), [], set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def set(self, mode):
        """A connection that has been silent stays so, as behind a router that has forgotten it."""
        with self._changing:
            self.mode = mode
            if mode == "silent":
                self._swallowed.update(self._sockets)
            elif mode == "closed":
                while self._sockets:
                    _end(self._sockets.pop())

    def close(self):
        self.set("closed")
        _end(self._listener)

    def _accept(self):
        with contextlib.suppress(OSError), self._listener:
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1], daemon=True).start()

    def _carry(self, outer):
        """Only this thread closes the two sockets, so no other can use a descriptor that has been given out again."""
        with contextlib.suppress(OSError), outer, contextlib.ExitStack() as stack:
            with self._changing:
                if self.mode == "closed":
                    return
                inner = stack.enter_context(socket.create_connection(self._target))
                self._sockets += outer, inner
                if self.mode == "silent":
                    self._swallowed.update((outer, inner))
            for sock in (outer, inner):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (back := threading.Thread(target=self._copy, args=(inner, outer), daemon=True)).start()
            self._copy(outer, inner)
            back.join()

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._swallowed:
                    target.sendall(data)
        if source not in self._swallowed:
            _end(target)


def _end(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)

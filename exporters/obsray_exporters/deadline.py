"""A limit on the whole of an HTTP request. urllib3's starts again with each byte that arrives."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from typing import Any


class Deadline:
    """Cuts a request's connection when its time is up. For one request at a time."""

    def __init__(self) -> None:
        self._connection: Any = None
        self._answering: socket.socket | None = None
        self._passed = False

    def watch(self, manager: Any) -> None:
        """Apply to the connections that a urllib3 `PoolManager` makes from now on."""
        manager.pool_classes_by_scheme = {
            scheme: type(pool.__name__, (pool,), {"ConnectionCls": self._watched(pool.ConnectionCls)})
            for scheme, pool in manager.pool_classes_by_scheme.items()
        }

    def _watched(self, base: Any) -> type:
        deadline = self

        class Connection(base):  # type: ignore[misc]
            def connect(self) -> None:
                deadline._connection = self
                super().connect()

            def request(self, *args: Any, **kwargs: Any) -> None:
                deadline._connection = self
                super().request(*args, **kwargs)

            def getresponse(self) -> Any:
                # A reply that will close the connection takes the socket away from it.
                deadline._answering = self.sock
                if deadline._passed:
                    raise TimeoutError
                return super().getresponse()

        return Connection

    @contextlib.contextmanager
    def after(self, seconds: float | None) -> Iterator[None]:
        """Raises `TimeoutError` if the block took longer, even if a reply that was cut looks whole."""
        self._connection, self._answering, self._passed = None, None, False
        timer = threading.Timer(min(seconds or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX), self._cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if self._passed:
                raise TimeoutError(f"no whole answer in {seconds:g} s")

    def _cut(self) -> None:
        self._passed = True
        if (sock := self._answering or getattr(self._connection, "sock", None)) is not None:
            # Through a copy of the descriptor, since a TLS socket must not be touched from two threads.
            with contextlib.suppress(OSError), socket.socket(fileno=socket.dup(sock.fileno())) as copy:
                copy.shutdown(socket.SHUT_RDWR)

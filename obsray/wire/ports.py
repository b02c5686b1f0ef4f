"""Opening a port of a node: one of its range, or any if it has none."""

import errno
import itertools
import os
import socket

import msgspec

_LOWEST, _HIGHEST = 1024, 65535


class NoFreePort(OSError):
    """Every port of the node's range is taken."""

    def __str__(self) -> str:
        return str(self.strerror)


def tcp_socket(host: str) -> socket.socket:
    # asyncio turns off Nagle's algorithm only for sockets that name their protocol.
    return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)


class Ports(msgspec.Struct, frozen=True):
    """The ports that a node's processes may open. The default leaves the choice to the kernel."""

    first: int = 0
    last: int = 0
    kept: tuple[int, ...] = ()
    """The head's daemons', which must stay free while one of them restarts."""

    @classmethod
    def between(cls, first: int | None, last: int | None) -> "Ports":
        """From `min_worker_port` and `max_worker_port`, of which either or both may be missing or 0."""
        for name, port in (("min_worker_port", first), ("max_worker_port", last)):
            if port not in (None, 0) and not (type(port) is int and _LOWEST <= port <= _HIGHEST):
                raise ValueError(f"{name} must be a port from {_LOWEST} to {_HIGHEST}, not {port!r}")
        if first and last and first > last:
            raise ValueError(f"min_worker_port ({first}) is above max_worker_port ({last})")
        return cls(first or _LOWEST, last or _HIGHEST) if first or last else cls()

    def used_up(self) -> str:
        return f"every port from {self.first} to {self.last} (--min-worker-port, --max-worker-port) is in use"

    def listen(self, host: str, backlog: int = 128) -> socket.socket:
        """Raises `NoFreePort` if the range is used up."""
        if not self.first:
            return listen_at(host, 0, backlog, take_over=False)
        # Processes that start together would otherwise all try the same ports, in the same order.
        start = self.first + int.from_bytes(os.urandom(4)) % (self.last - self.first + 1)
        # A port on which only closed connections linger is usable, but so seems one that someone has reserved.
        for take_over in (False, True):
            for port in itertools.chain(range(start, self.last + 1), range(self.first, start)):
                if port not in self.kept:
                    try:
                        return listen_at(host, port, backlog, take_over)
                    except OSError as error:
                        if error.errno != errno.EADDRINUSE:
                            raise
        raise NoFreePort(errno.EADDRINUSE, self.used_up())

    def reserve(self, host: str) -> socket.socket:
        """A port that is held and refuses connections, for a server that opens its own socket."""
        if not self.first:
            return _bind(host, 0, take_over=True)
        sock = self.listen(host)
        sock.shutdown(socket.SHUT_RD)
        return sock

    def any_free(self, host: str) -> bool:
        try:
            self.listen(host).close()
        except OSError:
            return False
        return True


def _bind(host: str, port: int, take_over: bool) -> socket.socket:
    sock = tcp_socket(host)
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, take_over)
        sock.bind((host.encode(), port))
    except OSError:
        sock.close()
        raise
    return sock


def listen_at(host: str, port: int, backlog: int, take_over: bool = True) -> socket.socket:
    sock = _bind(host, port, take_over)
    try:
        # Its connections inherit this, and so do not keep the port from the next process while they linger.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.listen(backlog)
    except OSError:
        sock.close()
        raise
    return sock

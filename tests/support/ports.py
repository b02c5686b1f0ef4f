"""Ports for servers that must be told theirs before they start.

The kernel may give a port of its own range to any connection meanwhile, so these lie below it, and above those of
Ray's workers. Each of pytest's workers goes round a block of its own.
"""

import contextlib
import itertools
import os
import random
import socket

_LOWEST, _BLOCKS, _BLOCK = 20_000, 8, 1500
_own = _LOWEST + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % _BLOCKS * _BLOCK
_turns = itertools.count(random.SystemRandom().randrange(_BLOCK))


def _is_free(port):
    with contextlib.suppress(OSError), socket.socket() as sock:
        sock.bind(("", port))  # Fails if it is taken on any address.
        return True
    return False


def free_ports(count):
    """The first of so many unused ports in a row."""
    for _ in range(_BLOCK):
        ports = [_own + next(_turns) % _BLOCK for _ in range(count)]
        if ports == sorted(ports) and all(map(_is_free, ports)):
            return ports[0]
    raise AssertionError(f"no {count} ports in a row are free from {_own} on")


def free_port():
    return free_ports(1)

"""Ranges of ports for nodes."""

import random

import psutil


def free_ports(count):
    """The first of so many unused ports in a row, below those that the kernel hands out."""
    taken = {each.laddr.port for each in psutil.net_connections("tcp")}
    while True:
        first = random.SystemRandom().randrange(10_000, 30_000)
        if taken.isdisjoint(range(first, first + count)):
            return first

"""Collectives that need no framework. Every worker must make the same calls in the same order."""

from typing import TypeVar

from obsray.train import session

T = TypeVar("T")


def barrier() -> None:
    session.require("collective.barrier").collective("barrier")


def broadcast_from_rank_zero(data: T) -> T:
    """Every rank gets the value that rank 0 gave."""
    current = session.require("collective.broadcast_from_rank_zero")
    result: T = current.collective("broadcast_from_rank_zero", None if current.context.world_rank else data)
    return result

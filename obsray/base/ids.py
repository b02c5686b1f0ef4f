"""Ids are lower-case hex strings everywhere. None comes from the global `random`, which users seed."""

import itertools
import os

TASK_ID_LENGTH = 32

# 2**128 divided by the golden ratio. Its multiples spread evenly, so short prefixes of ids differ.
_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835
_MASK_128 = (1 << 128) - 1
_MASK_64 = (1 << 64) - 1


def random_id(size: int = 8) -> str:
    """Eight bytes name a node, a worker or a journal's writer; four a job; sixteen an actor or a group."""
    return os.urandom(size).hex()


class TaskIds:
    """One owner's task ids: a multiplicative hash of the owner's seed and a counter."""

    def __init__(self) -> None:
        self._values = itertools.count(int.from_bytes(os.urandom(16)), _STRIDE)

    def next(self) -> str:
        return (next(self._values) & _MASK_128).to_bytes(16).hex()


def object_id(task_id: str, index: int) -> str:
    return f"{task_id}{index:08x}"


def stored_name(object_id: str, run: int) -> str:
    """What the stores call the value that one run of a task gave to an object."""
    return f"{object_id}-{run}" if run else object_id


def object_of(stored_name: str) -> str:
    return stored_name.partition("-")[0]


def parts_of(stored_name: str) -> tuple[str, int, int]:
    """The task, the result's index and the run."""
    object_id, _, run = stored_name.partition("-")
    return maker_of(object_id), int(object_id[TASK_ID_LENGTH:], 16), int(run or 0)


def maker_of(object_id: str) -> str:
    """The task that returns this object. For a `put`, no task has this id."""
    return object_id[:TASK_ID_LENGTH]


def span_id(task_id: str, attempt: int) -> str:
    """The span of one attempt, which anyone who knows the task can name."""
    if not attempt:
        return task_id[16:]
    return ((int(task_id[16:], 16) + attempt * (_STRIDE >> 64)) & _MASK_64).to_bytes(8).hex()


def short(entity_id: str) -> str:
    return entity_id[:8]

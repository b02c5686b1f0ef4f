"""Stored stacks, and the form in which people read them."""

from collections.abc import Sequence

from obsray.history.readers.stacks import Stack
from obsray.telemetry.profiling.frames import OWN, PACKAGE, PYTHON, USER
from obsray.telemetry.records import Frame

RUNTIME = Frame("(obsray)", "", 0, 0, OWN)
"""Stands for a stack that has only obsray's frames: fetching arguments, storing results, and the like."""
MISSING = Frame("(stack not stored)", "", 0, 0, OWN)

_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


def folded(stack: Sequence[Frame]) -> Stack:
    """Without obsray's frames, those of Python's that only serve them, and asyncio's at the end.

    A comprehension counts as a line of the function that it stands in.
    """
    kept: list[Frame] = []
    in_runtime = True
    for frame in stack:
        if frame.origin != PYTHON:
            in_runtime = frame.origin == OWN
        if in_runtime:
            continue
        if frame.function in _COMPREHENSIONS and kept and kept[-1].file == frame.file:
            continue
        kept.append(frame)
    while kept and kept[-1].origin == PYTHON and kept[-1].file.startswith("asyncio/"):
        kept.pop()
    return tuple(kept) or (RUNTIME if stack else MISSING,)


def ends_in_obsray(stack: Sequence[Frame]) -> bool:
    return next((frame.origin for frame in reversed(stack) if frame.origin != PYTHON), None) == OWN


def users_frame(stack: Stack) -> Frame:
    """Of a folded stack, the innermost frame that the user wrote; failing that, the innermost of a package."""
    for origin in (USER, PACKAGE):
        for frame in reversed(stack):
            if frame.origin == origin:
                return frame
    return stack[-1]


def describe(frame: Frame) -> str:
    """`normalise` (etl.py:41)"""
    if not frame.file:
        return "obsray's own code" if frame == RUNTIME else "a stack that is no longer stored"
    return f"`{frame.function}` ({frame.file.rpartition('/')[2]}:{frame.line})"

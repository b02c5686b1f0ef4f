"""Frames as they are stored: whose code each one is, and the id of a whole stack."""

import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Iterable
from types import AsyncGeneratorType, FrameType, FunctionType, GeneratorType, MethodType

import msgspec

from obsray.telemetry.records import Frame

USER, PACKAGE, PYTHON, OWN = "user", "package", "python", "obsray"

_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@functools.lru_cache(4096)
def origin_of(file: str) -> tuple[str, str]:
    """The file as it is stored, and whose it is. Installed files lose the part that differs between machines."""
    if file.startswith(_OWN_FOLDER):
        return f"obsray/{file.removeprefix(_OWN_FOLDER)}", OWN
    for folder in ("/site-packages/", "/dist-packages/"):
        if folder in file:
            return file.rpartition(folder)[2], PACKAGE
    if file.startswith((_STANDARD_LIBRARY, "<frozen ")):
        return file.removeprefix(_STANDARD_LIBRARY), PYTHON
    return file, USER


def stored(raw: Iterable[tuple[str, str, int | None, int]]) -> list[Frame]:
    """From the innermost frame first to the outermost first."""
    frames = []
    for function, file, line, first_line in raw:
        file, origin = origin_of(file)
        frames.append(Frame(storable(function), storable(file), line or first_line, first_line, origin))
    return frames[::-1]


def from_program_start(frames: list[Frame]) -> list[Frame]:
    """A worker's main thread, less the `python -c` that started it, which would look like the user's code."""
    return frames[1:] if frames and frames[0].file == "<string>" else frames


def stack_id(frames: list[Frame]) -> int:
    """The same in every process. It fits a signed 64-bit column."""
    return int.from_bytes(hashlib.blake2b(msgspec.msgpack.encode(frames), digest_size=8).digest()) >> 1


def place_of(maker: object) -> str | None:
    """`file:line` of a function, or of the `yield` at which a generator stands."""
    if isinstance(maker, GeneratorType | AsyncGeneratorType):
        frame = maker.gi_frame if isinstance(maker, GeneratorType) else maker.ag_frame
        return frame and storable(f"{origin_of(frame.f_code.co_filename)[0]}:{frame.f_lineno}")
    if not isinstance(maker, FunctionType | MethodType):
        return None
    code = getattr(inspect.unwrap(maker), "__code__", None)
    return code and storable(f"{origin_of(code.co_filename)[0]}:{code.co_firstlineno}")


def call_site() -> str | None:
    """`file:line` of the innermost code on this thread that is neither obsray's nor Python's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file, origin = origin_of(frame.f_code.co_filename)
        if origin in (USER, PACKAGE):
            return storable(f"{file}:{frame.f_lineno}")
        if file.startswith("obsray/runtime/executor/"):
            break
        frame = frame.f_back
    return None


def storable(name: str) -> str:
    return name[:500].encode(errors="backslashreplace").decode()

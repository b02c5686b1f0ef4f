"""Messages on a byte stream: each is its length in four bytes, then MessagePack."""

import struct
from collections.abc import Callable

import msgspec

from obsray.wire.messages import Message, decode, encode

_LENGTH = struct.Struct("<I")
_pack, _unpack = _LENGTH.pack, _LENGTH.unpack_from


class FrameError(ValueError):
    """The stream cannot be read any further."""


def frame(message: Message) -> bytes:
    body = encode(message)
    return _pack(len(body)) + body


def only_message(data: bytes) -> Message | None:
    """`None` unless `data` is exactly one frame that can be read."""
    if len(data) < 4 or _unpack(data)[0] != len(data) - 4:
        return None
    try:
        message: Message = decode(data[4:])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return message


def too_large(data: bytes, limit: int, what: str) -> str | None:
    """Why a reader with this limit would refuse the frame, and with it the whole connection."""
    if len(data) - _LENGTH.size <= limit:
        return None
    return f"{what} takes {len(data)} bytes, and OBSRAY_MAX_FRAME allows {limit}"


class FrameReader:
    """Cuts one connection's bytes into messages. Only the thread that reads the connection touches it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pieces: list[bytes] = []
        self._missing = 0

    @property
    def between_frames(self) -> bool:
        return not self._pieces

    def feed(self, data: bytes) -> list[Message]:
        """The messages that `data` completes."""
        if self._pieces:
            self._pieces.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data = b"".join(self._pieces)
            self._pieces = []
        found = []
        view, offset, size = memoryview(data), 0, len(data)
        while offset < size:
            end = offset + 4
            if end <= size:
                length = _unpack(data, offset)[0]
                if length > self._limit:
                    raise FrameError(f"a frame of {length} bytes is over OBSRAY_MAX_FRAME ({self._limit})")
                end += length
            if end > size:
                self._pieces, self._missing = [data[offset:]], end - size
                break
            try:
                found.append(decode(view[offset + 4 : end]))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise FrameError(f"a frame is not a message: {error}") from None
            offset = end
        return found


class Unframed:
    """Stands in for a `FrameReader` on a connection that brings bare bytes."""

    between_frames = False

    def __init__(self, take: Callable[[bytes], object]) -> None:
        self._take = take

    def feed(self, data: bytes) -> list[Message]:
        self._take(data)
        return []

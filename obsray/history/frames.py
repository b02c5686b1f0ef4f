"""Finding records in the bytes of a journal's segment, which may be cut short or damaged."""

import contextlib
import re
import struct
from zlib import crc32

from obsray.telemetry.journal import FRAME

# A record is a MessagePack array whose first item is a small tag.
_RECORD_START = re.compile(rb"(?=[\x92-\x9f][\x00-\x0f]|\xdc\x00.[\x00-\x0f])", re.DOTALL)
_TIME = re.compile(rb"(?:[\x92-\x9f]|\xdc..).\xcf(.{8})", re.DOTALL)


def whole_records(data: bytes) -> tuple[list[bytes], int]:
    """The payloads up to the first that is absent, unfinished or damaged, and the bytes that they take."""
    payloads: list[bytes] = []
    keep, unpack, header = payloads.append, FRAME.unpack_from, FRAME.size
    offset = 0
    with contextlib.suppress(struct.error):
        while True:
            length, checksum = unpack(data, offset)
            start = offset + header
            payload = data[start : (end := start + length)]
            if crc32(payload) != checksum or not payload:
                break
            keep(payload)
            offset = end
    if offset > len(data):  # A length that overshoots, on the last bytes that there are.
        offset = len(data) - len(payloads.pop()) - header
    return payloads, offset


def next_record(data: bytes) -> int | None:
    """Where the first whole record after the start of `data` is."""
    for match in _RECORD_START.finditer(data, FRAME.size + 1):
        start = match.start()
        length, checksum = FRAME.unpack_from(data, start - FRAME.size)
        if 0 < length <= len(data) - start and crc32(data[start : start + length]) == checksum:
            return start - FRAME.size
    return None


def count_damaged(data: bytes) -> int | None:
    """How many records these bytes were, if their lengths still add up."""
    offset = count = 0
    while offset + FRAME.size < len(data):
        length = FRAME.unpack_from(data, offset)[0]
        if not length:
            return None
        offset, count = offset + FRAME.size + length, count + 1
    return count if offset == len(data) else None


def time_of(payload: bytes) -> int:
    """Every record's time follows its tag. 0 if it is not there."""
    match = _TIME.match(payload)
    return int.from_bytes(match[1]) if match else 0


def is_blank(data: bytes) -> bool:
    return data == bytes(len(data))

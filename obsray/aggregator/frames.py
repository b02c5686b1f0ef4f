"""Finding records in the bytes of a journal's segment, which may be cut short or damaged."""

import re
from zlib import crc32

from obsray.telemetry.journal import FRAME

# A record is a MessagePack array whose first item is a small tag.
_RECORD_START = re.compile(rb"(?=[\x92-\x9f][\x00-\x0f]|\xdc\x00.[\x00-\x0f])", re.DOTALL)


def whole_records(data: bytes) -> tuple[list[bytes], int]:
    """The payloads up to the first that is absent, unfinished or damaged, and the bytes that they take."""
    payloads: list[bytes] = []
    keep, unpack, header = payloads.append, FRAME.unpack_from, FRAME.size
    offset, last = 0, len(data) - header
    while offset < last:
        length, checksum = unpack(data, offset)
        start = offset + header
        payload = data[start : start + length]
        if crc32(payload) != checksum or len(payload) != length or not length:
            break
        keep(payload)
        offset = start + length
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


def is_blank(data: bytes) -> bool:
    return data == bytes(len(data))

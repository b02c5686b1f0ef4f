"""Text files as chunks of UTF-8. Other encodings than Unicode cannot be told apart, and must be named."""

import codecs
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from obsray.data.exceptions import ReadError

MAX_CHUNK = 4 << 20
MAX_RECORD = 256 << 20

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as text",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as text",
    b"PAR1\x15": "a Parquet file. Use read_parquet, or set file_extensions",
    b"\x1f\x8b": "compressed. Set arrow_open_stream_args={'compression': 'gzip'}",
    b"\x28\xb5\x2f\xfd": "compressed. Set arrow_open_stream_args={'compression': 'zstd'}",
    b"\xfd7zXZ": "compressed with xz, which Arrow does not read. Unpack it",
}


def check_encoding(encoding: str | None) -> str | None:
    try:
        return encoding and codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is not an encoding that Python knows") from None


def _codec(head: bytes, encoding: str | None) -> str:
    """A byte order mark counts for more than the option, which may be meant for other files."""
    for start, what in _NOT_TEXT.items():
        if head.startswith(start):
            raise ReadError(f"it is {what}.")
    unicode = json.detect_encoding(head)
    return unicode if encoding is None or unicode in ("utf-8-sig", "utf-16", "utf-32") else encoding


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    for block in blocks:
        # A final CR may be half of a CRLF.
        cut = (block.rfind(b"\n") + 1) or (block.rfind(b"\r", 0, -1) + 1)
        if cut:
            yield b"".join([*held, block[:cut]])
            held = []
        held.append(block[cut:])
        if len(held) > 1 and sum(map(len, held)) > 8 * MAX_RECORD:
            raise ReadError(f"it has a line of over {8 * MAX_RECORD >> 30} GiB.")
    if rest := b"".join(held):
        yield rest


def _blocks(head: bytes, stream: pa.NativeFile, size: int) -> Iterator[bytes]:
    while head:
        yield head
        head = stream.read(size)


def _transcoded(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in blocks:
            plain = encoding == "utf-8" and block.isascii() and not decoder.getstate()[0]
            data = block if plain else decoder.decode(block).encode()
            line += count_byte(data, b"\n")
            yield data
        yield decoder.decode(b"", final=True).encode()
    except UnicodeDecodeError as error:
        line += count_lines(error.object[: error.start].decode(encoding, "ignore").encode())
        raise ReadError(
            f"line {line} is not {encoding} ({error.reason}). Set encoding= to the file's, such as 'cp1252' "
            "(Western Windows), 'mac_roman', 'cp1251' or 'shift_jis'."
        ) from None


def line_chunks(stream: pa.NativeFile, encoding: str | None, size: int) -> Iterator[bytes]:
    """UTF-8 without a byte-order mark, in chunks that end where lines do."""
    size = max(64 << 10, min(size, MAX_CHUNK))
    head = stream.read(size)
    return _whole_lines(_transcoded(_blocks(head, stream, size), _codec(head, encoding)))


def count_byte(data: bytes, byte: bytes) -> int:
    """Several times quicker than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(byte)))


def count_lines(data: bytes) -> int:
    if b"\r" not in data:
        return count_byte(data, b"\n")
    return count_byte(data, b"\n") + count_byte(data, b"\r") - data.count(b"\r\n")


def refuse_code_fence(text: bytes) -> None:
    if text[:200].lstrip().startswith(b"```"):
        raise ReadError("line 1 is a Markdown code fence (```). Remove it, and the one at the end.")

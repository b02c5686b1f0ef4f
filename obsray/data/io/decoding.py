"""Text files as people save them, turned into chunks of UTF-8."""

import codecs
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from obsray.data.exceptions import ReadError

MAX_CHUNK = 4 << 20
MAX_RECORD = 256 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32"), (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"),
)  # fmt: skip
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as text",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as text",
    b"PAR1\x15": "a Parquet file. Use read_parquet, or set file_extensions",
    b"\x1f\x8b": "compressed. Set arrow_open_stream_args={'compression': 'gzip'}",
    b"\x28\xb5\x2f\xfd": "compressed. Set arrow_open_stream_args={'compression': 'zstd'}",
    b"\xfd7zXZ": "compressed with xz, which Arrow does not read. Unpack it",
}
_UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# Read as Windows-1252, other scripts give runs of accented letters, and symbols inside words.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f]{4}|[À-ÿ]{3}|(?<![A-Za-z])[À-ÿ]{2}(?![A-Za-z])|[ƒ‚†‡ˆ˜¤¦¨¬¯¸]"  # noqa: RUF001
    r"|[A-Za-zÀ-ÿ][¡¢£¥§©±²³¶¹¼½¾¿][A-Za-zÀ-ÿ]|[À-ÿ][¡¢£¥§©±¶¹¼½¾¿]|[¢£¥§©®±²³¶¹¼½¾][À-ÿ]"
)


def check_encoding(encoding: str | None) -> str | None:
    try:
        return encoding and codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is not an encoding that Python knows") from None


def _sniff(head: bytes, encoding: str | None) -> str | None:
    """`None` if the bytes must tell as they come: UTF-8, or else Windows-1252."""
    for start, what in _NOT_TEXT.items():
        if head.startswith(start):
            raise ReadError(f"it is {what}.")
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    if encoding is None:
        even, odd = head[0:4096:2].count(0), head[1:4096:2].count(0)
        if max(even, odd) > max(min(len(head), 4096) / 8, 4 * min(even, odd)):
            return "utf-16-le" if odd > even else "utf-16-be"
    return encoding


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
            text = decoder.decode(block)
            line += text.count("\n")
            yield text.encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        raise ReadError(
            f"line {line} is not {encoding} ({error.reason}). Set encoding= to the file's."
        ) from None


def _utf8_or_western(chunks: Iterator[bytes]) -> Iterator[bytes]:
    found: str | None = None
    line = 1
    for chunk in chunks:
        if not chunk.isascii():
            bad = _first_invalid(chunk)
            now = "utf-8" if bad is None else "cp1252"
            found = found or now
            if bad is not None or found != now:
                at = line + chunk.count(b"\n", 0, bad or 0)
                chunk = _western(chunk, at, mixed=found != now)
        line += count_byte(chunk, b"\n")
        yield chunk


def _first_invalid(chunk: bytes) -> int | None:
    try:
        chunk.decode()
    except UnicodeDecodeError as error:
        return error.start
    return None


def _western(chunk: bytes, line: int, mixed: bool) -> bytes:
    text = chunk.decode("cp1252", "replace")
    if mixed or _UTF8_SEQUENCE.search(chunk) or "\ufffd" in text or _NOT_WESTERN.search(text):
        raise ReadError(
            f"at line {line} it is neither plain UTF-8 nor plain Windows-1252. Set encoding= to the file's, "
            "such as 'cp1252', 'cp1251', 'gbk' or 'shift_jis'."
        )
    return text.encode()


def line_chunks(stream: pa.NativeFile, encoding: str | None, size: int) -> Iterator[bytes]:
    """UTF-8 without a byte-order mark, in chunks that end where lines do."""
    size = max(64 << 10, min(size, MAX_CHUNK))
    head = stream.read(size)
    encoding = _sniff(head, encoding)
    blocks = _blocks(head, stream, size)
    if encoding is None:
        return _utf8_or_western(_whole_lines(blocks))
    return _whole_lines(_transcoded(blocks, encoding))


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

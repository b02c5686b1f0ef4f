"""Reading the small text files that configure an environment or a cluster."""

import codecs
import contextlib
import io
import tokenize
from pathlib import Path

_MAX_BYTES = 4 << 20


def text(where: str, path: str | Path, *, may_declare: bool = False) -> str:
    """UTF-8, or UTF-16 with its mark, which is what PowerShell's `>` writes.

    With `may_declare`, also what a `# coding:` line names, as pip allows.
    """
    try:
        with open(Path(path).expanduser(), "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{where}: cannot read {path}: {error.strerror}") from None
    if len(raw) > _MAX_BYTES:
        raise ValueError(f"{where}: {path} is larger than {_MAX_BYTES >> 20} MiB")
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    if may_declare and encoding != "utf-16":
        with contextlib.suppress(SyntaxError):
            encoding = tokenize.detect_encoding(io.BytesIO(raw).readline)[0]
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{where}: {path}, line {line}, is not {error.encoding.upper()} text") from None

"""From a URL such as `s3://bucket/my runs/été` to a pyarrow file system and a path on it."""

import re
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

_PARTS = re.compile(r"(?P<root>[^/]*://[^/?]*)(?P<path>.*?)(?P<options>\?\w+=[^?]*)?", re.DOTALL)
_ENCODED = re.compile(r"(?:[\w/.~!$&'()*+,;=:@-]|%[0-9A-Fa-f]{2})*", re.ASCII)


def filesystem_of(uri: str) -> "tuple[FileSystem, str]":
    """A path that is percent-encoded throughout is decoded, and any other is taken as it is written.

    A final `?name=value&...` holds pyarrow's options. Raises `ValueError` if pyarrow has no such file system.
    """
    from pyarrow.fs import FileSystem

    parts = _PARTS.fullmatch(uri)
    if parts is None:
        raise ValueError(f"{uri!r} is not a URL such as s3://bucket/folder")
    path = parts["path"]
    if not _ENCODED.fullmatch(path) or "\ufffd" in unquote(path):
        path = quote(path)
    found: tuple[FileSystem, str] = FileSystem.from_uri(parts["root"] + path + (parts["options"] or ""))
    return found


def without_login(address: str) -> tuple[str, str]:
    """A URL or `host:port` without its `user:password@`, which no message may show; and that part."""
    scheme, mark, rest = address.partition("://") if "://" in address else ("", "", address)
    login, at, place = rest.partition("/")[0].rpartition("@")
    if not at:
        return address, ""
    return scheme + mark + place + rest[len(login + at + place) :], login if ":" in login else f"{login}:"

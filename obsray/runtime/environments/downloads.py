"""Fetching an archive that an environment names by URL."""

import base64
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any, BinaryIO

from obsray.base import uris
from obsray.telemetry.catalogue.runtime_env import PACKAGE_LIMIT

_SILENCE = 60.0


def local_path(uri: str) -> str:
    return urllib.parse.unquote(uri.removeprefix("file://"))


def download(uri: str, file: BinaryIO, check: Callable[[], None]) -> None:
    """`check` raises once the build should give up."""
    room = limit = PACKAGE_LIMIT.get()
    with _open(uri) as source:
        while chunk := source.read(1 << 18):
            check()
            if (room := room - len(chunk)) < 0:
                raise ValueError(f"it is larger than {limit:,} bytes ({PACKAGE_LIMIT.variable})")
            file.write(chunk)


def _open(uri: str) -> Any:
    parts = urllib.parse.urlsplit(uri)
    if parts.scheme == "file":
        return open(local_path(uri), "rb")
    if parts.scheme in ("s3", "gs"):
        filesystem, path = uris.filesystem_of(uri)
        return filesystem.open_input_file(path)
    path = urllib.parse.quote(parts.path, safe="/%~!$&'()*+,;=:@")
    request = urllib.request.Request(
        parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path).geturl()
    )
    if parts.username:
        secret = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(secret).decode()}")
    return urllib.request.urlopen(request, timeout=_SILENCE)

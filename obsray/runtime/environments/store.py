"""Packages in the cluster's key-value store: chunks first, then the manifest that makes them visible."""

import hashlib
from typing import BinaryIO

import msgspec

from obsray.telemetry.catalogue.runtime_env import PACKAGE_LIMIT
from obsray.wire.gcs_kv import GcsKeyValue

_CHUNK = 4 << 20


class Manifest(msgspec.Struct):
    """A stored package's checksum, size and number of chunks."""

    sha256: str
    size: int
    chunks: int
    format: int = 1


def _manifest_key(name: str) -> bytes:
    return f"runtime_env/package/{name}".encode()


def _chunk_key(sha256: str, index: int) -> bytes:
    return f"runtime_env/chunk/{sha256}/{index}".encode()


class PackageStore:
    """Uploads and downloads packages. Each method waits for the GCS, so no event loop may call it."""

    def __init__(self, kv: GcsKeyValue) -> None:
        self._kv = kv

    def has(self, name: str) -> bool:
        return self._kv.exists(_manifest_key(name))

    def put(self, name: str, file: BinaryIO) -> None:
        whole, size = hashlib.sha256(), 0
        while chunk := file.read(_CHUNK):
            whole.update(chunk)
            size += len(chunk)
        if size > (limit := PACKAGE_LIMIT.get()):
            raise ValueError(f"package {name} is larger than {limit:,} bytes ({PACKAGE_LIMIT.variable})")
        manifest = Manifest(whole.hexdigest(), size, -(-size // _CHUNK))
        file.seek(0)
        for index in range(manifest.chunks):
            self._kv.put(_chunk_key(manifest.sha256, index), file.read(_CHUNK))
        self._kv.put(_manifest_key(name), msgspec.json.encode(manifest))

    def manifest(self, name: str) -> Manifest:
        if (raw := self._kv.get(_manifest_key(name))) is None:
            raise ValueError(f"package {name} was never uploaded to this cluster")
        return msgspec.json.decode(raw, type=Manifest)

    def download(self, manifest: Manifest, file: BinaryIO) -> None:
        whole = hashlib.sha256()
        for index in range(manifest.chunks):
            chunk = self._kv.get(_chunk_key(manifest.sha256, index)) or b""
            whole.update(chunk)
            file.write(chunk)
        if whole.hexdigest() != manifest.sha256:
            raise ValueError("the package in the cluster does not match its checksum")

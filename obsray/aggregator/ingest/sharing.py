"""What a reader in another process may have: the files of the last commit, the audit and the metrics."""

import msgspec

from obsray.aggregator.ingest.service import Service
from obsray.history.readers.audit import audit
from obsray.history.store import manifest

PIECE_BYTES = 2 << 20


def read(service: Service, name: str, start: int, end: int) -> bytes:
    """All but the files change from one call to the next, so they always come whole."""
    snapshot = service.snapshot()
    if name == manifest.NAME:
        return msgspec.json.encode(msgspec.structs.replace(snapshot.manifest, states={}))
    if name == "audit":
        return msgspec.json.encode(audit(service.folder, snapshot))
    if name == "head":
        return msgspec.json.encode(service.config.head)
    if name == "metrics":
        return service.metrics.otlp()
    if name not in snapshot.manifest.files() or not 0 <= start <= end < 2**62:
        raise FileNotFoundError(name)
    return snapshot.files.read(name, start, min(end, start + PIECE_BYTES))

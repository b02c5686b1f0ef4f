"""What a reader on another machine may have: the files of the last commit, and the audit."""

import msgspec

from obsray.aggregator.component import Context
from obsray.history.store import manifest

PIECE_BYTES = 2 << 20
AUDIT = "audit"


def read(context: Context, name: str, start: int, end: int) -> bytes:
    """A manifest and an audit change from one call to the next, so they always come whole."""
    snapshot = context.snapshot()
    if name == manifest.NAME:
        return msgspec.json.encode(msgspec.structs.replace(snapshot.manifest, components={}))
    if name == AUDIT:
        from obsray.history.readers.audit import audit

        return msgspec.json.encode(audit(context.folder, snapshot))
    if name not in snapshot.manifest.files() or not 0 <= start <= end < 2**62:
        raise FileNotFoundError(name)
    return snapshot.files.read(name, start, min(end, start + PIECE_BYTES))

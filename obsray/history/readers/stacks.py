"""Finding the stacks that samples name."""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from obsray.history.store.selection import Selection, Test
from obsray.history.store.snapshot import Snapshot
from obsray.telemetry.records import Frame

Stack = tuple[Frame, ...]
"""The outermost frame comes first."""

_decode = msgspec.json.Decoder(Stack).decode


def load_stacks(snapshot: Snapshot, stack_ids: pa.Array | pa.ChunkedArray) -> dict[int, Stack]:
    """One that has expired or was lost is left out."""
    wanted = pc.unique(stack_ids)
    among = Selection(tests=[Test(["stack_id"], lambda rows: pc.is_in(rows["stack_id"], wanted))])
    found: dict[int, Stack] = {}
    for rows in snapshot.scan("stacks", among, ["stack_id", "frames"], reverse=True) if len(wanted) else ():
        for stack_id, text in zip(rows["stack_id"].to_pylist(), rows["frames"].to_pylist(), strict=True):
            if stack_id not in found:
                found[stack_id] = _decode(text)
        if len(found) == len(wanted):
            break
    return found

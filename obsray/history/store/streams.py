"""An open segment's bytes: an Arrow IPC stream of batches."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from obsray.history.store import schema
from obsray.history.store.files import Bytes

_PACKED_BYTES = 1 << 20


def decode(table: str, data: Bytes) -> list[pa.RecordBatch]:
    """The batches point into `data`, which may begin at any of them."""
    messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(data))
    return [pa.ipc.read_record_batch(m, schema.SCHEMAS[table]) for m in messages if m.type != "schema"]


def packed(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The same rows with small batches joined, a little at a time."""
    run: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        run.append(batch)
        if (size := size + pa.ipc.get_record_batch_size(batch)) >= _PACKED_BYTES:
            yield from _joined(run)
            run, size = [], 0
    yield from _joined(run)


def _joined(run: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    return pa.Table.from_batches(run).combine_chunks().to_batches() if len(run) > 1 else run

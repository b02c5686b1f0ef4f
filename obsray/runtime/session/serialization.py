"""Values as bytes.

A value without large buffers is a plain pickle. Otherwise it is `B`, a count, the pieces' lengths, and
then the pickle and its protocol-5 buffers, each aligned so that it can be used where it lies. A call's arguments may
instead be `T` and the place of their tray.
"""

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

import xxhash

from obsray.base import stored
from obsray.base.pickling import Pickler as CloudPickler
from obsray.runtime.owner.refs import Ref
from obsray.runtime.session import trays
from obsray.runtime.session.refs import pickling

INLINE_LIMIT = 100 << 10
PLAIN = frozenset({type(None), bool, int, float, str, bytes})
"""Types that the standard pickler handles alone, several times faster."""

_ALIGNMENT = 64
_PICKLE = 0x80

custom: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}


class Packed:
    """A value that has been pickled and not yet laid out in one piece."""

    __slots__ = ("direct", "pieces", "refs", "size")

    def __init__(self, pickled: bytes, buffers: list[pickle.PickleBuffer], refs: list[Ref]) -> None:
        self.refs = refs
        self.direct = False
        self.pieces: list[tuple[int, bytes | memoryview]] = [(0, pickled)]
        self.size = len(pickled)
        if buffers:
            parts: list[bytes | memoryview] = [pickled, *(buffer.raw() for buffer in buffers)]
            header = struct.pack(f"<cI{len(parts)}Q", b"B", len(parts), *map(len, parts))
            self.pieces, self.size = [(0, header)], len(header)
            for part in parts:
                start = -(-self.size // _ALIGNMENT) * _ALIGNMENT
                self.pieces.append((start, part))
                self.size = start + len(part)

    def inner(self) -> list[tuple[str, str]] | None:
        """The id and the owner of each reference inside it."""
        return [(ref._id, ref._owner) for ref in dict.fromkeys(self.refs)] if self.refs else None

    def digest(self) -> bytes:
        digest = xxhash.xxh3_128()
        for _, piece in self.pieces:
            digest.update(piece)
        return digest.digest()

    def joined(self) -> bytes:
        if len(self.pieces) == 1:
            return bytes(self.pieces[0][1])
        parts: list[bytes | memoryview] = []
        end = 0
        for start, part in self.pieces:
            parts += (bytes(start - end), part)
            end = start + len(part)
        return b"".join(parts)


class Pickler(CloudPickler):
    """cloudpickle, with registered serializers, file names in code, and compact Arrow tables."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if custom and kind in custom:
            dump, load = custom[kind]
            return load, (dump(value),)
        if kind.__module__ == "pyarrow.lib" and kind.__name__ in ("Table", "RecordBatch"):
            return _reduce_arrow(value)
        return super().reducer_override(value)


def _reduce_arrow(table: Any) -> Any:
    """Arrow's own pickling copies nothing, but takes the whole of any buffer of which a slice uses a part."""
    import pyarrow

    held = table.get_total_buffer_size()
    if (held > 1 << 20 and held <= table.nbytes * 1.05) or not table.num_columns:
        return NotImplemented
    sink = pyarrow.BufferOutputStream()
    try:
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write(table)
    except pyarrow.ArrowException:
        return NotImplemented
    # Unpickling an extension type imports the module that registers it.
    extensions = [field.type for field in table.schema if isinstance(field.type, pyarrow.ExtensionType)]
    return _load_arrow, (extensions, pickle.PickleBuffer(sink.getvalue()), isinstance(table, pyarrow.Table))


def _load_arrow(extensions: object, data: memoryview, whole: bool) -> Any:
    import pyarrow

    reader = pyarrow.ipc.open_stream(pyarrow.py_buffer(data))
    return reader.read_all() if whole else reader.read_next_batch()


def pack(value: object, pickler: Callable[..., Pickler] = Pickler) -> Packed:
    buffers: list[pickle.PickleBuffer] = []
    found: list[Ref] = []
    outer, pickling.found = pickling.found, found
    try:
        file = io.BytesIO()
        pickler(file, 5, buffers.append).dump(value)
    finally:
        pickling.found = outer
    return Packed(file.getvalue(), buffers, found)


def dumps(value: object, found: list[Ref] | None = None) -> bytes:
    """A plain pickle. References inside are added to `found`; without it, they are kept for good."""
    file = io.BytesIO()
    outer, pickling.found = pickling.found, found
    try:
        Pickler(file, 5).dump(value)
    finally:
        pickling.found = outer
    return file.getvalue()


def loads(data: bytes | memoryview) -> Any:
    try:
        if data[0] == _PICKLE:
            return pickle.loads(data)
        if data[:1] == trays.MARK:
            data = trays.read(data)
            return loads(data)
        first, *buffers = _parts(data)
        return pickle.loads(first, buffers=buffers)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("obsray."):
            raise
    # A resumed cluster has the handles and arguments that an earlier release stored for its detached actors.
    first, *buffers = [memoryview(data)] if data[0] == _PICKLE else _parts(data)
    return stored.loads(first, buffers)


def _parts(data: bytes | memoryview) -> list[memoryview]:
    view = memoryview(data)
    (count,) = struct.unpack_from("<I", view, 1)
    end, parts = 5 + 8 * count, []
    for length in struct.unpack_from(f"<{count}Q", view, 5):
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = start + length
        parts.append(view[start:end])
    return parts

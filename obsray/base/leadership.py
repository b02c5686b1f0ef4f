"""What a head's processes tell each other about its hold on the cluster. Any thread may call these.

It is a few bytes in the file `leadership` of the head's folder. They are overwritten in place, so a full disk
does not stop them. Times are those of the machine's monotonic clock.
"""

import struct
import time
from typing import Literal

from obsray.base.layout import ClusterFolder, HeadInfo

Ending = Literal["", "head", "cluster"]

REPLACED = 75
"""The exit code of a GCS, or of a standby, whose head has no part in the cluster any more."""

_ENDINGS: tuple[Ending, ...] = ("", "head", "cluster")
_TIMES = struct.Struct("<dd")  # when the GCS last ran, and until when the lease is surely held


def prepare(folder: ClusterFolder, head: HeadInfo) -> None:
    (folder.node(head.node_id) / "leadership").write_bytes(bytes(_TIMES.size + 1))


def note_lease(folder: ClusterFolder, head: HeadInfo, sure_until: float) -> None:
    _write(folder, head, 0, _TIMES.pack(time.monotonic(), sure_until))


def note_ending(folder: ClusterFolder, head: HeadInfo, ending: Ending) -> None:
    _write(folder, head, _TIMES.size, bytes([_ENDINGS.index(ending)]))


def is_active(folder: ClusterFolder, head: HeadInfo) -> bool:
    """Whether it is certain that no other head has taken the place of this one, which runs here."""
    return not head.shared or time.monotonic() < float(_TIMES.unpack_from(_read(folder, head))[1])


def gcs_ran_at(folder: ClusterFolder, head: HeadInfo) -> float:
    return float(_TIMES.unpack_from(_read(folder, head))[0])


def ending(folder: ClusterFolder, head: HeadInfo) -> Ending:
    """What the supervisor has decided to end. A cluster that cannot be resumed always ends with its head."""
    return _ENDINGS[_read(folder, head)[_TIMES.size]] if head.resumable else "cluster"


def _read(folder: ClusterFolder, head: HeadInfo) -> bytes:
    try:
        content = (folder.node(head.node_id) / "leadership").read_bytes()
    except OSError:
        content = b""
    return content.ljust(_TIMES.size + 1, b"\0")


def _write(folder: ClusterFolder, head: HeadInfo, offset: int, content: bytes) -> None:
    try:
        with open(folder.node(head.node_id) / "leadership", "r+b", buffering=0) as file:
            file.seek(offset)
            file.write(content)
    except OSError:
        pass  # The folder has been deleted. Readers then find that nothing is certain.

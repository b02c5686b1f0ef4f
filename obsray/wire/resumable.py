"""One end of a stream of messages that outlives its connections. No I/O.

The stream is cut into numbered segments. The sender keeps each until the other end reports it received, and sends
all that it keeps on every new connection. The receiver takes only the next number, so each message arrives
once, and in order.
"""

from collections import deque

from obsray.wire.frames import FrameError, FrameReader, frame
from obsray.wire.messages.base import Message
from obsray.wire.messages.remote import Segment

SEGMENT_BYTES = 64 << 10
"""Small, so that a slow network is not taken for a silent one."""
_REPORT_BYTES = 1 << 20


class Resumable:
    """Its methods return frames for the connection. One thread uses it, but any may call `draft`."""

    def __init__(self, limit: int) -> None:
        self.queued: list[bytes] = []
        """Frames of messages, for the next `cut`."""
        self.backlog = 0
        """Bytes that are kept for sending again."""
        self._kept: deque[bytes] = deque()
        self._sent = self._received = self._unreported = 0
        self._reader = FrameReader(limit)

    @property
    def owes_report(self) -> bool:
        """Whether so much has come since the last segment went that a `heartbeat` should go now."""
        return self._unreported >= _REPORT_BYTES

    def draft(self, data: bytes) -> bytes:
        """The segment that would come next. It counts as sent once it is given to `keep`."""
        return frame(Segment(self._sent + 1, self._received, data))

    def keep(self, segment: bytes) -> bytes:
        self._sent += 1
        self._unreported = 0
        self._kept.append(segment)
        self.backlog += len(segment)
        return segment

    def cut(self) -> list[bytes]:
        data, self.queued = b"".join(self.queued), []
        return [
            self.keep(self.draft(data[start : start + SEGMENT_BYTES]))
            for start in range(0, len(data), SEGMENT_BYTES)
        ]

    def heartbeat(self) -> bytes:
        self._unreported = 0
        return frame(Segment(0, self._received, b""))

    def opening(self) -> list[bytes]:
        """What a new connection begins with."""
        return [self.heartbeat(), *self._kept]

    def receive(self, segment: Segment) -> list[Message]:
        kept = self._kept
        while kept and self._sent - len(kept) < segment.received:
            self.backlog -= len(kept.popleft())
        if segment.number <= self._received:
            return []
        if segment.number != self._received + 1:
            raise FrameError(f"segment {segment.number} has come after {self._received}")
        self._received += 1
        self._unreported += len(segment.data)
        return self._reader.feed(segment.data)

import random
from collections import deque

import pytest

from obsray.wire.frames import FrameReader, frame
from obsray.wire.messages.control import Blob
from obsray.wire.resumable import SEGMENT_BYTES, Resumable


class End:
    def __init__(self):
        self.stream, self.sent, self.heard = Resumable(1 << 30), [], []


@pytest.mark.parametrize("seed", range(40))
def test_each_message_arrives_once_and_in_order_however_connections_break(seed):
    rng, ends = random.Random(seed), [End(), End()]
    wires = []
    """Frames on their way to each end, for every connection so far. An old one may still deliver."""

    def connect():
        for old in wires:
            for way in old:
                for _ in range(rng.randint(0, len(way))):
                    way.pop()
        wires.append([deque(ends[1].stream.opening()), deque(ends[0].stream.opening())])

    def deliver(way, end):
        (segment,) = FrameReader(1 << 30).feed(way.popleft())
        end.heard += end.stream.receive(segment)

    connect()
    for _ in range(300):
        side, chance = rng.randrange(2), rng.random()
        end, outward = ends[side], wires[-1][1 - side]
        if chance < 0.3:
            end.sent.append(Blob(rng.randbytes(rng.choice([0, 10, 10, 10, SEGMENT_BYTES * 2]))))
            end.stream.queued.append(frame(end.sent[-1]))
        elif chance < 0.5:
            outward += end.stream.cut()
        elif chance < 0.55:
            outward.append(end.stream.heartbeat())
        elif chance < 0.6:
            connect()
        elif way := rng.choice([wires[-1], wires[-1], rng.choice(wires)])[side]:
            deliver(way, end)
        assert end.heard == ends[1 - side].sent[: len(end.heard)]

    for end in ends:
        end.stream.cut()
    for _ in range(2):
        connect()
        for way, end in zip(wires[-1], ends, strict=True):
            while way:
                deliver(way, end)
    assert [end.heard for end in ends] == [end.sent for end in reversed(ends)]
    assert [end.stream.backlog for end in ends] == [0, 0]

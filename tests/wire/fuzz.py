"""Fuzz a reader of bytes with atheris: `python -m tests.wire.fuzz frames|journal -max_total_time=60`.

An input that fails is written to `awkward/`, where a test replays it.
"""

import contextlib
import struct
import sys
import tempfile
from pathlib import Path
from zlib import crc32

AWKWARD = Path(__file__).parent / "awkward"


def frames(data):
    """Bytes give messages or `FrameError`, and the same messages however they are cut up."""
    from obsray.wire.frames import FrameError, FrameReader, frame

    outcomes = []
    for step in (len(data) or 1, 3):
        reader, found = FrameReader(1 << 16), []
        try:
            for start in range(0, len(data), step):
                found += reader.feed(data[start : start + step])
        except FrameError:
            found = None
        outcomes.append(found and [frame(message) for message in found])
    assert outcomes[0] == outcomes[1]


def journal(data):
    """As a segment's body, and as payloads with right checksums: what is read can be stored."""
    from obsray.history.journals import JournalReader
    from obsray.telemetry.journal import FRAME, HEADER, Journal
    from obsray.telemetry.records import Writer

    payloads = [payload for payload in data.split(b"\xc1\xc1") if payload]
    checked = b"".join(FRAME.pack(len(payload), crc32(payload)) + payload for payload in payloads)
    for offset, body in ((0, data), (HEADER.size, data), (HEADER.size, checked)):
        with tempfile.TemporaryDirectory() as folder:
            Journal(Path(folder), Writer("w1", "driver", "n1", 1)).abandon()
            with open(next(Path(folder).glob("*.seg")), "r+b") as segment:
                segment.seek(offset)
                segment.write(body)
            with contextlib.closing(JournalReader(Path(folder))) as reader:
                chunks, mark = [], reader.mark()
                while not reader.reached(mark):
                    chunks += reader.poll(thorough=True)
        assert chunks[-1].sealed
        if body is checked:
            assert sum(len(chunk.records) for chunk in chunks) == len(payloads)
        _store(chunks)


def _store(chunks):
    from obsray.history.model import events_of
    from obsray.history.store.sequences import Sequences
    from obsray.history.writing.incoming import Incoming
    from obsray.history.writing.log_budget import LogBudget
    from obsray.telemetry.records import Writer

    sequences = Sequences()
    incoming = Incoming(sequences, Writer("own", "aggregator", "n1", 2), LogBudget(1 << 20), lambda: 1)
    for chunk in chunks:
        incoming.take(chunk)
    batch = incoming.drain(lambda _: 1)
    stored = len(batch.events) + len(batch.logs) + len(batch.spans) + sequences.metric_updates
    assert stored + sequences.lost == sequences.numbered
    assert all(event.to_dict() for event in events_of(batch.events))


def seeds(target):
    from obsray.telemetry import records as kinds
    from obsray.telemetry.journal import FRAME, framed
    from obsray.wire.frames import frame
    from obsray.wire.messages import cluster, control
    from obsray.wire.messages.base import NodeView, Refused

    if target == "frames":
        messages = [
            Refused("no"),
            control.DrainNode("n", "é", 1.5),
            cluster.Report(NodeView("n", {}, {}), []),
        ]
        return [*map(frame, messages), b"".join(map(frame, messages)), struct.pack("<I", 0)]
    examples = (
        kinds.EventRecord(
            1 << 60, "task.finished", "ab" * 16, "f", 0, trace_id="ab" * 16, attributes={"started": 5}
        ),
        kinds.EventRecord(1 << 60, "user.x", None, attributes={"a": [1.5, {"b": None}]}, severity="error"),
        kinds.LogRecord(1 << 60, "é", "stdout", attributes={"a": 1}),
        kinds.SpanRecord(1 << 60, 1, "s", "ab" * 16, "cd" * 8, events=[(1, "e", {})], links=[("ab", "cd")]),
        kinds.MetricRecord(1 << 60, [kinds.MetricPoint("m", (("a", "b"),), 1.0, {0: 1})]),
    )
    records = [framed(record) for record in examples]
    return [b"".join(records), b"\xc1\xc1".join(each[FRAME.size :] for each in records)] + [
        each[FRAME.size :] for each in records
    ]


def main(target, *options):
    import atheris

    with (
        atheris.instrument_imports(include=["obsray"]),
        tempfile.TemporaryDirectory() as corpus,
    ):
        for number, seed in enumerate(seeds(target)):
            Path(corpus, str(number)).write_bytes(seed)
            TARGETS[target](seed)
        fixed = [f"-artifact_prefix={AWKWARD / target}-", "-max_len=2000", "-timeout=10"]
        atheris.Setup([sys.argv[0], *fixed, *options, corpus], TARGETS[target])
        atheris.Fuzz()


TARGETS = {"frames": frames, "journal": journal}

if __name__ == "__main__":
    main(*sys.argv[1:])

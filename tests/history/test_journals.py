import os
import tempfile
import threading
from pathlib import Path
from zlib import crc32

import msgspec
import pytest
from hypothesis import given, strategies as st

from obsray.history.journals import JournalReader
from obsray.history.store.sequences import Sequences
from obsray.history.writing import columns
from obsray.telemetry.journal import FRAME, HEADER, Journal, framed
from obsray.telemetry.records import EventRecord, Writer
from tests.aggregator.histories import Paper

WRITER = Writer("w1", "driver", "n1", 1)


def note(number, padding=0):
    return EventRecord(number, "user.note", None, message="x" * padding)


def read_all(reader):
    chunks, mark = [], reader.mark()
    while not reader.reached(mark):
        chunks += reader.poll(thorough=True)
    return chunks


def numbered(chunks):
    return [(c.first + i, record.time) for c in chunks for i, record in enumerate(columns.decode(c.records))]


def write(folder, count, padding=0):
    journal = Journal(folder, WRITER)
    for number in range(1, count + 1):
        journal.append(note(number, padding))
    journal.abandon()
    return sorted(folder.glob("*.seg"))


def test_records_keep_their_numbers_across_segments_and_sizes(tmp_path):
    journal, reader, chunks = Journal(tmp_path, WRITER), JournalReader(tmp_path), []
    for number in range(1, 2001):
        journal.append(note(number, 900_000 if number % 500 == 0 else number % 300))
        if number % 170 == 0:
            chunks += reader.poll()
            reader.release()
    journal.close()
    chunks += read_all(reader)
    assert numbered(chunks) == [(number, number) for number in range(1, 2001)]
    assert (chunks[-1].sealed, chunks[-1].uncertain, chunks[-1].first) == (True, False, 2001)
    reader.release()
    assert list(tmp_path.iterdir()) == []


def test_a_reader_keeps_up_with_threads_that_are_writing(tmp_path):
    journal, reader, chunks = Journal(tmp_path, WRITER), JournalReader(tmp_path), []
    threads = [
        threading.Thread(target=lambda: [journal.append(note(1, 50)) for _ in range(10_000)])
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        chunks += reader.poll(thorough=True)
        reader.release()
    journal.close()
    chunks += read_all(reader)
    assert [number for number, _ in numbered(chunks)] == list(range(1, 30_001))
    assert not any(chunk.loss for chunk in chunks)


def test_a_half_written_record_is_read_again_while_its_writer_lives(tmp_path):
    journal, reader, data = Journal(tmp_path, WRITER), JournalReader(tmp_path), framed(note(1, 40))
    with open(next(tmp_path.glob("*.seg")), "r+b") as segment:
        os.pwrite(segment.fileno(), data[:30], HEADER.size)
        assert read_all(reader) == []
        os.pwrite(segment.fileno(), data, HEADER.size)
    assert numbered(read_all(reader)) == [(1, 1)]
    journal.close()
    reader.close()


@given(st.integers(0, 1200))
def test_a_cut_journal_gives_its_whole_records_and_says_that_it_was_cut(size):
    with tempfile.TemporaryDirectory() as folder:
        (segment,) = write(Path(folder), 30, padding=20)
        each = len(framed(note(1, 20)))
        os.truncate(segment, size)
        chunks = read_all(JournalReader(Path(folder)))
    whole = max(size - HEADER.size, 0) // each
    assert numbered(chunks) == [(number, number) for number in range(1, whole + 1)]
    assert chunks[-1].sealed and chunks[-1].uncertain


@given(
    st.lists(st.tuples(st.integers(0, 40_000), st.binary(min_size=1, max_size=40)), min_size=1, max_size=4)
)
def test_damage_loses_only_the_records_that_it_touches_and_never_silently(damage):
    with tempfile.TemporaryDirectory() as folder:
        segments = write(Path(folder), 300, padding=100)
        for offset, data in damage:
            with open(segments[offset // 32768], "r+b") as file:
                os.pwrite(file.fileno(), data, offset % 32768)
        chunks = read_all(JournalReader(Path(folder)))
    sequences = Sequences()
    assert sum(sequences.take(WRITER, chunk.first, len(chunk.records))[0] for chunk in chunks) == 0
    times = [time for _, time in numbered(chunks)]
    assert times == sorted(set(times))
    assert len(times) >= 300 - 2 * len(damage)
    assert len(times) + sequences.lost >= 300 or chunks[-1].uncertain


def test_one_damaged_payload_leaves_later_ids_as_they_were(tmp_path):
    (segment,) = write(tmp_path, 5, padding=20)
    with open(segment, "r+b") as file:
        os.pwrite(file.fileno(), b"??", HEADER.size + len(framed(note(1, 20))) + 30)
    chunks = read_all(JournalReader(tmp_path))
    assert numbered(chunks) == [(1, 1), (3, 3), (4, 4), (5, 5)]
    assert not chunks[-1].uncertain


def test_dropped_records_leave_a_hole_of_their_size(home):
    paper = Paper(home)
    paper.driver.journal.append(note(1, 2 << 20))
    paper.driver.journal.append(note(2, 2 << 20))
    after = paper.driver.event("user.after", None)
    history = paper.shut_down().history()
    (gap,) = history.events(name="telemetry.gap")
    assert (gap.reason, gap.attributes["count"], gap.attributes["writer"]) == ("NO_ROOM", 2, paper.driver.id)
    assert history.event(after).name == "user.after"
    report = history.audit()
    assert (report["lost"], report["written"] - report["stored"], report["unsealed"]) == (2, 2, 0)


@pytest.mark.parametrize(
    "payload",
    [
        b"\xc1",
        msgspec.msgpack.encode([9, 1]),
        msgspec.msgpack.encode([0, "soon", "user.x", None]),
        msgspec.msgpack.encode([0, 2**64 - 1, "user.x", None]),
        msgspec.msgpack.encode([0, 1, "user.x", None, None, 2**40]),
        b"\x94\x00\x01\xa2\xff\xfe\xc0",
    ],
)
def test_a_record_that_makes_no_sense_is_counted_and_its_neighbours_are_stored(home, payload):
    paper = Paper(home)
    paper.driver.event("user.before", None)
    paper.driver.journal._write(FRAME.pack(len(payload), crc32(payload)) + payload)
    after = paper.driver.event("user.after", None)
    history = paper.shut_down().history()
    assert [event.name for event in history.events(entity="user")] == ["user.before", "user.after"]
    assert history.event(after).name == "user.after"
    assert [gap.reason for gap in history.events(name="telemetry.gap")] == ["UNREADABLE"]
    report = history.audit()
    assert (report["lost"], report["written"] - report["stored"]) == (1, 1)


def test_attributes_that_json_lacks_do_not_lose_their_event(home):
    paper = Paper(home)
    paper.driver.event("user.odd", None, attributes={"pairs": {(1, 2): 3}})
    paper.driver.event("user.plain", None, attributes={"text": "two\nlines"})
    odd, plain = paper.shut_down().history().events(entity="user")
    assert "(1, 2)" in odd.attributes["unreadable"]
    assert plain.attributes == {"text": "two\nlines"}


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 8)), max_size=12))
def test_each_sequence_number_is_taken_once(chunks):
    sequences, taken = Sequences(), []
    for first, count in chunks:
        repeats, _ = sequences.take(WRITER, first, count)
        taken += range(first + repeats, first + count)
    assert taken == sorted(set(taken))
    assert (
        len(taken) + sequences.lost
        == sequences.numbered
        == max((first + n - 1 for first, n in chunks), default=0)
    )

import errno
import os
import shutil
import time
import weakref
from pathlib import Path

import pyarrow as pa
import pytest

from obsray.base import layout
from obsray.base.layout import ClusterFolder
from obsray.history import pruning
from obsray.history.journals import JournalReader
from obsray.history.model import HistoryError
from obsray.history.readers import statements
from obsray.history.readers.history import History
from obsray.history.store import writer
from obsray.history.store.files import Folder, HeadsFolder
from obsray.history.store.snapshot import Snapshot
from obsray.history.writing import recovery
from obsray.history.writing.pipeline import Pipeline
from obsray.telemetry.records import SpanRecord
from tests.aggregator.histories import Paper
from tests.support.programs import require_module

FIXTURE = Path(__file__).with_name("history-format-1")


class Ingest:
    """The aggregator's work, a step at a time."""

    def __init__(self, paper, files=None, **options):
        self.pipeline = Pipeline(files or Folder(paper.folder.history), paper.id, **options)
        self.reader = JournalReader(paper.folder.journals(paper.node_id))

    def step(self):
        recovery.drain(self.pipeline, [self.reader])
        self.pipeline.maintain(time.monotonic())
        self.pipeline.commit()
        return History(self.pipeline.store.snapshot)


class Failing(Folder):
    """Fails its n-th write, after writing half of it."""

    countdown = -1

    def write_at(self, name, offset, data):
        self.countdown -= 1
        super().write_at(name, offset, data[: len(data) // 2] if self.countdown == 0 else data)
        if self.countdown == 0:
            raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("failing_write", range(1, 8))
def test_a_commit_that_fails_at_any_write_loses_and_repeats_nothing(
    home, monkeypatch, failing_write, restarts
):
    monkeypatch.setenv("OBSRAY_HISTORY_SIZE", "1MiB")
    paper = Paper(home)
    files, tasks = Failing(paper.folder.history), []
    files.countdown = failing_write
    ingest = Ingest(paper, files)
    for _ in range(4):
        tasks += [paper.task() for _ in range(120)]
        before = Snapshot.load(Folder(files.path)).last("events")
        try:
            ingest.step()
        except OSError:
            assert Snapshot.load(Folder(files.path)).last("events") == before
            if restarts:
                ingest.reader.close()
                ingest = Ingest(paper, files)
    assert files.countdown <= 0
    ingest.step()
    ingest.reader.close()
    history = paper.shut_down().history()
    assert [event.entity_id for event in history.events(name="task.finished")] == tasks
    assert [event.cursor for event in history.events()] == list(range(1, history.cursor + 1))
    assert history.audit()["written"] == history.cursor


def test_a_reader_follows_an_open_segment_through_repacking_and_into_parquet(home, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_BATCHES", 3)
    monkeypatch.setenv("OBSRAY_HISTORY_SIZE", "256KiB")
    paper = Paper(home)
    ingest, files, snapshot, seen = Ingest(paper), Folder(paper.folder.history), None, []
    for _ in range(20):
        for _ in range(8):
            paper.task()
        ingest.step()
        snapshot = Snapshot.load(files, snapshot)
        while len(rows := snapshot.read_after("events", len(seen), 7)):
            seen += rows["cursor"].to_pylist()
    assert seen == list(range(1, 20 * 24 + 4))
    assert sum(not segment.is_open for segment in snapshot.segments("events")) >= 1
    assert len(files.names("open")) <= 1
    paper.crash()


def test_an_open_segment_does_not_pile_up_on_the_writers_heap(home, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_BATCHES", 16)
    paper, before = Paper(home), pa.total_allocated_bytes()
    ingest, held = Ingest(paper), []
    for _ in range(100):
        for _ in range(100):
            paper.task()
        history = ingest.step()
        held.append(pa.total_allocated_bytes() - before)
    (segment,) = history.snapshot.segments("events")
    assert segment.is_open and max(held) < segment.bytes / 3
    assert history.count("task") == {("FINISHED",): 10_000}
    paper.crash()


def test_sinks_at_different_places_in_one_finished_segment_each_get_their_own_rows(home):
    paper = Paper(home)
    for _ in range(100):
        paper.task()
    snapshot = paper.shut_down().history().snapshot
    last = snapshot.last("events")
    for cursor in (200, 210, 5, 250, last - 3, 0, last):
        expected = list(range(cursor + 1, min(cursor + 10, last) + 1))
        assert snapshot.read_after("events", cursor, 10)["cursor"].to_pylist() == expected


def test_size_limit_removes_the_oldest_but_keeps_what_is_still_open(home, monkeypatch):
    monkeypatch.setenv("OBSRAY_HISTORY_SIZE", "200KiB")
    paper = Paper(home)
    blocked, ingest = paper.task("blocked", until="task.running"), Ingest(paper)
    for _ in range(15):
        for _ in range(200):
            paper.task()
        history = ingest.step()
    expired = history.snapshot.expired("events")
    assert expired > 1000
    assert sum(path.stat().st_size for path in paper.folder.history.glob("[eio]*/*")) < 210 << 10
    (record,) = history.records("task", open=True)
    assert (record.entity_id, [step.state for step in record.transitions]) == (
        blocked,
        ["PENDING", "RUNNING"],
    )
    assert [node.state for node in history.records("node")] == ["ALIVE"]
    gap = next(history.events(name="telemetry.gap", limit=1))
    assert (gap.reason, gap.attributes["last"]) == ("RETENTION", expired)
    with pytest.raises(HistoryError, match="cursor 1 has expired"):
        history.events(after=1)
    assert next(history.events(after=expired)).cursor == expired + 1
    assert history.audit()["written"] == history.cursor
    assert Ingest(paper).pipeline.counts()["task", "RUNNING"] == 1
    paper.crash()


def test_age_limit_empties_even_a_quiet_cluster(home, monkeypatch):
    monkeypatch.setenv("OBSRAY_HISTORY_AGE", "1h")
    paper, ahead = Paper(home), [0]
    paper.worker.log("old", task_id=paper.task())
    ingest = Ingest(paper, clock=lambda: time.time_ns() + ahead[0])
    assert ingest.step().count("task", ())[()] == 1
    ahead[0] = 2 * 3600 * 10**9
    history = ingest.step()
    assert (history.count("task", ())[()], list(history.logs())) == (0, [])
    assert [job.state for job in history.records("job")] == ["RUNNING"]
    assert all("OBSRAY_HISTORY_AGE" in gap.message for gap in history.events(name="telemetry.gap"))
    paper.crash()


def test_a_noisy_worker_is_cut_and_reported_while_200_others_keep_their_lines(home, monkeypatch):
    monkeypatch.setenv("OBSRAY_LOG_BUDGET", "100KB")
    paper = Paper(home)
    for number in range(5000):
        paper.raylet.log(f"{number:068}", worker_id="noisy")
    for number in range(200):
        paper.raylet.log("hello", worker_id=f"quiet{number}")
    history = paper.shut_down().history()
    assert (len(list(history.logs(for_id="noisy"))), len(list(history.logs(for_id="quiet")))) == (1000, 200)
    (gap,) = history.events(name="telemetry.gap")
    assert (gap.reason, gap.worker_id, gap.attributes["count"]) == ("LOG_BUDGET", "noisy", 4000)
    report = history.audit()
    assert (report["logs"]["cut"], report["lost"], report["written"]) == (4000, 0, report["stored"])


def test_logs_have_a_size_limit_of_their_own(home, monkeypatch):
    monkeypatch.setenv("OBSRAY_LOG_SIZE", "256KiB")
    paper = Paper(home)
    ingest = Ingest(paper)
    for _ in range(12):
        for _ in range(100):
            paper.worker.log(os.urandom(500).hex())
        history = ingest.step()
    assert sum(path.stat().st_size for path in paper.folder.history.glob("logs/*")) <= 256 << 10
    removed = sum(gap.attributes["count"] for gap in history.events(name="telemetry.gap"))
    assert removed + len(list(history.logs())) == 1200
    assert history.snapshot.expired("events") == 0 < removed
    paper.crash()


def test_ended_clusters_are_deleted_by_age_then_by_size_and_nothing_else_is(home, monkeypatch):
    def aged(folder, days):
        for path in [*folder.history.rglob("*"), *folder.private.rglob("*")]:
            os.utime(path, (time.time() - days * 86400,) * 2)
        return folder

    ancient, old, recent = (aged(Paper(home).shut_down().history().folder, days) for days in (40, 20, 1))
    running, own = Paper(home), Paper(home)
    running.announce()
    aged(running.folder, 50)
    shutil.copytree(ancient.history, home / "keep-this")
    (home / "notes").mkdir()

    pruning.prune(own.folder)
    assert [folder.history.exists() for folder in (ancient, old, recent)] == [False, True, True]
    monkeypatch.setenv("OBSRAY_HOME_SIZE", str(pruning.measure(recent).size + 100))
    pruning.prune(own.folder)
    left = {path.name for path in home.iterdir()}
    assert left == {recent.history.name, running.id, own.id, "keep-this", "notes", ".private"}
    running.crash()
    own.crash()


def crashed_with_work_open(home):
    paper = Paper(home)
    paper.task()
    ingest = Ingest(paper)
    ingest.step()
    ingest.reader.close()
    paper.worker.log("last words", task_id=paper.task(until="task.running"))
    paper.worker.journal.append(SpanRecord(paper.now(), paper.now(), "load", "ab" * 16, "cd" * 8))
    return paper.crash()


def everything(history):
    return (
        list(history.events()),
        list(history.merged()),
        list(history.logs()),
        history.spans(),
        history.audit(),
    )


def test_a_copy_reads_the_same_and_a_read_only_one_is_left_untouched(home, tmp_path, monkeypatch):
    paper = crashed_with_work_open(home)
    copy, frozen = (shutil.copytree(paper.folder.history, tmp_path / name) for name in ("copy", "frozen"))
    expected = everything(paper.history())
    assert everything(History.open(ClusterFolder(copy))) == expected

    def refusing(path, flags, *args, real=os.open, **options):
        """Permissions would not stop root."""
        if str(path).startswith(str(frozen)) and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags, *args, **options)

    before = {path: path.read_bytes() for path in frozen.rglob("*") if path.is_file()}
    monkeypatch.setattr(os, "open", refusing)
    history = History.open(ClusterFolder(frozen))
    assert everything(history) == expected
    assert history.sql("select count(*) as n from events")["n"][0].as_py() == len(expected[0])
    assert {path: path.read_bytes() for path in frozen.rglob("*") if path.is_file()} == before


def test_reading_twice_adds_nothing(home):
    paper = crashed_with_work_open(home)
    assert everything(paper.history()) == everything(paper.history())


def test_pandas_opens_the_parquet_files(home):
    require_module("pandas")
    import pandas

    paper = Paper(home)
    for _ in range(2100):
        paper.task()
    history = paper.shut_down().history()
    frame = pandas.read_parquet(paper.folder.history / "events").sort_values("cursor")
    assert frame["name"].tolist() == [event.name for event in history.events()]
    assert frame["time"].iloc[0] == pandas.Timestamp(next(history.events()).time, tz="UTC")


def test_a_history_of_format_1_still_opens(tmp_path):
    """It was killed with a Parquet file, an open segment and journals, so it holds each stored form."""
    history = History.open(ClusterFolder(shutil.copytree(FIXTURE, tmp_path / "copy")))
    assert [(task.label, task.state, task.reason) for task in history.records("task")] == [
        ("in_parquet", "FINISHED", None),
        ("in_open_segment", "FINISHED", None),
        ("in_journal", "FAILED", "CLUSTER_LOST"),
    ]
    assert [line.body for line in history.logs()] == ["hello"]


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("manifest.json", b'{"format": 4}', "has format 4, and this obsray reads formats up to 3"),
        ("manifest.json", b"{", "manifest.json in .* is damaged"),
        ("events/000000000001.parquet", b"PAR1", "000000000001.parquet in .* cannot be read"),
    ],
)
def test_a_store_that_cannot_be_read_says_why(home, file, content, complaint):
    folder = Paper(home).shut_down().history().folder
    (folder.history / file).write_bytes(content)
    with pytest.raises(HistoryError, match=complaint):
        list(History.open(layout.clusters(home)[0]).events())


def test_sql_scans_no_memory_of_pythons_since_arrows_threads_may_outlive_it(home, monkeypatch):
    monkeypatch.setenv("OBSRAY_HISTORY_SIZE", "1MiB")
    paper, lent = Paper(home), []
    ingest = Ingest(paper)
    for count in (300, 300, 1):
        for _ in range(count):
            paper.task()
        stored = ingest.step().cursor
    ingest.reader.close()

    def lend(data, real=pa.py_buffer):
        lent.append(weakref.ref(view := memoryview(data)))
        return real(view)

    monkeypatch.setattr(pa, "py_buffer", lend)
    snapshot = Snapshot.load(Folder(paper.folder.history))
    assert {segment.is_open for segment in snapshot.segments("events")} == {False, True}
    dataset = statements._dataset(snapshot, "events", snapshot.segments("events"))
    del snapshot
    assert lent and not any(view() is not None for view in lent)
    assert dataset.count_rows() == stored


def test_a_reader_on_the_head_maps_open_rows_and_keeps_them_when_their_file_has_gone(home):
    paper = Paper(home)
    ingest, snapshots, expected = Ingest(paper), [None], []
    files = HeadsFolder(paper.folder.history)
    for _ in range(3):
        paper.task()
        expected.append(ingest.step().snapshot.collect("events").to_pylist())
        snapshots.append(Snapshot.load(files, snapshots[-1]))
    ingest.pipeline.commit(finish=True)
    assert not files.names("open")
    assert [snapshot.collect("events").to_pylist() for snapshot in snapshots[1:]] == expected
    del ingest
    assert f"{files.path}/{snapshots[1].segments('events')[-1].file}" in Path("/proc/self/maps").read_text()

"""The archive's format, its fencing and its readers, a step at a time and without daemons."""

import contextlib
import random
import shutil
import time
from pathlib import Path

import msgspec
import pytest

from obsray.base import layout
from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.base.settings import SettingError
from obsray.history import clusters
from obsray.history.archive import commits, location, reading, retention, uploading
from obsray.history.archive.objects import ArchiveAway, Objects
from obsray.history.archive.uploading import Conflict, Superseded, Uploader
from obsray.history.journals import JournalReader
from obsray.history.model import HistoryError
from obsray.history.readers import locate
from obsray.history.readers.audit import is_clean
from obsray.history.readers.history import History
from obsray.history.store.files import Folder
from obsray.history.store.manifest import Segment
from obsray.history.writing import recovery, succession
from obsray.history.writing.pipeline import Pipeline
from tests.aggregator.histories import Paper
from tests.support import s3
from tests.support.programs import run_cli

s3_server = s3.s3_server
HERE = Path(__file__).parent


@pytest.fixture
def folder_archive(tmp_path, monkeypatch):
    monkeypatch.setenv("OBSRAY_ARCHIVE", str(tmp_path / "archive"))
    return reading.configured()


@pytest.fixture(params=["folder", "s3"])
def archive(request, s3_server, monkeypatch):
    if request.param == "folder":
        return request.getfixturevalue("folder_archive")
    monkeypatch.setenv("OBSRAY_ARCHIVE", f"s3://{s3_server.new_bucket()}/my runs")
    return reading.configured()


class Head:
    """An aggregator and an archiver on a disk of their own. The journals of `paper` are another node's."""

    def __init__(self, paper, objects, home, epoch):
        self.paper, self.epoch = paper, epoch
        self.folder = ClusterFolder(layout.make_private(home / paper.id))
        layout.write_json(self.folder.history / "cluster.json", paper.folder.info())
        self.uploader = Uploader(objects, self.folder, epoch)
        self.reader = None
        self.restart()

    def restart(self):
        damaged = succession.carry_on(self.folder, self.epoch)
        self.pipeline = Pipeline(Folder(self.folder.history), self.paper.id)
        self.pipeline.store.is_heads = True
        self.pipeline.store.segment_bytes["events"] = 60_000
        succession.report(self.pipeline, True, damaged)
        self.pipeline.commit()
        self.close()
        self.reader = JournalReader(self.paper.folder.journals(self.paper.node_id))

    @property
    def snapshot(self):
        return self.pipeline.store.snapshot

    def store(self):
        recovery.drain(self.pipeline, [self.reader], release=False)
        self.reader.release(self.snapshot.manifest.generation, 0)
        return History(self.snapshot)

    def upload(self, last=False):
        if (latest := self.uploader.claim()) and not self.snapshot.manifest.includes(latest.manifest):
            self.uploader.fetch(latest)
            return self.restart()
        self.uploader.upload(self.snapshot, [], last)
        self.reader.release(0, self.snapshot.manifest.generation)

    def close(self):
        if self.reader:
            self.reader.close()


@pytest.fixture
def heads(tmp_path):
    """`heads(objects, disk)` starts the next head of one cluster, which is `heads.paper`."""
    made = []

    def start(objects, disk):
        made.append(Head(start.paper, objects, tmp_path / disk, len(made) + 1))
        return made[-1]

    start.paper = Paper(tmp_path / "node")
    yield start
    start.paper.crash()
    for head in made:
        head.close()


def finished(history):
    return [event.entity_id for event in history.events(name="task.finished")]


def archived(paper):
    return History.open(locate.find(paper.id[:6]))


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_takeovers_stores_each_event_once_and_reuses_no_cursor(folder_archive, heads, seed):
    chance, paper = random.Random(seed), heads.paper
    head, tasks, shown = heads(folder_archive, "a"), [], {}
    for _ in range(40):
        step = chance.choice(["work", "work", "store", "store", "upload", "upload", "restart", "take over"])
        if step == "work":
            tasks += [paper.task() for _ in range(chance.choice([1, 30, 150]))]
        elif step == "store":
            after = head.snapshot.last("events")
            assert after >= max(shown, default=0)
            for event in head.store().events():
                assert shown.setdefault(event.cursor, event.id) == event.id
        elif step == "upload":
            head.upload()
        elif step == "restart":
            head.restart()
        else:
            if (disk := chance.choice("abc")) != "a":
                shutil.rmtree(head.folder.history.parent.parent / disk, ignore_errors=True)
            head = heads(folder_archive, disk)
    head.upload()
    head.store()
    head.upload(last=True)
    history = archived(paper)
    assert finished(history) == tasks
    audit = history.audit()
    assert audit["written"] == audit["stored"] == history.count_events() and not audit["lost"]
    data = {name.partition("/")[2] for name in folder_archive.names(paper.id) if "/commits/" not in name}
    assert data == history.snapshot.manifest.files()


def test_an_old_head_changes_nothing_wherever_it_was_paused(archive, heads):
    paper, old = heads.paper, heads(archive, "a")
    tasks = [paper.task() for _ in range(200)]
    old.store()
    old.upload()
    tasks += [paper.task() for _ in range(200)]
    old.store()
    old.uploader.claim()  # It is paused after this look at the archive.
    new = heads(archive, "b")
    for _ in range(7):  # Enough commits for the old head's next number to be free again.
        tasks.append(paper.task())
        new.upload()
        new.store()
        before = commits.latest(archive, paper.id)
        with pytest.raises(Conflict):
            old.uploader.upload(old.snapshot, [], last=True)
        assert commits.latest(archive, paper.id) == before
    new.upload(last=True)
    files = archive.names(paper.id)
    with pytest.raises(Superseded):
        old.upload()
    with pytest.raises(Superseded):
        uploading.settle(archive, old.folder, old.snapshot)
    assert archive.names(paper.id) == files
    assert finished(archived(paper)) == tasks and is_clean(archived(paper).audit())


def test_a_store_that_ignores_conditions_is_refused(folder_archive, heads, monkeypatch):
    monkeypatch.setattr(Objects, "create", lambda self, name, data: self.put(name, data) or True)
    head = heads(folder_archive, "a")
    head.store()
    with pytest.raises(ArchiveAway, match="ignores conditional writes"):
        head.upload()


def test_a_follower_of_the_archive_goes_on_through_a_takeover(folder_archive, heads):
    paper, old = heads.paper, heads(folder_archive, "a")
    first = paper.task()
    old.store()
    old.upload()
    following = archived(paper).follow(name="task.finished")
    assert next(following).entity_id == first
    second, new = paper.task(), heads(folder_archive, "b")
    new.upload()
    new.store()
    new.upload(last=True)
    assert (event := next(following)).entity_id == second and event.cursor > succession.CURSORS_PER_EPOCH


@pytest.mark.parametrize("failing", ["names", "get"])
def test_a_follower_waits_while_the_archive_is_away(folder_archive, heads, monkeypatch, failing):
    paper, head = heads.paper, heads(folder_archive, "a")
    first = paper.task()
    head.store()
    head.upload()
    following = archived(paper).follow(name="task.finished")
    assert next(following).entity_id == first
    second, call, failed = paper.task(), getattr(Objects, failing), set()
    head.store()
    head.upload()

    def fail_once(self, name):
        if name not in failed:
            failed.add(name)
            raise ArchiveAway("the archive is away")
        return call(self, name)

    monkeypatch.setattr(Objects, failing, fail_once)
    with pytest.warns(UserWarning, match="Still following"):
        assert next(following).entity_id == second


def test_a_question_fetches_only_the_files_that_it_needs(folder_archive, heads, monkeypatch):
    paper, head, tasks = heads.paper, heads(folder_archive, "a"), []
    for _ in range(8):
        middle = time.time_ns()
        tasks += [paper.task() for _ in range(100)]
        paper.worker.log("a line")
        head.store()
    head.upload()
    segments, fetched, get = archived(paper).snapshot.segments("events"), [], Objects.get
    monkeypatch.setattr(Objects, "get", lambda self, name: fetched.append(name) or get(self, name))

    def files_for(question, expected):
        fetched.clear()
        assert question(archived(paper)) == expected
        return {name.partition("/")[2] for name in fetched if name.endswith(".parquet")}

    def count(where):
        statement = f"select count(*) from events where {where}"
        expected = History(head.snapshot).sql(statement)[0][0]
        return files_for(lambda history: history.sql(statement)[0][0], expected)

    first, last = {segments[0].file}, {segments[-1].file}
    assert len(segments) == 8
    assert files_for(lambda history: history.audit()["lost"], 0) == set()
    assert files_for(lambda history: len(list(history.events(limit=5))), 5) == last
    assert files_for(lambda history: len(list(history.events(since=middle))), 300) == last
    assert files_for(lambda history: history.lookup(tasks[0])[0].state, "FINISHED") == first
    assert files_for(lambda history: len(list(history.records("node"))), 1) == first
    assert {name[:5] for name in files_for(lambda history: len(list(history.logs())), 8)} == {"logs/"}
    assert count("name = 'node.alive'") == count("entity in ('job', 'node') and label is not null") == first
    assert count(f"entity_id = '{tasks[-1]}'") == count(f"cursor >= {segments[-1].first}") == last
    assert count("cursor between 2 and 5") == first
    assert count("time < now() - interval 1 day") == count("time > '2200-01-01'") == set()
    for loose in (
        "name = 'node.alive' or cursor > 5", "not name = 'node.alive'", "cursor < seq + 1000000",
        "time > now() - interval 1 hour", "name = 'node.alive' and cursor < (select count(*) from events)",
    ):  # fmt: skip
        assert len(count(loose)) == 8, loose


def test_pieces_of_an_open_segment_stay_few_and_cheap():
    pieces, last, uploaded = [], 0, 0
    for _ in range(3000):
        last += 100
        pieces = list(uploading.pieces_to_keep(pieces, last))
        rows = last - (after := pieces[-1].last if pieces else 0)
        pieces.append(Segment("", after + 1, last, rows, 0, 0, 0, 0))
        uploaded += rows
        assert len(pieces) <= 10
    assert uploaded < 16 * last


def test_journals_that_wait_for_the_archive_stay_within_the_backlog(folder_archive, heads, monkeypatch):
    monkeypatch.setenv("OBSRAY_ARCHIVE_BACKLOG", "200KiB")
    paper, head = heads.paper, heads(folder_archive, "a")
    for _ in range(400):
        paper.task()
    head.store()
    assert paper.driver.segments()[0].name.endswith(".00000000.seg")
    for _ in range(4000):
        paper.task()
    head.store()
    assert len(paper.driver.segments()) <= 2
    history = heads(folder_archive, "b").store()
    audit = history.audit()
    assert audit["lost"] and audit["missing_heads"] == [1] and not is_clean(audit)
    assert sum(event.attributes["count"] for event in history.events(reason="HEAD_LOST")) == audit["lost"]
    assert audit["written"] == audit["stored"] + audit["lost"]


def test_endings_that_a_reader_inferred_are_withdrawn_when_the_head_is_resumed(home):
    paper = Paper(home)
    running = paper.task(until="task.running")
    head = HeadInfo(paper.id, paper.node_id, "127.0.0.1:1", "127.0.0.1:1", resumable=True)
    layout.write_json(layout.make_private(paper.folder.private) / "head.json", head)
    lost = paper.crash().history()
    assert lost.lookup(running)[0].reason == "CLUSTER_LOST"
    lost_events = list(lost.events())
    succession.carry_on(paper.folder, 2)
    succession.report(pipeline := Pipeline(Folder(paper.folder.history), paper.id), has_archive=False)
    pipeline.commit()
    resumed = History(pipeline.store.snapshot)
    (notice,) = resumed.events(name="telemetry.history_continued", after=lost.cursor)
    gone = {event.id for event in lost_events} - {event.id for event in resumed.events()}
    assert notice.attributes["withdrawn"] == len(gone) > 0 and "withdrawn" in notice.message
    assert [task.entity_id for task in resumed.records("task", open=True)] == [running]
    assert [node.state for node in resumed.records("node")] == ["ALIVE"]
    assert resumed.cursor > lost.cursor and is_clean(resumed.audit()) and resumed.notes == []
    assert resumed.audit()["stored"] == resumed.count_events()


@pytest.mark.parametrize("torn", ["manifest.json", "open/events*", "events/*", "index/*"])
def test_a_head_comes_up_on_files_that_a_loss_of_power_tore_and_the_archive_mends_them(
    folder_archive, heads, torn
):
    paper, old, tasks = heads.paper, heads(folder_archive, "a"), []
    for count in (200, 5):
        tasks += [paper.task() for _ in range(count)]
        old.store()
    old.upload()
    next(old.folder.history.glob(torn)).write_bytes(b"")
    new = heads(folder_archive, "a")
    audit = (history := new.store()).audit()
    assert not is_clean(audit) and history.notes and history.count_events(name="telemetry.gap")
    assert audit["written"] == audit["stored"] + audit["lost"] and audit["stored"] == history.count_events()
    new.upload()
    assert finished(history := new.store()) == tasks and is_clean(history.audit())


def test_retention_deletes_the_oldest_ended_clusters_and_nothing_else(archive, tmp_path, monkeypatch):
    papers = [Paper(tmp_path / "home") for _ in range(4)]
    with contextlib.closing(Head(papers[0], archive, tmp_path / "running", 1)) as running:
        running.store()
        running.upload()
    papers[0].crash()
    for paper in papers[1:]:
        uploading.settle(archive, paper.folder, paper.shut_down().history().snapshot)
    for name in (mine := [f"{papers[1].id}/events/mine.parquet", f"{papers[1].id}/notes.txt"]):
        archive.put(name, b"mine")
    retention.prune(archive, "own")
    assert [each.name for each in clusters.known()] == [paper.id for paper in papers]
    monkeypatch.setenv("OBSRAY_ARCHIVE_SIZE", str(int(clusters.known()[-1].commit.bytes * 2.5)))
    retention.prune(archive, "own")
    assert archive.names(papers[1].id) == mine and len(clusters.known()) == 3
    monkeypatch.setenv("OBSRAY_ARCHIVE_AGE", "0")
    retention.prune(archive, papers[2].id)
    assert [(r.entity_id, r.state) for r in clusters.records(clusters.known())] == [
        (papers[0].id, "RUNNING"),
        (papers[2].id, "ENDED"),
    ]


@pytest.mark.parametrize("stored", ["history-format-1", "history-format-2"])
def test_an_earlier_releases_history_is_archived_and_carried_on(folder_archive, tmp_path, stored):
    folder = ClusterFolder(shutil.copytree(HERE / stored, tmp_path / "old"))
    history = History.open(folder)
    uploading.settle(folder_archive, folder, history.snapshot)
    assert list(History.open(locate.find(None)).events()) == list(history.events())
    succession.carry_on(folder, 2)
    carried = History(Pipeline(Folder(folder.history), "old").store.snapshot)
    assert list(carried.events()) == list(history.events()) and carried.audit()["missing_heads"] == []


def test_format_1_opens_and_a_later_or_damaged_one_is_refused(tmp_path, monkeypatch):
    root = shutil.copytree(HERE / "archive-format-1", tmp_path / "archive")
    monkeypatch.setenv("OBSRAY_ARCHIVE", f"file://{root}")
    history = History.open(locate.find(None))
    assert [
        event.cursor // succession.CURSORS_PER_EPOCH for event in history.events(name="task.finished")
    ] == [0, 1]
    assert is_clean(history.audit()) and history.sql("select count(*) from tasks")[0][0].as_py() == 2
    path = max(root.glob("*/commits/*"))
    text = path.read_text()
    for changed, error in (
        (msgspec.json.encode({**msgspec.json.decode(text), "format": 2}).decode(), "newer format"),
        (text[:50], "damaged"),
        (text.replace('"events/', '"../../events/'), "no part of a history"),
    ):
        path.write_text(changed)
        with pytest.raises(HistoryError, match=error):
            locate.find(history.cluster_id)
        with pytest.raises(HistoryError, match=error):
            locate.find(None)
        told = []
        assert clusters.known(told.append) == [] and error in told[0] and history.cluster_id[:8] in told[0]


@pytest.mark.parametrize("is_file", [False, True])
def test_a_folder_that_is_not_there_is_away_and_not_empty(folder_archive, is_file):
    if is_file:
        Path(folder_archive.location.root).touch()
    with pytest.raises(ArchiveAway):
        locate.find("3f9a")
    told = []
    assert clusters.known(told.append) == [] and folder_archive.location.root in told[0]


def test_the_home_is_refused_as_its_own_archive(home, monkeypatch):
    monkeypatch.setenv("OBSRAY_ARCHIVE", f"file://{layout.home()}/")
    with pytest.raises(SettingError, match="OBSRAY_HOME"):
        location.configured()


def test_the_endpoint_in_the_url_wins_over_the_environments(s3_server, monkeypatch):
    bucket, endpoint = s3_server.new_bucket(), s3_server.environment["AWS_ENDPOINT_URL"]
    for variable in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.setenv(variable, "http://127.0.0.1:1")
    Objects(location.parse(f"s3://{bucket}/my%20runs?endpoint_override={endpoint}")).put("a", b"x")
    assert s3_server.keys(bucket) == ["my runs/a"]


def test_a_deleted_file_is_a_loss_until_export_puts_it_back(folder_archive, home):
    paper = Paper(home)
    task = paper.task()
    history = paper.shut_down().history()
    count, file = history.count_events(), history.snapshot.segments("events")[0].file
    uploading.settle(folder_archive, paper.folder, history.snapshot)

    def copy():
        return History.open(reading.one(folder_archive, paper.id))

    def check_lost(audit):
        assert (audit["stored"], audit["lost"], audit["missing_files"]) == (0, count, [file])
        assert not is_clean(audit)

    folder_archive.delete([f"{paper.id}/{file}"])
    check_lost(copy().audit())
    assert history.audit()["archive"]["owed"]["events"] == count and not history.audit()["archive"]["settled"]
    assert f"uploaded {count} events" in run_cli("export").stdout
    assert is_clean(copy().audit()) and finished(copy()) == [task]
    assert "nothing was owed" in run_cli("export").stdout
    assert "holds everything" in run_cli("audit").stdout
    shutil.rmtree(folder_archive.location.root)
    assert history.audit()["archive"]["owed"]["events"] == count
    assert f"uploaded {count} events" in run_cli("export").stdout
    (paper.folder.history / file).unlink()
    check_lost(history.audit())


@pytest.mark.parametrize("secret", ["hunter2hunter2", "hunter2/with+slash", "hunter2%2Fquoted", "hunter2@at"])
def test_a_login_is_kept_apart_from_the_location(secret):
    place = location.parse(f"s3://AKIAKEY:{secret}@bucket/runs/?endpoint_override=localhost:9&scheme=http")
    assert str(place) == "s3://bucket/runs?endpoint_override=localhost:9&scheme=http"
    assert "hunter2" not in repr(place) + place.scrub(f"refused {place.login}")
    assert location.parse(place.secret_text()) == place and place.login[1] == secret.replace("%2F", "/")


@pytest.mark.parametrize(
    "text",
    [
        "ftp://a:hunter2@b/c",
        "s3://",
        "s3:/a:hunter2@b",
        "s3://b?key=hunter2",
        "gs://a:hunter2@b",
        "s3://a:hunter2/b",
    ],
)
def test_a_wrong_url_is_refused_without_being_quoted(text):
    with pytest.raises(SettingError, match="OBSRAY_ARCHIVE") as error:
        location.parse(text)
    assert "hunter2" not in str(error.value)

"""The lease and the tables, on a real PostgreSQL. `tests/clusters/test_heads.py` has whole heads."""

import contextlib
import random
import threading

import pytest
from msgspec.structs import replace

from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.history.journals import JournalReader
from obsray.history.writing import columns
from obsray.runtime.gcs import state_url
from obsray.runtime.gcs.database import NotWritten
from obsray.runtime.gcs.kept_events import KeptEvents
from obsray.runtime.gcs.lease_watch import LeaseWatch
from obsray.runtime.gcs.storage import Storage
from obsray.runtime.gcs.succession import Charter, Replaced
from obsray.telemetry.journal import Journal
from obsray.telemetry.recorder import event
from obsray.telemetry.records import Writer
from obsray.wire.messages import control
from tests.support import heads
from tests.support.waiting import wait_until

database = heads.database
CHARTER = Charter("cluster", "token", 1, "0", "3")
SECONDS = 0.05


def head(name):
    return HeadInfo("cluster", name, f"{name}:1", "", resumable=True, shared=True)


class Rig:
    """A cluster that head `a` has founded."""

    def __init__(self, url, folder, stack):
        from obsray.runtime.gcs import lease

        self.lease, self._url, self._folder, self._stack = lease, url, folder, stack
        assert lease.found(self.server("a"), CHARTER, head("a"), SECONDS)

    def server(self, name, url=None):
        from obsray.runtime.gcs.postgres import Postgres

        server = self._stack.enter_context(contextlib.closing(Postgres(url or self._url, name)))
        server.meanwhile = lambda trouble, waited: None
        return server

    def leased(self, name, epoch=1, url=None):
        return self.lease.Leased(self.server(name, url), replace(head(name), epoch=epoch), SECONDS)

    def storage(self, name, epoch=1, url=None):
        """Each head has a disk of its own."""
        folder, writer = ClusterFolder(self._folder / name / "cluster"), Writer(f"gcs-{name}", "gcs", name, 1)
        for path in (folder.node(name), folder.journals(name)):
            path.mkdir(parents=True)
        leased = self.leased(name, epoch, url)
        self.kept = KeptEvents(leased, folder, writer)
        self.journals = folder.journals(name)
        storage = Storage(leased, Journal(self.journals, writer), kept=self.kept)
        return self._stack.enter_context(contextlib.closing(storage))

    def take_over(self, name):
        server = self.server(name)
        candidate = self.lease.Candidate(server, head(name), SECONDS)
        return wait_until(lambda: candidate.try_to_take(self.lease.read(server)))


@pytest.fixture
def rig(database, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Rig(database.fresh(), tmp_path, stack)


def test_a_replaced_head_can_change_nothing(rig):
    old = rig.storage("a")
    old.save("numbers", "kept", 1)
    old.commit()
    assert not rig.lease.found(rig.server("b"), CHARTER, head("b"), SECONDS)
    assert rig.take_over("b").epoch == 2
    old.save("numbers", "late", 2)
    for change in (old.commit, lambda: old.key_values(control.KvPut("mine", b"late", b""))):
        with pytest.raises(Replaced):
            change()
    new = rig.storage("b", 2)
    assert list(new.load("numbers", int)) == [1]
    assert new.key_values(control.KvKeys("mine")).keys == []


def test_a_head_that_is_paused_inside_a_commit_does_not_keep_the_lease(rig):
    old, inside, wake, outcome = rig.leased("a"), threading.Event(), threading.Event(), []

    def work(sql):
        sql.run("INSERT INTO {prefix}kv VALUES ('mine', ?, ?)", b"late", b"")
        inside.set()
        wake.wait()

    def commit():
        with pytest.raises(Replaced):
            old.write(work)
        outcome.append("replaced")

    (thread := threading.Thread(target=commit)).start()
    inside.wait()
    rig.take_over("b")
    wake.set()
    thread.join()
    assert outcome == ["replaced"]
    assert rig.storage("b", 2).key_values(control.KvKeys("mine")).keys == []


def test_of_two_standbys_that_saw_the_same_lease_one_wins(rig):
    rig.lease.withdraw(rig.server("a"), "a")
    seen = rig.lease.read(rig.server("b"))
    won = [rig.lease.Candidate(rig.server(name), head(name), SECONDS).try_to_take(seen) for name in "bc"]
    assert [each and each.cause for each in won] == ["HANDED_OVER", None]


def test_a_commit_whose_answer_is_lost_takes_effect_once(rig, database):
    with contextlib.closing(heads.Wire(database.port)) as wire:
        storage = rig.storage("a", url=database.url.replace(f":{database.port}/", f":{wire.port}/"))
        wire.lose_answer_to = b"COMMIT"
        assert storage.key_values(control.KvPut("mine", b"key", b"1", overwrite=False)) == control.Flag(False)
        assert wire.lose_answer_to is None
        assert storage.key_values(control.KvGet("mine", b"key")) == control.Blob(b"1")


def test_what_postgres_cannot_hold_is_refused_and_not_waited_for(rig):
    storage = rig.storage("a")
    with pytest.raises(NotWritten, match="NUL"):
        storage.key_values(control.KvPut("with \0", b"key", b""))
    for size in (3_000, 10_000):
        with pytest.raises(NotWritten, match="a key and its namespace may together have about 2,700 bytes"):
            storage.key_values(control.KvPut("mine", random.Random(0).randbytes(size), b""))
    storage.key_values(control.KvPut("mine", longest := random.Random(0).randbytes(2_600), b""))
    assert storage.key_values(control.KvKeys("mine", b"")).keys == [longest]
    assert storage.key_values(control.KvPut("100% ?", b"\xff\0", b"")) == control.Flag(False)
    assert storage.key_values(control.KvKeys("100% ?", b"\xff")).keys == [b"\xff\0"]


def test_events_whose_journal_was_lost_are_written_again_with_their_ids(rig):
    old, ids = rig.storage("a"), []
    for number in range(30):
        ids.append(old.record(event("node.warning", str(number), message="x" * 2000)))
        old.commit()
    min(rig.journals.glob("*.seg")).unlink()  # The aggregator has stored that one.
    rig.kept.trim()
    rig.take_over("b")
    rig.storage("b", 2)
    with contextlib.closing(JournalReader(rig.journals)) as reader:
        (chunk,) = [chunk for chunk in reader.poll(thorough=True) if chunk.records]
    found = {
        f"{chunk.writer.id}:{n}": it.entity_id
        for n, it in enumerate(columns.decode(chunk.records), chunk.first)
    }
    assert 0 < len(found) < 30
    assert list(found.items()) == [(each, str(number)) for number, each in enumerate(ids)][-len(found) :]


@pytest.mark.parametrize("seed", range(20))
def test_no_standby_takes_a_lease_that_its_holder_counts_on(seed):
    rng, watch = random.Random(seed), LeaseWatch()
    now = sure_until = 0.0
    beat, chance = 0, rng.choice([0.01, 0.1, 0.3])
    while True:
        now += rng.choice([0.25, 0.25, 0.25, rng.expovariate(0.3)])
        if rng.random() < chance:
            beat, sure_until = beat + 1, now - rng.random() + 5
        if rng.random() < 0.02:
            watch.lost_sight()
        if watch.has_run_out(beat, 5, now):
            break
    assert now >= sure_until


def test_a_pause_of_the_standby_or_the_server_is_not_the_holders_silence():
    watch = LeaseWatch()
    assert not any(watch.has_run_out(7, 5, now) for now in (0, 0.5, 600))


def test_the_password_is_taken_out_of_the_environment_and_nothing_else():
    url = state_url.completed("postgresql://me@[::1]:5432,db/app?sslmode=require", {"PGPASSWORD": "p@ss"})
    assert url.endswith("require&password=p%40ss")
    assert state_url.shown(url) == "postgresql://[::1]:5432,db/app"
    environment = {
        "PGPASSWORD": "p@ss",
        "OBSRAY_STATE": "x",
        "URL": "postgres://me:p%40ss@db",
        "NAME": "p@ss",
    }
    assert state_url.without_password(environment, url) == {"NAME": "p@ss"}

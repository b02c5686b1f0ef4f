"""However the steps of writes and listings of one folder interleave, they act as if one came after another."""

import functools
import itertools
import os
import random
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow.fs as pafs
import pytest

from obsray.data.datasource import SaveMode
from obsray.data.io import storage
from obsray.data.io.commits import Folder
from obsray.data.io.sink import Written
from obsray.data.runs import transaction
from tests.data.interleaving import Shared, Turns

SEEDS = [*range(150), 296, 316, 339, 674, 1302]
MODES = [SaveMode.APPEND, SaveMode.OVERWRITE, SaveMode.OVERWRITE_PARTITIONS]


def write(folder, label, mode, parts):
    transaction.prepare(folder, create=True)
    begun, files = transaction.Transaction(folder, transaction.new_id()), []
    begun.executions.append(Mock(abandoned=[]))
    begun.open(resumable=False)
    for part in parts:
        name = f"k={part}/{begun.id}_{label}"
        staged = f"_writing_{begun.id}/{begun.id}_{part}" if storage.has_rename(folder.filesystem) else name
        folder.filesystem.open_output_stream(folder.at(staged)).close()
        files.append(Written(name, staged, b"", kinds=["number"]))
    begun.commit(files, mode)


def rows(names):
    return frozenset((int(name[2]), name.rpartition("_")[2]) for name in names)


def in_turn(writes):
    held = set()
    for label, mode, parts in writes:
        if mode != SaveMode.APPEND:
            held = {row for row in held if mode == SaveMode.OVERWRITE_PARTITIONS and row[0] not in parts}
        held |= {(part, label) for part in parts}
    return frozenset(held)


def simulated(monkeypatch, turns, disk):
    shared = Shared(turns, disk)
    clock = SimpleNamespace(
        sleep=lambda _: turns.step(surely=True), monotonic=lambda: 0, time_ns=time.time_ns
    )
    monkeypatch.setattr(transaction, "time", clock)
    monkeypatch.setattr(storage, "os", SimpleNamespace(rmdir=shared.rmdir, urandom=os.urandom))
    monkeypatch.setattr(storage, "sync", lambda *args: None)
    monkeypatch.setattr(storage, "each", lambda filesystem, action, items: list(map(action, items)))
    monkeypatch.setattr(transaction, "_age_of", lambda pid: 1.0)
    return shared, Folder(pafs.PyFileSystem(shared), "/table")


@pytest.mark.parametrize("disk", [True, False], ids=["disk", "object_store"])
def test_writes_and_listings_in_any_order(monkeypatch, disk):
    for seed in SEEDS:
        choices, turns = random.Random(seed), Turns(seed)
        shared, folder = simulated(monkeypatch, turns, disk)
        write(folder, *(old := ("old", SaveMode.APPEND, [0, 1, 2])))
        writes = [
            (label, choices.choice(MODES), choices.sample(range(4), choices.randint(1, 3))) for label in "abc"
        ]

        *ends, first, second = turns.run(
            [*(functools.partial(write, folder, *each) for each in writes), folder.contents, folder.contents]
        )

        assert ends == [None] * 3, seed
        left = [folder.relative(path) for path in shared.files]
        assert sorted(left) == sorted(folder.contents()), seed
        assert rows(left) in {in_turn([old, *order]) for order in itertools.permutations(writes)}, seed
        between = {in_turn([old, *some]) for n in range(4) for some in itertools.permutations(writes, n)}
        assert rows(first) in between and rows(second) in between, seed


def test_many_overwrites_of_a_slow_store_all_get_their_turn(monkeypatch):
    turns = Turns(0, switching=1, most_steps=50_000)
    _, folder = simulated(monkeypatch, turns, disk=False)
    writes = [functools.partial(write, folder, label, SaveMode.OVERWRITE, [0]) for label in "abcdefgh"]
    assert turns.run(writes) == [None] * 8 and len(folder.contents()) == 1


def test_a_folder_that_gains_a_write_during_every_listing_can_be_read(tmp_path, monkeypatch):
    entries = storage.entries

    def append_and_list(*args, **options):
        write_id = transaction.new_id()
        for part in "ab":
            (tmp_path / f"{write_id}_{part}").touch()
        return entries(*args, **options)

    monkeypatch.setattr(storage, "entries", append_and_list)
    names = list(Folder(pafs.LocalFileSystem(), str(tmp_path)).contents())
    assert sum(name.endswith("a") for name in names) == sum(name.endswith("b") for name in names) > 0

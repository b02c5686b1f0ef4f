"""`format-1.sql` is the dump of a GCS that died between committing an event and journalling it."""

import contextlib
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from obsray.history.journals import JournalReader
from obsray.history.writing import columns
from obsray.runtime.gcs.database import Sqlite
from obsray.runtime.gcs.storage import Storage
from obsray.telemetry.journal import Journal
from obsray.telemetry.records import Writer
from obsray.wire.messages import control
from tests.chaos.launch import unshare
from tests.simulation.world import World
from tests.support.programs import ROOT, write_script

keys = st.lists(st.sampled_from(b"\x00a\xfe\xff"), max_size=3).map(bytes)


def opened(folder, writer_id, script=""):
    with contextlib.closing(sqlite3.connect(folder / "gcs.sqlite")) as db:
        db.executescript(script)
    with contextlib.ExitStack() as on_failure:
        journal = on_failure.enter_context(
            contextlib.closing(Journal(folder, Writer(writer_id, "gcs", "node0", 1)))
        )
        storage = Storage(Sqlite(folder / "gcs.sqlite"), journal)
        on_failure.pop_all()
    return contextlib.closing(storage)


def test_format_1_opens_whole_and_its_last_event_is_journalled_once(tmp_path):
    with opened(tmp_path, "first", (Path(__file__).parent / "format-1.sql").read_text()) as storage:
        world = World(0)
        world.load = storage.load
        world.start_gcs()
        assert storage.key_values(control.KvGet("mine", b"key")) == control.Blob(b"value")
    gcs = world.gcs
    assert {name: view.labels for name, view in gcs.nodes.views.live.items()} == {
        "node0": {"zone": "a"},
        "node1": {},
    }
    assert gcs.actors.records.named["space", "kept"].life.state == "ALIVE"
    assert gcs.actors.records.status("actor1").failure.reason == "KILLED"
    assert [(group.spec.name, group.state) for group in gcs.groups.statuses()] == [("gang", "CREATED")]
    assert not gcs.jobs.has_ended("job")

    with opened(tmp_path, "second"), contextlib.closing(JournalReader(tmp_path)) as reader:
        chunks = reader.poll(thorough=True)
    assert [record.name for chunk in chunks for record in columns.decode(chunk.records)] == ["job.running"]


@given(st.lists(keys, max_size=8), keys)
def test_keys_are_found_by_any_prefix(tmp_path_factory, stored, prefix):
    with opened(tmp_path_factory.mktemp("kv"), "first") as storage:
        for key in stored:
            storage.key_values(control.KvPut("mine", key, b""))
        storage.key_values(control.KvPut("other", prefix, b""))
        wanted = sorted({key for key in stored if key.startswith(prefix)})
        assert storage.key_values(control.KvKeys("mine", prefix)).keys == wanted
        assert storage.key_values(control.KvDelete("mine", prefix, by_prefix=True)).keys == wanted
        assert storage.key_values(control.KvKeys("mine")).keys == sorted(set(stored) - set(wanted))


def test_a_later_format_is_refused_by_number(tmp_path):
    with pytest.raises(RuntimeError, match="format 99"):
        opened(tmp_path, "first", "PRAGMA user_version = 99")


def test_what_is_committed_on_a_full_disk_outlives_the_process(tmp_path):
    if not unshare():
        pytest.skip("no small file system can be mounted here")
    script = """
        import contextlib, os, pathlib, sys
        from tests.runtime.gcs.test_storage import opened

        folder = pathlib.Path(sys.argv[1])
        if not os.fork():
            with opened(folder, "first") as storage, open(folder / "filler", "wb", buffering=0) as filler:
                with contextlib.suppress(OSError):
                    while filler.write(bytes(4096)):
                        pass
                for number in range(100):
                    storage.save("numbers", str(number), number)
                    storage.commit()
                os._exit(0)
        os.wait()
        (folder / "filler").unlink()
        with opened(folder, "second") as storage:
            print(sum(storage.load("numbers", int)))
    """
    (disk := tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=16m small "$0" && PYTHONPATH=. exec "$@" "$0"'
    command = [*unshare(), "sh", "-c", mount, disk, sys.executable, write_script(script, tmp_path)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.stdout.strip() == str(sum(range(100))), done.stderr

"""One `fit` at a time has a run's folder."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pyarrow import fs

from obsray import train
from obsray.train import claims, files
from obsray.train.claims import Claim
from obsray.train.storage import StorageError
from tests.support.programs import start_script
from tests.support.runtime import Gate
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")

DRIVER = """
    import sys, tempfile
    from pathlib import Path

    from pyarrow import fs

    import obsray
    from obsray import train
    from obsray.train import claims
    from tests.support.runtime import Gate

    folder, name, kind = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    claims.RENEW_SECONDS = float(sys.argv[4])

    def loop():
        if name == "first":
            Gate(folder).wait()
        with tempfile.TemporaryDirectory() as saved:
            Path(saved, "model").write_text(name)
            train.report({"by": name}, train.Checkpoint.from_directory(saved))

    obsray.init(address="auto")
    if kind == "bucket":
        run = train.RunConfig("run", "b", storage_filesystem=fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem()))
    else:
        run = train.RunConfig("run", folder / "b")
    train.DataParallelTrainer(loop, run_config=run).fit()
"""
TAKEN = "Another `fit` is running"


def driver(tmp_path, name, kind, renew=1):
    return start_script(DRIVER, tmp_path, tmp_path, name, kind, renew, stderr=subprocess.PIPE)


def test_another_thread_and_another_process_are_refused_and_the_first_goes_on(tmp_path):
    def loop():
        gate.wait()
        train.report({"by": "thread"})

    gate, run = Gate(tmp_path), train.RunConfig("run", tmp_path / "b")
    (tmp_path / "link").symlink_to("b")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(train.DataParallelTrainer(loop, run_config=run).fit)
        try:
            gate.reached()
            with pytest.raises(StorageError, match=TAKEN):
                train.DataParallelTrainer(
                    lambda: None, run_config=train.RunConfig("run", tmp_path / "link")
                ).fit()
            (tmp_path / "b/run/.lock").read_bytes()  # As a backup does.
            for kind in ("disk", "bucket"):
                with driver(tmp_path, "second", kind, renew=3) as second:
                    assert TAKEN in second.communicate(timeout=120)[1]
        finally:
            gate.open()
    assert first.result().metrics == {"by": "thread"} and first.result().error is None
    assert sorted(os.listdir(tmp_path / "b/run")) == ["result.json", "settings.json"]


FORKS = """
    import os, sys

    from pyarrow import fs

    from obsray.train.claims import Claim

    with Claim(fs.LocalFileSystem(), sys.argv[1]):
        if os.fork() == 0:
            print("forked")
        sys.stdin.read()
        os._exit(0)
"""


def test_a_killed_driver_leaves_its_disk_free_at_once_though_its_child_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "RENEW_SECONDS", 3600)
    folder = tmp_path / "run"
    with start_script(FORKS, tmp_path, folder, stdin=subprocess.PIPE) as first:
        assert first.stdout.readline() == "forked\n"
        os.kill(first.pid, signal.SIGKILL)
        first.wait()
        assert {".driver", ".lock"} <= set(os.listdir(folder))
        with Claim(fs.LocalFileSystem(), str(folder)) as claim:
            assert claim.holds()
    assert not {".driver", ".lock"} & set(os.listdir(folder))


def test_a_lock_does_not_let_a_driver_past_one_that_came_by_another_way(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "RENEW_SECONDS", 2.0)
    disk = fs.LocalFileSystem()
    with Claim(fs.SubTreeFileSystem(str(tmp_path), disk), "run") as first:
        with pytest.raises(StorageError, match=TAKEN), Claim(disk, str(tmp_path / "run")):
            pass
        assert first.holds()


def test_a_driver_whose_mark_is_overwritten_as_it_starts_does_not_start(tmp_path, monkeypatch):
    def write(filesystem, path, data):
        (tmp_path / path).write_text("one that came at the same moment")

    monkeypatch.setattr(files, "write", write)
    bucket = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    with pytest.raises(StorageError, match=TAKEN), Claim(bucket, "run"):
        pass
    assert os.listdir(tmp_path / "run") == [".driver"]


def test_a_driver_that_wakes_after_another_took_over_commits_nothing(tmp_path):
    gate, folder = Gate(tmp_path), tmp_path / "b/run"
    with driver(tmp_path, "first", "bucket") as first:
        gate.reached()
        last = (folder / ".driver").read_text()
        wait_until(lambda: (folder / ".driver").read_text() != last)  # So that it is paused between renewals.
        first.send_signal(signal.SIGSTOP)
        try:
            with driver(tmp_path, "second", "bucket") as second:
                assert second.wait(120) == 0
            left = {path: path.read_bytes() for path in folder.glob("*.*") if path.is_file()}
            gate.open()
            wait_until(lambda: len(list(folder.glob("checkpoint_*/model"))) == 2)
        finally:
            first.send_signal(signal.SIGCONT)
        assert "Another `fit` has taken over" in first.communicate(timeout=120)[1]
    assert {path: path.read_bytes() for path in folder.glob("*.*") if path.is_file()} == left
    result = train.Result.from_path(folder)
    assert (
        result.metrics == {"by": "second"} and Path(result.checkpoint.path, "model").read_text() == "second"
    )

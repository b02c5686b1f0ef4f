"""One `fit` at a time has a run's folder."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pyarrow import fs

from obsray import train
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
    claims.RENEW_SECONDS = 1.0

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


def driver(tmp_path, name, kind):
    return start_script(DRIVER, tmp_path, tmp_path, name, kind, stderr=subprocess.PIPE)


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
            with driver(tmp_path, "second", "disk") as second:
                assert TAKEN in second.communicate(timeout=120)[1]
        finally:
            gate.open()
    assert first.result().metrics == {"by": "thread"} and first.result().error is None
    assert sorted(os.listdir(tmp_path / "b/run")) == ["result.json", "settings.json"]


def test_a_killed_driver_leaves_the_folder_free(tmp_path):
    with driver(tmp_path, "first", "disk") as first:
        Gate(tmp_path).reached()
        first.kill()
        first.wait()
    with Claim(fs.LocalFileSystem(), str(tmp_path / "b/run")) as claim:
        assert claim.mark is None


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
        assert TAKEN in first.communicate(timeout=120)[1]
    assert {path: path.read_bytes() for path in folder.glob("*.*") if path.is_file()} == left
    result = train.Result.from_path(folder)
    assert (
        result.metrics == {"by": "second"} and Path(result.checkpoint.path, "model").read_text() == "second"
    )

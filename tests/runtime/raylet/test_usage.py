import mmap
import os
from unittest.mock import Mock

from obsray.runtime.raylet import usage
from obsray.telemetry.records import UsageRecord
from obsray.wire.call_progress import CallProgress


def test_a_row_names_a_task_that_began_after_the_raylet_asked_for_it(monkeypatch):
    rows, progress = [], CallProgress(mmap.mmap(-1, 4096), 0)
    monkeypatch.setattr(usage.recorder, "append", rows.append)
    monkeypatch.setattr(usage, "metrics", Mock())
    asked = UsageRecord(0, os.getpid(), "worker", "job", "worker")
    usage.note_running(asked, progress)
    progress.note("a" * 32, 2, "late")
    usage.Usage("node", [])._look([usage.Subject(asked, progress=progress)])
    (row,) = rows
    assert (row.task_id, row.attempt, row.label, row.running, row.calls) == ("a" * 32, 2, "late", 1, 1)

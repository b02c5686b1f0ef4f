"""Which long waits the sampler calls stuck."""

import os
import subprocess
import sys
import threading

import pytest

from obsray.base import consumption
from obsray.telemetry.profiling import stillness
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("line", "stands_by"),
    [
        ("input('go?')", True),
        ("for line in sys.stdin:", True),
        ("signal.pause()", True),
        ("peer.recv(1)", False),
    ],
)
def test_a_driver_may_wait_for_a_person_or_a_signal(tmp_path, line, stands_by):
    (script := tmp_path / "etl.py").write_text(line)
    assert stillness.stands_by((("main", str(script), 1, 1),)) == stands_by


def test_a_child_that_needs_little_cpu_is_seen_to_run():
    def used():
        return consumption.children_cpu_seconds(os.getpid(), threading.get_native_id())

    assert stillness.waits_for_child((("_try_wait", subprocess.__file__, 1, 1),))
    command = [sys.executable, "-c", "while input(): print(flush=True)"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        before = used()
        child.stdin.write(b"go\n\n")
        child.stdout.readline()
        wait_until(lambda: used() != before)

"""The parent of a job's entrypoint, which sees to it that none of the job's processes is left.

It adopts their orphans, so a daemon that the job forks off is still found. It ends them all when the
entrypoint exits or its own standard input closes, which also happens if whoever started it is killed.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time

import psutil

from obsray.base import system


def main() -> int:
    order = json.loads(sys.stdin.buffer.readline())
    system.adopt_orphans()
    woken, _ = system.signal_pipe([signal.SIGCHLD, signal.SIGTERM])
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    entrypoint = subprocess.Popen(
        order["command"], shell=True, executable=shutil.which("bash"), env=order["env"], cwd=order["cwd"],
        stdin=subprocess.DEVNULL, start_new_session=True,
    )  # fmt: skip
    while entrypoint.returncode is None:
        ready = select.select([sys.stdin, woken], [], [])[0]
        if sys.stdin in ready or signal.SIGTERM in os.read(woken, 4096):
            break
        _reap(entrypoint)
    _end_all(entrypoint, order["grace"])
    status = entrypoint.returncode or 0
    return status if status >= 0 else 128 - status


def _reap(entrypoint: "subprocess.Popen[bytes]") -> bool:
    """Collect the children that have ended, and say whether any is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == entrypoint.pid:
                entrypoint.returncode = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _end_all(entrypoint: "subprocess.Popen[bytes]", grace: float) -> None:
    deadline = time.monotonic() + grace
    if _reap(entrypoint):
        _signal_all(signal.SIGTERM)
    while _reap(entrypoint) and time.monotonic() < deadline + 30:
        if time.monotonic() > deadline:
            _signal_all(signal.SIGKILL)
        time.sleep(0.02)


def _signal_all(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


if __name__ == "__main__":
    sys.exit(main())

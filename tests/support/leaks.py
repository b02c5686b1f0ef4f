"""What a test has left behind. Its processes are known by a mark in their environment."""

import contextlib
import os
import signal
import threading
from pathlib import Path

import psutil

from tests.support.waiting import wait_until

MARK = "OBSRAY_TEST_MARK"


def marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                found.append(process)
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_all(processes):
    """Stopped first, so that none can say a word about another's death."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    wait_until(lambda: all(is_gone(process.pid) for process in processes))


def runtime_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("obsray")]


def shared_memory_files():
    return sorted(Path("/dev/shm").glob("*obsray*"))


def internal_errors(home):
    """Exceptions that a daemon survived."""
    texts = (path.read_text(errors="replace") for path in Path(home).glob(".private/*/nodes/*/*.err"))
    return [text for text in texts if "obsray: internal error" in text]

import os
import signal
import subprocess
import sys
import time

import psutil

from tests.support.waiting import wait_until

WAITER = """
import signal
from obsray.base import system

signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
while not (received := system.await_signal({signal.SIGTERM}, 0.01)):
    print("nothing", flush=True)
print(received.si_signo, received.si_pid)
"""


def test_a_wait_for_a_signal_ends_with_that_signal_and_not_with_a_pause():
    with subprocess.Popen([sys.executable, "-c", WAITER], stdout=subprocess.PIPE, text=True) as waiter:
        process = psutil.Process(waiter.pid)
        assert waiter.stdout.readline() == "nothing\n"
        for _ in range(5):
            process.suspend()
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
            time.sleep(0.05)  # Its timeout passes while it is stopped.
            process.resume()
            wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
        waiter.terminate()
        assert waiter.stdout.read().splitlines()[-1] == f"{signal.SIGTERM:d} {os.getpid()}"

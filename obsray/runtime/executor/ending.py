"""How a worker exits: as Python does, within a deadline. Any thread may ask, any number of times."""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import itertools
import os
import sys
import traceback
from typing import TYPE_CHECKING, Any, NoReturn

from obsray.base import exceptions, settings
from obsray.base.backoff import Backoff
from obsray.runtime.executor import output
from obsray.runtime.executor.running import ActorExit
from obsray.wire.messages.base import Failure
from obsray.wire.messages.leases import ActorEnding

if TYPE_CHECKING:
    from obsray.runtime.executor.executor import Executor

_RECHECK = Backoff(0.05, 1.0)
_FILES = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
_HURRIED_SECONDS = 2.0
"""The deadline of a worker that exits with an error. Its task is retried only once it has gone."""


class Ending:
    """Whether this worker is on its way out, and with which code."""

    def __init__(self, executor: "Executor") -> None:
        self.retiring = False
        """It begins no more tasks."""
        self.code: int | None = None
        self._executor = executor
        self._inner_files: list[object] = []
        self._pid = os.getpid()
        self._requests = itertools.count()
        atexit.register(self._leave_cluster)  # First, so that it runs after the user's.

    def is_dispensable(self) -> bool:
        """On the I/O thread."""
        executor, session = self._executor, self._executor.session
        return not (
            executor.running or executor.replies.handoffs or session.loop.inbox or session.owner.is_needed
        )

    def retire(self, checks: int = 1) -> None:
        """On the I/O thread."""
        self.retiring = True
        if not self._executor.progress.busy and self.is_dispensable():
            self.request(0)
        else:
            self._executor.session.later(_RECHECK.delay(checks), lambda: self.retire(checks + 1))

    def request(self, code: int) -> None:
        """Have the main thread end the process, once it is between calls."""
        if next(self._requests):
            return
        self.retiring, self.code = True, code
        deadline = settings.EXIT_DEADLINE.get()
        self._executor.progress.begin_exit(deadline)
        # Its stacks go to the worker's output, and say what held it up.
        faulthandler.dump_traceback_later(min(max(deadline, 0.01), 1e8), exit=True, file=2)
        if code:
            self._executor.session.later(_HURRIED_SECONDS, lambda: os._exit(code))
        self._executor.loop.soon(sys.exit, code)

    def exit(self, code: int) -> NoReturn:
        """From a call: unwind this thread, and end the process."""
        output.flush_lines()
        self.request(code)
        raise SystemExit(code)

    def exit_from_code(self, request: SystemExit) -> NoReturn:
        """A call raised `SystemExit`. An actor that exits with 0 meant to, and is not restarted."""
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
        if self.code is None and isinstance(request.code, str):
            print(request.code, file=sys.stderr)
        self.end_if_forked(code)
        if self.code is None and self._executor.actor is not None and code == 0:
            how = "exit_actor()" if isinstance(request, ActorExit) else "sys.exit(0)"
            self.announce(ActorEnding(Failure("KILLED", f"it called {how}")))
        self.exit(code)

    def end_if_forked(self, code: int, error: BaseException | None = None) -> None:
        """A child that a call has forked has nothing to return to: it ends where a script's would."""
        if os.getpid() != self._pid:
            if error is not None:
                traceback.print_exception(error)
            _exit_python(code)

    def announce(self, ending: ActorEnding) -> None:
        """Callers fail what they have no reply to as soon as they hear this, so the replies go first."""
        for caller in list(self._executor.callers):
            caller.connection.wait_until_sent(_HURRIED_SECONDS)
        self._executor.session.tell_raylet(ending)

    def finish(self) -> NoReturn:
        """On the main thread, with no call on its stack. Threads that are waited for can still use the cluster."""
        self.request(1)
        self._flush_files()
        try:
            self._executor.shut_down()
        except BaseException:
            traceback.print_exc()
        _exit_python(self.code or 0)

    def _flush_files(self) -> None:
        """The collector may close the file under a buffer before the buffer, or not come to either. So flush them
        now, and keep the inner layers for the outer ones to close."""
        files: list[Any] = [each for each in gc.get_objects() if type(each) in _FILES]
        for file in files:
            with contextlib.suppress(Exception):  # It may be closed, or wrap an object of the user's.
                if file.writable():
                    file.flush()
                    self._inner_files.append(file.buffer if type(file) is io.TextIOWrapper else file.raw)

    def _leave_cluster(self) -> None:
        session = self._executor.session
        if session.ended is None:
            self._flush_files()
            self._executor.let_go()
            with contextlib.suppress(exceptions.RayError):
                output.flush_lines(of_all_threads=True)
            failure = Failure("OWNER_DIED", "the worker that submitted it exited")
            session.post(session.end, failure, exceptions.RaySystemError("the worker is exiting"))
            session.close()


def _exit_python(code: int) -> NoReturn:
    # Returning would run the `finally` blocks of the process that this one was forked from.
    ctypes.pythonapi.Py_Exit(code)
    os._exit(code)

"""How a worker exits. Any thread may ask, any number of times."""

import atexit
import contextlib
import os
import sys
import threading
import traceback
from typing import TYPE_CHECKING, NoReturn

from obsray import exceptions
from obsray.telemetry import recorder
from obsray.transport.messages.base import Done, Failure
from obsray.transport.messages.leases import ActorEnding
from obsray.worker import output
from obsray.worker.running import ActorExit

if TYPE_CHECKING:
    from obsray.worker.executor import Executor

_CHECK_SECONDS = 0.05
_LONGEST_CHECK = 1.0


class Ending:
    def __init__(self, executor: "Executor") -> None:
        self.retiring = False
        self._executor = executor
        self._exiting = threading.Lock()

    def is_dispensable(self) -> bool:
        """Ownership never moves, so a worker stays for as long as others need what it owns."""
        executor, session = self._executor, self._executor.session
        owns_actor = any(queue.owned for queue in session.actors.values())
        return not (
            executor.running
            or executor.handoffs
            or session.tasks.live
            or session.references.needed_by_others
            or owns_actor
        )

    def retire(self, pause: float = _CHECK_SECONDS) -> None:
        """On the session's thread."""
        self.retiring = True
        if self.is_dispensable() and not self._executor.slate.busy:
            self._executor.loop.soon(self.exit, 0)
        else:
            self._executor.session.loop.later(pause, lambda: self.retire(min(pause * 2, _LONGEST_CHECK)))

    def exit_from_code(self, request: SystemExit) -> NoReturn:
        """A call raised `SystemExit`. An actor that exits with 0 meant to, and is not restarted."""
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
        if isinstance(request.code, str):
            print(request.code, file=sys.stderr)
        if self._executor.actor is not None and code == 0:
            how = "exit_actor()" if isinstance(request, ActorExit) else "sys.exit(0)"
            self._executor.session.raylet.send(ActorEnding(Failure("KILLED", f"it called {how}")))
        self.exit(code)

    def exit(self, code: int) -> NoReturn:
        self._exiting.acquire()
        session = self._executor.session
        try:
            if self._executor.actor is not None:
                self._executor.actor.shut_down()
            atexit._run_exitfuncs()
        except BaseException:
            traceback.print_exc()
        with contextlib.suppress(Exception):
            output.flush_lines()
            session.end(
                Failure("OWNER_DIED", "the worker that submitted it exited"),
                exceptions.RaySystemError("the worker is exiting"),
            )
            recorder.close_journal()
            session.raylet.send_through(Done())
        os._exit(code)

"""The loop of a session's I/O thread, and how the user's threads hand work to it.

Only this thread changes the owner's state. Any other thread appends a command to the inbox, which is one step
that nothing can cut in two. So Ctrl-C, a signal's handler or a finalizer may strike anywhere in a call of the
API, and may itself call the API and wait, without leaving anything half done or locked.
"""

import gc
import operator
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from obsray.wire.connection import DirectWrite
from obsray.wire.loop import Command, Loop

_NO_COLLECTION = 20_000_003
"""A threshold that no step reaches, and that no program sets."""


class SessionLoop(Loop):
    """Each step runs the commands in the inbox, in order, before it looks at any socket or timer."""

    def __init__(self) -> None:
        super().__init__()
        self.thread_id: int | None = None
        self.turn: object = None
        """`None` during a step, and a new object after each."""
        self.inbox: deque[Command] = deque()
        self._threshold = gc.get_threshold()[0]

    @property
    def in_step(self) -> bool:
        """Whether the calling code was started by one of this loop's own handlers."""
        return self.turn is None and threading.get_ident() == self.thread_id

    def post(self, action: Callable[..., object], *args: Any) -> None:
        self._enqueue(self.inbox, (action, args))

    def deferred(self, action: Callable[[Any], object], argument: Any) -> Callable[[], object]:
        """A function that does what `post` does, once, and runs no Python code."""
        steps = (partial(self.inbox.append, (action, (argument,))), self._wake)
        return partial(list, map(operator.call, steps))

    def post_and_write(self, command: Command, write: DirectWrite, turn: object) -> bool:
        """Queue a command that begins with `write.stop()`, and write its frame from this thread if that is safe.

        It is safe if no step has run since `turn` was read and no other command comes first: then the state from
        which the frame was made is the state that the command will find. If the whole frame is written, the
        loop is left asleep until its next message. That saves a hand-over between threads on each call.
        """
        written = False
        try:
            self.inbox.append(command)
            if len(self.inbox) == 1 and write.connection.idle and turn is self.turn is not None:
                written = write.attempt()
        finally:
            if not written:
                self._wake()
        return written

    def run(self) -> None:
        self.thread_id = threading.get_ident()
        super().run()

    def run_until(self, done: Callable[[], bool], timeout: float | None) -> None:
        """For a finalizer that the garbage collector runs on this thread between two steps, and that waits."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        timer = None if timeout is None else self.later(min(timeout, 1e6), int)
        while not (done() or self.stopped or time.monotonic() >= deadline):
            self.step()
        if timer is not None:
            timer.cancel()
        self._wake()

    def allow_collection(self) -> None:
        if gc.get_threshold()[0] == _NO_COLLECTION:
            gc.set_threshold(self._threshold)

    def _has_work(self) -> bool:
        return bool(self.inbox or self._ready)

    def _handle(self, events: list[tuple[int, int]]) -> None:
        # A collection in the middle of a step would run the user's finalizers there, where they could not wait.
        if (threshold := gc.get_threshold()[0]) != _NO_COLLECTION:
            self._threshold = threshold
        gc.set_threshold(_NO_COLLECTION)
        self.turn = None
        try:
            if self.inbox:
                self._run_queued(self.inbox)
            Loop._handle(self, events)
        finally:
            self.turn = object()
            self.allow_collection()

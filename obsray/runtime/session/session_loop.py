"""The loop of a session's I/O thread, and how the user's threads hand work to it.

Only this thread changes the owner's state. Any other thread appends a command to the inbox, which is one step
that nothing can cut in two. So Ctrl-C, a signal's handler or a finalizer may strike anywhere in a call of the
API, and may itself call the API and wait, without leaving anything half done or locked.
"""

import gc
import heapq
import operator
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from obsray.base import system
from obsray.wire.connection import Connection, DirectExchange, DirectWrite
from obsray.wire.loop import Command, Loop, Timer, receive_buffer

_NO_COLLECTION = 20_000_003
"""A threshold that no step reaches, and that no program sets."""
_PATROL_SECONDS = 0.01
"""The longest that a reply for which nobody waits may lie in a muted socket."""


class SessionLoop(Loop):
    """Each step runs the commands in the inbox, in order, before it looks at any socket or timer."""

    def __init__(self) -> None:
        super().__init__()
        self.thread_id: int | None = None
        self.turn: object = None
        """`None` during a step, and a new object after each."""
        self.inbox: deque[Command] = deque()
        self.reader: object = None
        """Set while another thread reads one of this loop's sockets in its place."""
        self.relieved = system.Wakeup()
        """Tells that thread that the loop has taken over."""
        self.muted: set[Connection] = set()
        """Those that it has read. Their sockets do not wake the loop until its next step."""
        self.patrols = False
        """It takes a step now and then, so that a thread which makes one call after another can leave it asleep."""
        self._stood_in = False
        self._threshold = gc.get_threshold()[0]

    @cached_property
    def spare_buffer(self) -> Any:
        """For that thread to read into."""
        return receive_buffer()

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
                if self.patrols and write.connection not in self.muted and isinstance(write, DirectExchange):
                    self.mute(write)  # On a busy machine, the answer often comes before the write returns.
                written = write.attempt()
        finally:
            if not written:
                self._wake()
        return written

    def mute(self, exchange: DirectExchange) -> None:
        """Its command must be in the inbox."""
        self.muted.add(exchange.connection)
        exchange.mute()

    def stand_in(self, read: Callable[..., bool], *args: Any) -> None:
        """Call `read` if only one command is queued, and no other thread reads. It says whether it did the work."""
        mine, done = object(), False
        try:
            # No call is made in this line, so no other thread runs in the middle of it.
            self.reader = self.reader or mine
            self._stood_in = True
            done = self.reader is mine and len(self.inbox) == 1 and read(*args)
        finally:
            try:
                if not (done and self.patrols):
                    self._wake()
            finally:
                if self.reader is mine:
                    self.reader = None

    def take_back(self, command: Command) -> None:
        """Remove a command whose work is done. To a thread that has made a frame meanwhile, that counts as a step."""
        turn = object()
        self.turn = self.turn and turn
        try:  # noqa: SIM105
            self.inbox.remove(command)
        except ValueError:
            pass  # The loop has taken it.

    def close(self) -> None:
        super().close()
        self.relieved.close()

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

    def _watch_again(self) -> None:
        while self.muted:
            self.muted.pop().watch_again()
        if not self.patrols:
            self._patrol()

    def _patrol(self) -> None:
        self.patrols, self._stood_in = self._stood_in, False
        if self.patrols:
            heapq.heappush(
                self._timers, (time.monotonic() + _PATROL_SECONDS, next(self._order), Timer(self._patrol))
            )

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
            if self.muted:
                self._watch_again()
            Loop._handle(self, events)
        finally:
            self.turn = object()
            self.allow_collection()

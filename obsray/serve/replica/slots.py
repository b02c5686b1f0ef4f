"""`max_ongoing_requests`, enforced over all callers."""

import asyncio
import collections
import threading
import time

from obsray.serve import telemetry
from obsray.serve.context import DeploymentID
from obsray.serve.series import LoadMeter, Series


class Slots:
    """Counts running requests, and keeps the others in line. It belongs to the replica's event loop."""

    def __init__(self, key: DeploymentID) -> None:
        self.limit = 1
        self.ongoing = 0
        self.closed = False
        self.last_arrival = 0.0
        self._line: collections.deque[asyncio.Future[bool]] = collections.deque()
        self._meter: LoadMeter | None = None
        self._meter_lock = threading.Lock()
        self._gauge = telemetry.ongoing.labels(telemetry.labels(key))
        self._gauge.set(0)

    def configure(self, limit: int, look_back: float | None) -> None:
        self.limit = limit
        if look_back != (self._meter and self._meter.look_back):
            self._meter = LoadMeter(time.monotonic(), look_back) if look_back else None
        self._count(0)
        self._admit()

    def try_enter(self) -> bool:
        if self.closed or self.ongoing >= self.limit:
            return False
        self._count(1)
        return True

    async def wait_in_line(self, patience: float) -> bool:
        if self.closed:
            self.last_arrival = time.monotonic()
            return False
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[bool] = loop.create_future()
        self._line.append(turn)
        timer = loop.call_later(patience, lambda: None if turn.done() else turn.set_result(False))
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.result():
                self.leave()
            raise
        finally:
            timer.cancel()
            if turn in self._line:
                self._line.remove(turn)

    def leave(self) -> None:
        self._count(-1)
        if self._line:
            self._admit()

    def close(self) -> None:
        self.closed, self.last_arrival = True, time.monotonic()
        while self._line:
            if not (turn := self._line.popleft()).done():
                turn.set_result(False)

    def load(self) -> Series:
        """Called from another thread, so that a blocked loop still reports."""
        with self._meter_lock:
            return self._meter.series(time.monotonic()) if self._meter else []

    def _admit(self) -> None:
        while self._line and self.ongoing < self.limit:
            if not (turn := self._line.popleft()).done():
                self._count(1)
                turn.set_result(True)

    def _count(self, change: int) -> None:
        self.ongoing += change
        self._gauge.set(self.ongoing)
        if self._meter is not None:
            with self._meter_lock:
                self._meter.set(time.monotonic(), self.ongoing)

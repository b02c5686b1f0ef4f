"""Progress bars that work inside tasks.

A worker cannot redraw the driver's terminal, so a bar prints a line now and then, and one when it closes. Like
all output, the lines reach the driver and the history, each with its task.
"""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Self

from obsray.base import formatting

safe_print = print


class tqdm:
    """Counts steps, and prints the count at most every `flush_interval_s`. One thread at a time may use it."""

    DEFAULT_FLUSH_INTERVAL_SECONDS = 5.0

    def __init__(
        self,
        iterable: Iterable[Any] | None = None,
        desc: str | None = None,
        total: int | None = None,
        unit: str | None = None,
        position: int | None = None,
        flush_interval_s: float | None = None,
    ) -> None:
        self.n = 0
        self.total = len(iterable) if total is None and isinstance(iterable, Sized) else total
        self._iterable, self._description, self._unit = iterable, desc, unit or "it"
        self._interval = self.DEFAULT_FLUSH_INTERVAL_SECONDS if flush_interval_s is None else flush_interval_s
        self._began = self._printed = time.monotonic()
        self._closed = False

    def set_description(self, desc: str) -> None:
        self._description = desc

    def update(self, n: int = 1) -> None:
        self.n += n
        self.refresh()

    def refresh(self) -> None:
        if not self._closed and time.monotonic() - self._printed >= self._interval:
            self._print()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._print()

    def _print(self) -> None:
        self._printed = time.monotonic()
        count = f"{self.n / self.total:.0%} {self.n}/{self.total}" if self.total else str(self.n)
        line = f"{count} {self._unit} in {formatting.seconds(self._printed - self._began)}"
        print(f"{self._description}: {line}" if self._description else line, file=sys.stderr, flush=True)

    def __iter__(self) -> Iterator[Any]:
        if self._iterable is None:
            raise ValueError("this bar was not given anything to iterate over")
        with self:
            for item in self._iterable:
                yield item
                self.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

"""A connection to PostgreSQL that waits out the server's absence."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from obsray.runtime.gcs import state_url
from obsray.runtime.gcs.database import NotWritten

T = TypeVar("T")

_LOOK_SECONDS = 0.25
_ANSWER_SECONDS = 2.0
"""How long a connection may be silent before another is tried. It doubles while the server takes connections."""


class Unreachable(ConnectionError):
    """The server did not do the work. The text names the server, and never the password."""


def _give_up(trouble: str, waited: float) -> None:
    if trouble:
        raise Unreachable(trouble)


class Postgres:
    """Does each piece of work on a thread of its own, so that its caller can go on showing that it is alive.

    One thread calls `do`. While that waits, it calls `meanwhile` with what has gone wrong, if anything has, and the
    seconds so far. The work is tried again until `meanwhile` raises, which by default it does at the first failure.
    """

    def __init__(self, url: str, node_id: str) -> None:
        self.meanwhile: Callable[[str, float], None] = _give_up
        self.on_connect: Callable[[], None] = lambda: None
        self.failures = 0
        self.place = state_url.shown(url)
        try:
            options = conninfo_to_dict(url)
        except psycopg.Error:  # Its text quotes the URL.
            raise Unreachable(
                f"the URL of {self.place} has an unknown option, or a % that escapes nothing"
            ) from None
        self._options: dict[str, Any] = {
            "connect_timeout": 2,
            **options,
            "application_name": f"obsray-{node_id}",
        }
        self._connection: psycopg.Connection[Any] | None = None
        self._socket: socket.socket | None = None
        self._thread = ThreadPoolExecutor(1, "postgres")
        self._asked_at: float | None = None

    def do(self, work: Callable[[], T]) -> T:
        began, patience, trouble = time.monotonic(), _ANSWER_SECONDS, ""
        while True:
            running, timed_out = self._thread.submit(self._attempt, work), False
            while not wait([running], _LOOK_SECONDS).done:
                if (asked := self._asked_at) and time.monotonic() - asked > patience and not timed_out:
                    timed_out, patience = True, patience * 2
                    self._interrupt()
                self.meanwhile(trouble, time.monotonic() - began)
            try:
                return running.result()
            except psycopg.errors.ProgramLimitExceeded as error:
                limit = "a key and its namespace may together have about 2,700 bytes in PostgreSQL"
                raise NotWritten(f"{limit} ({error.diag.message_primary})") from None
            except psycopg.DataError as error:
                raise NotWritten(str(error).partition("\n")[0]) from None
            except psycopg.Error as error:
                how = "it does not answer" if timed_out else " ".join(str(error).partition("\n")[0].split())
                trouble = f"cannot use {self.place}: {how}"
            self.failures += 1
            self._disconnect()
            self.meanwhile(trouble, time.monotonic() - began)
            time.sleep(min(_LOOK_SECONDS, time.monotonic() - began))

    def transaction(self) -> contextlib.AbstractContextManager[object]:
        """This and the next two are for `work`."""
        assert self._connection is not None
        return self._connection.transaction()

    def run(self, statement: str, *values: object) -> list[Any]:
        assert self._connection is not None
        cursor = self._connection.execute(_translated(statement), values, binary=True)
        return cursor.fetchall() if cursor.description else []

    def run_for_each(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        assert self._connection is not None
        if len(rows) == 1:
            self.run(statement, *rows[0])
        elif rows:
            self._connection.cursor().executemany(_translated(statement), rows)

    def end_connections_of(self, node_id: str) -> None:
        """A head that was paused or cut off in the middle of a commit would hold its locks for ever."""
        with contextlib.suppress(psycopg.errors.InsufficientPrivilege):
            self.run(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE application_name = ? AND pid <> pg_backend_pid()",
                f"obsray-{node_id}",
            )

    def close(self) -> None:
        self._disconnect()
        self._thread.shutdown(wait=False)

    def _attempt(self, work: Callable[[], T]) -> T:
        is_new = self._connection is None
        if self._connection is None:
            self._connection = psycopg.connect(autocommit=True, **self._options)
            self._socket = socket.socket(fileno=os.dup(self._connection.fileno()))
        self._asked_at = time.monotonic()
        try:
            if is_new:
                self.run("SET idle_in_transaction_session_timeout = '5s'")
                self.on_connect()
            return work()
        finally:
            self._asked_at = None

    def _interrupt(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _disconnect(self) -> None:
        for each in (self._connection, self._socket):
            if each is not None:
                each.close()
        self._connection = self._socket = None


def _translated(statement: str) -> bytes:
    return statement.format(prefix="obsray_").replace("?", "%s").encode()

"""Users' SQL, run in a process of its own so that its time and memory can be limited for certain.

DuckDB's own limit does not count all that a query allocates, and not all of its functions can be interrupted.
"""

import contextlib
import csv
import datetime as dt
import io
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, Literal

import msgspec

from obsray.base import arrow_imports, formatting, procfs, system, terminal
from obsray.base.layout import ClusterFolder
from obsray.history.archive import reading
from obsray.history.clusters import Kept
from obsray.history.model import HistoryError, QueryError
from obsray.telemetry.catalogue.dashboard import DASHBOARD_SQL_MEMORY, DASHBOARD_SQL_TIMEOUT

MOST_ROWS = 1000
"""On the page. A download has them all."""
MOST_BYTES = {"json": 8 << 20, "csv": 128 << 20}
_CHECK_EVERY = 0.01
_REFUSED = 3
_ELSEWHERE = "Narrow it, or run it with `obsray sql`, which has no such limit."
_room = threading.Semaphore(2)

Form = Literal["json", "csv"]


class Rows(msgspec.Struct):
    """The first rows of an answer."""

    names: list[str]
    rows: list[list[Any]]
    is_cut: bool


def rows(folder: Kept, statement: str) -> Rows:
    return msgspec.json.decode(run(folder, statement, "json"), type=Rows)


def run(folder: Kept, statement: str, form: Form) -> bytes:
    if not _room.acquire(blocking=False):
        raise QueryError("two other queries are running. Try again when one has ended.")
    place = str(folder.history.absolute()) if isinstance(folder, ClusterFolder) else folder.name
    command = [sys.executable, "-P", "-m", __name__, place, form, str(os.getpid())]
    try:
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as answer:
            given.write(statement.encode(errors="replace"))
            given.seek(0)
            with subprocess.Popen(command, stdin=given, stdout=answer) as process:
                try:
                    _watch(process, answer.fileno(), MOST_BYTES[form])
                finally:
                    process.kill()
            answer.seek(0)
            content = answer.read()
    finally:
        _room.release()
    if process.returncode == _REFUSED:
        raise QueryError(content.decode())
    if process.returncode:
        raise QueryError(f"the query's process {system.describe_exit(process.returncode)[0]}.")
    return content


def _watch(process: subprocess.Popen[bytes], answer: int, most_bytes: int) -> None:
    seconds, memory = DASHBOARD_SQL_TIMEOUT.get(), DASHBOARD_SQL_MEMORY.get()
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_CHECK_EVERY)
        if os.fstat(answer).st_size > most_bytes:
            raise QueryError(f"the answer is larger than {formatting.size(most_bytes)}. {_ELSEWHERE}")
        if process.returncode is not None:
            return
        if time.monotonic() > deadline:
            raise QueryError(f"the query was stopped after {formatting.seconds(seconds)}. {_ELSEWHERE}")
        if procfs.resident_bytes(process.pid) > memory:
            raise QueryError(f"the query needed more than {formatting.size(memory)} of memory. {_ELSEWHERE}")


def _plain(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and value - value == 0):
        return value
    return (
        str(value)
        if isinstance(value, float)
        else msgspec.json.encode(value, enc_hook=str).decode().strip('"')
    )


def _csv_cell(value: Any) -> Any:
    if isinstance(value := _plain(value), str):
        return "'" * terminal.is_formula(value) + terminal.safe(value, lines=True)
    return str(value).lower() if isinstance(value, bool) else value


def _answer(place: str, statement: str, form: str) -> None:
    """`place` is a history's folder, or the id of a cluster in the archive."""
    arrow_imports.load_arrow_alone()
    from obsray.history.readers import statements
    from obsray.history.readers.history import History

    folder: Kept | None = ClusterFolder(Path(place))
    if not os.path.isabs(place) and (objects := reading.configured()):
        folder = reading.one(objects, place)
    if folder is None:
        raise HistoryError(f"the archive no longer has the cluster {place}.")
    limit = f"{int(DASHBOARD_SQL_MEMORY.get() * 0.75)}B"
    with statements.running(
        History.open(folder, catch_up=False), statement, memory_limit=limit, threads=2
    ) as batches:
        names, found = statements.names_of(batches), statements.rows_of(batches)
        if form == "json":
            first = [list(map(_plain, row)) for row in itertools.islice(found, MOST_ROWS + 1)]
            sys.stdout.buffer.write(
                msgspec.json.encode(Rows(names, first[:MOST_ROWS], len(first) > MOST_ROWS))
            )
        else:
            csv.writer(sys.stdout).writerows(map(_csv_cell, row) for row in itertools.chain([names], found))


def main() -> None:
    path, form, parent = sys.argv[1:]
    system.signal_when_parent_dies(int(parent), signal.SIGKILL)
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(encoding="utf-8", newline="")
    status = 0
    try:
        _answer(path, sys.stdin.buffer.read().decode(), form)
    except HistoryError as error:
        sys.stdout.seek(0)
        sys.stdout.truncate()
        sys.stdout.write(str(error))
        status = _REFUSED
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    main()

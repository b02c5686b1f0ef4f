"""Reads and writes SQL databases, through any driver that follows Python's DB-API."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from obsray.data.blocks import batches, tables
from obsray.data.blocks.tables import Chunk
from obsray.data.exceptions import ReadError, SchemaError
from obsray.data.io import records
from obsray.data.io.source import ReadRequest, Source
from obsray.data.work.pieces import Work

Connect = Callable[[], Any]
_ROWS_AT_ONCE = 1024


@contextlib.contextmanager
def _connected(connect: Connect) -> Iterator[Any]:
    """Closing a connection undoes what it has not committed."""
    connection = connect()
    if not all(hasattr(connection, name) for name in ("cursor", "commit", "close")):
        raise TypeError(
            f"connection_factory must return a DB-API connection, not a {type(connection).__name__}"
        )
    with contextlib.closing(connection):
        yield connection


def _executed(connection: Any, sql: str, parameters: Any) -> Any:
    cursor = connection.cursor()
    cursor.execute(sql, *([] if parameters is None else [parameters]))
    if cursor.description is None:
        raise ReadError(f"the statement gives no rows: {sql}")
    return cursor


def _read(connect: Connect, sql: str, parameters: Any, chunk_bytes: int, _: list[Chunk]) -> Iterator[Chunk]:
    with _connected(connect) as connection:
        cursor = _executed(connection, sql, parameters)
        names = [column[0] for column in cursor.description]
        if len(set(names)) < len(names):
            raise ReadError(f"two columns of the query have one name: {names}. Rename one with AS.")
        yield Chunk(tables.empty(pa.schema([(name, pa.null()) for name in names])))

        def rows() -> Iterator[batches.Row]:
            while some := cursor.fetchmany(_ROWS_AT_ONCE):
                for row in some:
                    values = row.values() if isinstance(row, dict) else row
                    yield {
                        n: bytes(v) if type(v) is memoryview else v
                        for n, v in zip(names, values, strict=True)
                    }

        yield from map(Chunk, records.in_tables(rows(), chunk_bytes))


def _identifier(name: str) -> str:
    """A plain name stays bare, since databases differ in their quotes."""
    return name if re.fullmatch("[a-z_][a-z0-9_]*", name) else '"{}"'.format(name.replace('"', '""'))


@dataclass
class SqlSource(Source):
    """One query. With `shard_keys`, each task reads a range of the first key that is a whole number."""

    sql: str
    connect: Connect
    parameters: Any
    shard_keys: Sequence[str]
    name = "ReadSQL"

    def works(self, request: ReadRequest) -> list[Work]:
        queries = self._shards(request.blocks) if self.shard_keys and request.blocks > 1 else []
        size = request.sizing.block_bytes
        return [
            Work(functools.partial(_read, self.connect, q, self.parameters, size))
            for q in queries or [self.sql]
        ]

    def _shards(self, count: int) -> list[str]:
        rows = f"(\n{self.sql.strip().rstrip(';')}\n) q"
        with _connected(self.connect) as connection:
            names = [
                c[0]
                for c in _executed(
                    connection, f"SELECT * FROM {rows} WHERE 1 = 0", self.parameters
                ).description
            ]
            if missing := [key for key in self.shard_keys if key not in names]:
                raise ValueError(f"shard_keys names {missing[0]!r}, and the query's columns are {names}")
            for key in (f"q.{_identifier(name)}" for name in self.shard_keys):
                low, high = self._ends(f"SELECT MIN({key}) a, MAX({key}) b FROM {rows}")
                if type(low) is int and type(high) is int and low < high:
                    cuts = sorted({low + 1 + (high - low) * i // count for i in range(1, count)})
                    # Open at both ends, so that each row is in one range whatever its key is by then.
                    tests = [f"{key} >= {a} AND {key} < {b}" for a, b in itertools.pairwise(cuts)]
                    tests = [f"{key} < {cuts[0]}", *tests, f"{key} >= {cuts[-1]} OR {key} IS NULL"]
                    return [f"SELECT * FROM {rows} WHERE {test}" for test in tests]
        return []

    def _ends(self, sql: str) -> list[Any]:
        """Some types, such as PostgreSQL's uuid, have no minimum. The failure may spoil its connection."""
        with (
            _connected(self.connect) as connection,
            contextlib.suppress(getattr(connection, "ProgrammingError", ReadError)),
        ):
            row = _executed(connection, sql, self.parameters).fetchone()
            return list(row.values() if isinstance(row, dict) else row)
        return [None, None]


def _commits_each_statement(connection: Any, cursor: Any) -> bool:
    """The DB-API has no way to ask, so each driver has its own."""
    mode = getattr(connection, "autocommit", None)
    if callable(mode):  # It is a setter. Of these drivers, only pymssql minds a needless BEGIN.
        return bool(getattr(connection, "autocommit_state", True))
    # SQLite begins a transaction only for some statements, and DuckDB, whose cursors have `begin`, for none.
    return mode is True or getattr(connection, "in_transaction", None) is False or hasattr(cursor, "begin")


@contextlib.contextmanager
def _transaction(connect: Connect) -> Iterator[Any]:
    """A cursor whose statements are committed together at the end, or not at all."""
    # SQLite keeps a closed connection's lock for as long as one of its cursors is open.
    with _connected(connect) as connection, contextlib.closing(connection.cursor()) as cursor:
        if explicit := _commits_each_statement(connection, cursor):
            try:
                cursor.execute("BEGIN")
            except Exception as error:
                raise ValueError(
                    f"write_sql() needs a transaction, and the database refused BEGIN: {error}. "
                    "Turn autocommit off in connection_factory."
                ) from error
        yield cursor
        if explicit:
            cursor.execute("COMMIT")
        else:
            connection.commit()


def write(sql: str, connect: Connect, blocks: Iterable[pa.Table]) -> None:
    """Runs the statement for each row, and commits once. Two connections could not commit as one."""
    with _transaction(connect) as cursor:
        names = None
        for table in filter(len, blocks):
            names = names or table.column_names
            if set(table.column_names) != set(names):
                raise SchemaError(f"some rows have the columns {names}, and others {table.column_names}")
            for start in range(0, len(table), _ROWS_AT_ONCE):
                rows = batches.to_rows(table.slice(start, _ROWS_AT_ONCE))
                cursor.executemany(sql, [tuple(row[name] for name in names) for row in rows])

import itertools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import as_text, print_rows, print_table
from obsray.history.model import QueryError

if TYPE_CHECKING:
    import pyarrow as pa

TABLE_ROWS = 1000


def command(
    query: Annotated[
        str, typer.Argument(metavar="QUERY", help="One SELECT, in DuckDB's dialect; - reads standard input.")
    ],
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Run read-only SQL on events, tasks, actors, nodes, jobs, logs and spans."""
    history = open_history(cluster, address)
    from obsray.history.readers import statements

    with statements.running(history, sys.stdin.read() if query == "-" else query) as batches:
        names = _distinct(batches.schema.names)
        rows = _rows(batches)
        if format != Format.table:
            return print_rows((dict(zip(names, row, strict=True)) for row in rows), format, names)
        shown = list(itertools.islice(rows, TABLE_ROWS + 1))
    print_table(names, [list(map(as_text, row)) for row in shown[:TABLE_ROWS]])
    if len(shown) > TABLE_ROWS:
        print(f"Cut to the first {TABLE_ROWS} rows. --format json or csv gives them all.")


def _distinct(names: list[str]) -> list[str]:
    """An object cannot have one key twice."""
    return [
        f"{name}_{seen}" if (seen := names[:index].count(name)) else name for index, name in enumerate(names)
    ]


def _rows(batches: "pa.RecordBatchReader") -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*map(_values, batch.columns), strict=True)


def _values(column: "pa.Array") -> list[Any]:
    import pyarrow as pa

    kind = column.type
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)
    try:
        values: list[Any] = column.to_pylist()
    except (OverflowError, ValueError) as error:
        raise QueryError(f"a value of type {kind} cannot be printed ({error}). Cast it to varchar.") from None
    if pa.types.is_decimal(kind):
        return [None if value is None else float(value) if kind.scale else int(value) for value in values]
    if pa.types.is_interval(kind):
        return [None if v is None else (v.months * 30 + v.days) * 86400 + v.nanoseconds / 1e9 for v in values]
    return values

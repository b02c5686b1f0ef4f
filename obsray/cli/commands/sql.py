import itertools
import sys
from typing import Annotated

import typer

from obsray.base import system
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import as_text, print_rows, print_table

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
    system.share_one_heap()
    history = open_history(cluster, address)
    from obsray.history.readers import statements

    with statements.running(history, sys.stdin.read() if query == "-" else query) as batches:
        names, rows = statements.names_of(batches), statements.rows_of(batches)
        if format != Format.table:
            return print_rows((dict(zip(names, row, strict=True)) for row in rows), format, names)
        shown = list(itertools.islice(rows, TABLE_ROWS + 1))
    print_table(names, [list(map(as_text, row)) for row in shown[:TABLE_ROWS]])
    if len(shown) > TABLE_ROWS:
        print(f"Cut to the first {TABLE_ROWS} rows. --format json or csv gives them all.")

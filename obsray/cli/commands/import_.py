from typing import Annotated

import msgspec
import typer

from obsray.base import arrow_imports
from obsray.cli.errors import Failure
from obsray.cli.options import Format, FormatOption
from obsray.cli.output import print_object
from obsray.history.model import HistoryError


def command(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Ray's request bodies, one a line; - for standard input.")
    ],
    format: FormatOption = Format.table,
) -> None:
    """Take a saved export of Ray's events as a cluster's history."""
    arrow_imports.load_arrow_alone()
    from obsray.bridge.importing import import_export

    try:
        with open(0 if file == "-" else file, "rb") as source:
            summary = import_export(source)
    except HistoryError as error:
        raise Failure(f"{file} was not imported: {error}") from None
    except OSError as error:
        raise Failure(f"{error.filename or file}: {error.strerror}. Nothing was imported.") from None
    lines = [f"Read {summary.read:,} of Ray's events into cluster {summary.cluster_id}."]
    if summary.skipped:
        lines.append(f"Skipped {summary.skipped:,} of types that have no counterpart here, such as profiles.")
    if summary.bad:
        lines.append(f"Could not read {summary.bad:,}. The first: {summary.problem}")
    lines.append("Next: obsray list tasks, obsray why, obsray dashboard")
    print_object(msgspec.structs.asdict(summary), format, "\n".join(lines))

"""`obsray usage`."""

import enum
from typing import Annotated, Any

import typer

from obsray.base import ids
from obsray.cli.errors import Failure
from obsray.cli.options import AddressOption, Format, FormatOption, open_history
from obsray.cli.output import note, print_rows, print_table
from obsray.explain.evidence import Evidence
from obsray.history import clusters
from obsray.history.model import HistoryError
from obsray.history.times import parse_time


class By(enum.StrEnum):
    user = "user"
    job = "job"
    label = "label"


def command(
    by: Annotated[By, typer.Option(help="What each row is for.", case_sensitive=False)] = By.user,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Only from then on, such as 7d.")] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ID", help="One cluster's id, or its history folder. Default: all.")
    ] = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Show the CPU and GPU time that was reserved, and the CPU time that was used, over all clusters."""
    from obsray.explain.accounting.totals import FIGURES, Totals
    from obsray.history.readers.history import History

    totals = Totals(by.value, 0 if since is None else min(max(parse_time(since), 0), 2**63 - 1))
    unread: list[str] = []
    folders = [] if cluster or address else clusters.known(unread.append)
    if not folders:
        totals.add(Evidence(open_history(cluster, address)))
    for folder in folders:
        name = ids.short(info.cluster_id) if (info := folder.info()) else "?"
        try:
            history = History.open(folder)
            totals.add(Evidence(history))
        except (HistoryError, OSError) as error:
            unread.append(f"Cluster {name} is left out: {error}")
        else:
            for text in history.notes:
                note(f"Cluster {name}: {text}")
    rows, keys = totals.rows(), ["job", "user", "name"] if by is By.job else [by.value]
    if format is Format.table:
        headers = [*map(str.upper, keys), "CPU-S RESERVED", "CPU-S USED", "USED", "GPU-S RESERVED"]
        print_table(headers, ([*(row[key] or "-" for key in keys), *_figures(row)] for row in rows))
    else:
        print_rows(rows, format, [*keys, *FIGURES])
    if any(row["cpu_seconds_used"] is None for row in rows):
        note(
            "Some histories have no CPU times, so rows with their work have none. --since leaves old ones out."
        )
    if unread:
        raise Failure(" ".join(unread))


def _figures(row: dict[str, Any]) -> list[str]:
    reserved, used = row["cpu_seconds_reserved"], row["cpu_seconds_used"]
    share = f"{used / reserved:.0%}" if used is not None and reserved else "-"
    return [
        f"{reserved:,.1f}",
        "-" if used is None else f"{used:,.1f}",
        share,
        f"{row['gpu_seconds_reserved']:,.1f}",
    ]

import shutil
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from obsray.base import formatting, ids
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import Table, is_watched, note, print_rows, print_table
from obsray.explain.evidence import Evidence
from obsray.history.times import clock, parse_time

if TYPE_CHECKING:
    from obsray.explain.profiles.usage import TopRow

_HEADERS = [
    "ENTITY",
    "ID",
    "CPU",
    "RESERVED",
    "MEMORY",
    "GPU",
    "GPU MEMORY",
    "READ/S",
    "WRITE/S",
    "NODE",
    "PID",
    "LABEL",
]
_CLEAR = "\x1b[H\x1b[J"
_REDRAW_SECONDS = 1.0


def command(
    at: Annotated[str | None, typer.Option(metavar="TIME", help="As it was then, such as 10m.")] = None,
    once: Annotated[bool, typer.Option("--once", help="Print once, even on a terminal.")] = False,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Show the CPU and memory of each running task, actor and driver. An ended cluster shows its busiest moment."""
    from obsray.explain.profiles import usage

    moment, history = None if at is None else parse_time(at), open_history(cluster, address)
    if moment is None and not history.live and (moment := usage.busiest(history)):
        note(
            f"The cluster has ended. This is its busiest moment, {clock(moment, with_date=True)}; --at shows another."
        )
    if format is not Format.table:
        rows = usage.top_at(history, moment)
        print_rows(map(msgspec.structs.asdict, rows), format, usage.TopRow.__struct_fields__)
    elif once or moment is not None or not (history.live and is_watched()):
        print_table(_HEADERS, map(_cells, usage.top_at(history, moment)))
    else:
        while history.live:
            rows, room = usage.top(Evidence(history)), max(shutil.get_terminal_size().lines - 3, 1)
            shown = f"The busiest {room} of {len(rows):,}. " if len(rows) > room else ""
            print(
                f"{_CLEAR}Cluster {ids.short(history.cluster_id)} at {time.strftime('%X')}. {shown}Ctrl-C quits."
            )
            Table(_HEADERS).print(map(_cells, rows[:room]))
            time.sleep(_REDRAW_SECONDS)
            history = history.refreshed()
        note("The cluster has ended.")


def _cells(row: "TopRow") -> list[str]:
    def shown(value: float | None, form: Callable[[float], str]) -> str:
        return "-" if value is None else form(value)

    sizes = (row.gpu_memory_bytes, row.read_bytes_per_second, row.write_bytes_per_second)
    return [
        row.entity, ids.short(row.entity_id), shown(row.cpu, "{:.2f}".format), shown(row.cpus_reserved, "{:g}".format),
        shown(row.memory_bytes, formatting.size), shown(row.gpu, "{:.0%}".format),
        *(shown(size, formatting.size) for size in sizes),
        ids.short(row.node_id or "-"), shown(row.pid, str), row.label or "",
    ]  # fmt: skip

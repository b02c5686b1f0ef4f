import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from obsray.cli import describe
from obsray.cli.errors import Misuse
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import Table, note, print_rows, print_table
from obsray.history.model import Event, Record

if TYPE_CHECKING:
    from obsray.history.readers.history import History

TABLE_ROWS = 1000
_FOLLOW_CONTEXT = 10


def _text(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help)


def command(
    entity: Annotated[str | None, _text("--entity", "KIND", "task, actor, node, job, user...")] = None,
    name: Annotated[list[str] | None, _text("--name", "GLOB", "Such as task.failed or 'node.*'.")] = None,
    for_id: Annotated[str | None, _text("--for", "ID", "One entity; for a task, its queue too.")] = None,
    job: Annotated[str | None, _text("--job", "ID", "Events of this job.")] = None,
    node: Annotated[str | None, _text("--node", "ID", "Events on this node.")] = None,
    label: Annotated[str | None, _text("--label", "TEXT", "A function's, class's or actor's name.")] = None,
    reason: Annotated[str | None, _text("--reason", "REASON", "Such as WORKER_DIED.")] = None,
    severity: Annotated[
        str | None, _text("--severity", "LEVEL", "At least debug, info, warning or error.")
    ] = None,
    since: Annotated[
        str | None, _text("--since", "TIME", "From this time on: 10m, a date or ISO 8601.")
    ] = None,
    until: Annotated[str | None, _text("--until", "TIME", "Before this time.")] = None,
    after: Annotated[
        int | None, _text("--after", "CURSOR", "Only what was stored after this cursor.")
    ] = None,
    limit: Annotated[int | None, _text("--limit", "N", "The last N; with --after, the first N.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the cluster ends.")] = False,
    merged: Annotated[bool, typer.Option("--merged", help="One record for each entity or attempt.")] = False,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Show what happened, in the order that it was stored."""
    if follow and merged:
        raise Misuse("--follow shows events as they come, and --merged whole records. Give one of them.")
    history = open_history(cluster, address)
    wanted = {
        "entity": entity, "name": name or None, "for_id": for_id, "job": job, "node": node, "label": label,
        "reason": reason, "severity": severity, "since": since, "until": until, "after": after,
        "limit": limit,
    }  # fmt: skip
    if follow:
        if format == Format.table and limit is None and after is None and since is None:
            wanted["limit"] = _FOLLOW_CONTEXT
        _follow(history.follow(**wanted), format)
    elif format != Format.table:
        found: Iterable[Event | Record] = history.merged(**wanted) if merged else history.events(**wanted)
        print_rows(
            (item.to_dict() for item in found), format, (Record if merged else Event).__struct_fields__
        )
    else:
        _print_table(history, wanted, merged)


def _follow(events: Iterable[Event], format: Format) -> None:
    if format != Format.table:
        return print_rows((event.to_dict() for event in events), format, Event.__struct_fields__, flush=True)
    table = Table(describe.EVENT_HEADERS, (12, 8, 16, 8, 16, 8))
    table.print([])
    sys.stdout.flush()
    for event in events:
        table.print([describe.event_row([event], False)], [event.severity])
        sys.stdout.flush()


def _print_table(history: "History", wanted: dict[str, Any], merged: bool) -> None:
    capped, from_start = wanted["limit"] is None, wanted["after"] is not None
    asked = {**wanted, "limit": TABLE_ROWS + 1} if capped else wanted
    found: list[Any] = list(history.merged(**asked) if merged else history.events(**asked))
    if cut := capped and len(found) > TABLE_ROWS:
        found = found[:-1] if from_start else found[1:]
    now = time.time_ns()
    if not found:
        note(
            f"No event of cluster {history.cluster_id} matches."
            if history.cursor
            else "No event is stored yet."
        )
    elif merged:
        with_date = describe.needs_date([found[0].started, found[-1].started], now)
        rows = [[record.entity, *describe.record_row(record, now, with_date)] for record in found]
        print_table(["ENTITY", *describe.RECORD_HEADERS], rows, [record.severity for record in found])
    else:
        runs, with_date = (
            list(describe.runs_of(found)),
            describe.needs_date([found[0].time, found[-1].time], now),
        )
        rows = [describe.event_row(run, with_date) for run in runs]
        print_table(describe.EVENT_HEADERS, rows, [run[0].severity for run in runs])
    if cut:
        end = "first" if from_start else "last"
        total = "records" if merged else f"of {history.count_events(**wanted)} events"
        print(f"Cut to the {end} {TABLE_ROWS} {total}. For more: --limit N, or --format json.")

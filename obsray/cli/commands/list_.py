import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from obsray.base import formatting, layout
from obsray.cli import describe
from obsray.cli.errors import Misuse
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import as_text, note, print_rows, print_table
from obsray.history import clusters, merge
from obsray.history.model import Record
from obsray.history.times import clock, parse_time

if TYPE_CHECKING:
    from obsray.history.readers.history import History

TABLE_ROWS = 1000
_KINDS = "tasks, actors, nodes, jobs, workers, placement-groups, objects or clusters"


def command(
    kind: Annotated[str, typer.Argument(metavar="KIND", help=f"{_KINDS}; or a library's, such as trials.")],
    filter: Annotated[
        list[str] | None,
        typer.Option(
            "--filter",
            "-f",
            metavar="KEY=VALUE",
            help="A field or an attribute; != also works. All must hold.",
        ),
    ] = None,
    at: Annotated[
        str | None, typer.Option("--at", metavar="TIME", help="As things were at that time.")
    ] = None,
    limit: Annotated[int | None, typer.Option("--limit", metavar="N", min=0, help="The last N.")] = None,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """List tasks, actors, nodes and the like, each as one merged record."""
    where, moment = _parse_filters(filter or []), None if at is None else parse_time(at)
    if kind.lower() in ("clusters", "cluster"):
        return _list_clusters(where, moment, limit, format)
    history = open_history(cluster, address)
    from obsray.history.readers import filters, records

    word = kind.lower().replace("-", "_")
    entity = next(
        (name for name in merge.entities_with_states() if word in (name, filters.plural(name))), None
    )
    if entity is None:
        raise Misuse(f"{kind!r} cannot be listed. Choose {_KINDS}.")
    records.check_where(entity, where)
    if format == Format.table:
        return _print_table(history, entity, where, moment, limit)
    found = history.records(entity, where=where, at=moment, limit=limit, newest_first=limit is not None)
    found = found if limit is None else reversed(list(found))
    print_rows((record.to_dict() for record in found), format, Record.__struct_fields__)


def _parse_filters(given: list[str]) -> dict[str, list[str]]:
    where: dict[str, list[str]] = {}
    for text in given:
        key, equals, value = text.partition("=")
        if not equals or not key.rstrip("! "):
            raise Misuse(f"{text!r} is not a filter. Write KEY=VALUE, such as state=FAILED.")
        where.setdefault(key.replace(" ", ""), []).append(value)
    return where


def _print_table(
    history: "History", entity: str, where: dict[str, Any], at: int | None, limit: int | None
) -> None:
    from obsray.history.readers import filters

    most = TABLE_ROWS if limit is None else limit
    found = list(history.records(entity, where=where, at=at, limit=most + 1, newest_first=True))
    cut, now = len(found) > most, time.time_ns()
    found = sorted(found[:most], key=lambda record: record.started)
    plural = filters.plural(entity).replace("_", " ")
    if found:
        _borrow_reasons_of_queues(history, found, at)
        with_date = describe.needs_date([found[0].started, found[-1].started], now)
        rows = [describe.record_row(record, at or now, with_date) for record in found]
        print_table(
            describe.RECORD_HEADERS, rows, [None if r.severity == "debug" else r.severity for r in found]
        )
    elif not cut:
        note(f"Cluster {history.cluster_id} has no {plural}{' that match' * bool(where or at)}.")
    if cut:
        total = history.count(entity, (), where=where, at=at)[()]
        print(f"Cut to the last {most} of {total} {plural}. For more: --limit N, or --format json.")


def _borrow_reasons_of_queues(history: "History", records: list[Record], at: int | None) -> None:
    """Why a queue waits is written once, for all its tasks."""
    queued = [r for r in records if r.last == "task.submitted" and isinstance(r.attributes.get("queue"), str)]
    queues = {
        q.entity_id: q for q in history.lookup([r.attributes["queue"] for r in queued], at=at) if q.open
    }
    for record in queued:
        if queue := queues.get(record.attributes["queue"]):
            record.reason, record.message = queue.reason, queue.message


def _list_clusters(where: dict[str, list[str]], at: int | None, limit: int | None, format: Format) -> None:
    from obsray.history.readers.records import Condition

    conditions = [Condition.parse(key, values) for key, values in where.items()]
    found = [
        record for record in clusters.records(clusters.known(note)) if at is None or record.started <= at
    ]
    for record in found:
        if at is not None and record.ended is not None and record.ended > at:
            record.state, record.reason, record.ended, record.open = "RUNNING", None, None, True
    found = [record for record in found if all(condition.holds(record) for condition in conditions)]
    found = found if limit is None else found[max(len(found) - limit, 0) :]
    if format != Format.table:
        print_rows(
            ({**r.to_dict(), "cluster_id": r.entity_id} for r in found), format, Record.__struct_fields__
        )
    elif not found:
        note(f"{layout.home()} has no clusters{' that match' * bool(where or at)}.")
    else:
        rows = [
            [
                record.entity_id or "", clock(record.started, True)[:19], record.state or "",
                as_text(record.attributes.get("events")), formatting.size(record.attributes["bytes"]),
                record.message or record.attributes.get("address") or record.reason or "",
            ]
            for record in found
        ]  # fmt: skip
        print_table(("ID", "STARTED", "STATE", "EVENTS", "SIZE", "DETAIL"), rows)

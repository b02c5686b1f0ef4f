from typing import TYPE_CHECKING, Annotated, Any

import typer

from obsray.aggregator.export import saved, sinks
from obsray.base import layout
from obsray.base.layout import ClusterFolder
from obsray.base.settings import SettingError
from obsray.cli.errors import Failure, Misuse
from obsray.cli.options import ClusterOption, Format, FormatOption
from obsray.cli.output import note, print_object
from obsray.history import sink_progress
from obsray.history.archive import location, progress
from obsray.history.archive.objects import Objects
from obsray.history.model import HistoryError
from obsray.history.readers import locate, sink_accounts
from obsray.history.readers.sink_accounts import amounts

if TYPE_CHECKING:
    from obsray.aggregator.export.sinks import Sink
    from obsray.history.readers.history import History

To = Annotated[
    str | None, typer.Option("--to", metavar="URL", help="A sink to send to, as in OBSRAY_EXPORTERS.")
]
FromStart = Annotated[bool, typer.Option("--from-start", help="Send everything, also what the sink has had.")]


def command(
    to: To = None,
    from_start: FromStart = False,
    cluster: ClusterOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Deliver what an ended cluster still owes its sinks and its archive, or replay its history to a new one."""
    from obsray.aggregator.export import offline
    from obsray.history.readers.history import History

    chosen = None if to is None else _checked(sinks.at(to))
    history = History.open(locate.find(cluster))
    for text in history.notes:
        note(text)
    if (folder := history.folder) is None:
        return _export_archived(history, chosen, from_start, format)
    targets, unknown = ([chosen], []) if chosen else _own_sinks(history, from_start)
    if history.live and (chosen is None or chosen.name in {sink.name for sink in _saved(history)}):
        raise Failure(
            "The cluster is running, and delivers to its own sinks. See `obsray audit`, or use --to URL."
        )
    rows = _deliver(folder, history, targets, from_start)
    if not history.live:
        offline.forget_settled(folder, history.snapshot)
    if not rows and not unknown:
        note("This cluster owes nothing to any sink. To replay its history, use --to URL.")
    failed = _print_rows(rows, format)
    if chosen is None and not history.cut_off:  # A copy's cluster may still be writing to the archive.
        failed |= not _settle_archive(folder, history, format)
    _conclude(unknown, failed)


def _export_archived(history: "History", chosen: "Sink | None", from_start: bool, format: Format) -> None:
    """The archive is only read, so this machine keeps what it has delivered, in a private folder of its home."""
    if history.live and chosen is None:
        raise Failure(
            "The cluster is running, and delivers to its own sinks. See `obsray audit`, or use --to URL."
        )
    folder = ClusterFolder(layout.home() / ".private" / ".archived" / history.cluster_id)
    for each in sink_progress.stored_in(history.snapshot.manifest):
        if not sink_progress.path_of(folder, each.name).exists():
            sink_progress.save(folder, each)
    targets = [chosen] if chosen else sinks.configured()
    accounts = [] if chosen else sink_accounts.accounts(folder, history.snapshot)
    owed = {row["name"] for row in accounts if amounts(row, "waiting")}
    if not targets and not owed:
        note("This cluster owes nothing to any sink. To replay its history, use --to URL.")
    failed = _print_rows(_deliver(folder, history, targets, from_start), format)
    _conclude(sorted(owed - {sink.name for sink in targets}), failed)


def _deliver(
    folder: ClusterFolder, history: "History", targets: list["Sink"], from_start: bool
) -> list[dict[str, Any]]:
    from obsray.aggregator.export import offline

    try:
        return offline.deliver(folder, history.snapshot, targets, from_start)
    except offline.Busy:
        raise Failure("Another `obsray export` is at work on this cluster. Let it finish.") from None


def _settle_archive(folder: ClusterFolder, history: "History", format: Format) -> bool:
    """This process's OBSRAY_ARCHIVE wins over the cluster's, so that a wrong URL or key can be put right."""
    from obsray.history.archive import uploading

    reached, manifest = progress.load(folder), history.snapshot.manifest
    if (place := location.configured() or (location.parse(reached.place) if reached else None)) is None:
        return True
    if reached is None or reached.place != str(place):
        reached = progress.Progress(str(place), manifest.epoch)
    before = progress.account(reached, manifest)
    try:
        before = uploading.owed(objects := Objects(place), folder, manifest)
        reached = uploading.settle(objects, folder, history.snapshot)
    except HistoryError as error:
        row = {**before, "up": False, "error": str(error)}
        print_object(row, format, f"{place}: still owed {progress.debt(before) or 'nothing'} ({error})")
        return False
    row = progress.account(reached, manifest)
    debt = progress.debt(before)
    print_object(row, format, f"{place}: {f'uploaded {debt}' if debt else 'nothing was owed'}")
    return True


def _print_rows(rows: list[dict[str, Any]], format: Format) -> bool:
    """Returns whether any sink has not taken everything."""
    failed = False
    for row in rows:
        news = _since(row, row.pop("before"))
        print_object(row, format, _in_words(row, news))
        failed = failed or bool(
            sink_accounts.amounts(row, "waiting") or sink_accounts.amounts(news, "rejected")
        )
    return failed


def _conclude(unknown: list[str], failed: bool) -> None:
    if unknown:
        raise Failure(
            f"The settings of {', '.join(unknown)} are not at hand. "
            "Set the sink's variables as they were for the cluster, or give its URL with --to."
        )
    if failed:
        raise typer.Exit(1)


def _checked(sink: "Sink") -> "Sink":

    try:
        sink.create().close()
    except SettingError as error:
        raise Misuse(f"--to: {error}") from None
    return sink


def _saved(history: "History") -> list["Sink"]:

    assert history.folder is not None
    return saved.saved_sinks(history.folder)


def _own_sinks(history: "History", from_start: bool) -> tuple[list["Sink"], list[str]]:
    """The sinks to deliver to, and the names of those that are wanted but cannot be reached from here."""
    from obsray.aggregator.export import offline

    assert history.folder is not None
    known = offline.known_sinks(history.folder)
    rows = sink_accounts.accounts(history.folder, history.snapshot)
    wanted = [
        row["name"] for row in rows if (from_start and not known) or sink_accounts.amounts(row, "waiting")
    ]
    return list(known.values()), [name for name in wanted if name not in known]


def _since(row: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    """What this run added to an account."""
    news: dict[str, Any] = {key: row[key] - before.get(key, 0) for key in ("delivered", "rejected")}
    for signal in ("logs", "spans", "metrics", "profiles"):
        if row.get(signal):
            news[signal] = _since(row[signal], before.get(signal) or {})
        else:
            news[signal] = None
    return news


def _in_words(row: dict[str, Any], news: dict[str, Any]) -> str:

    parts = [
        f"{label} {amount}"
        for label, amount in (
            ("delivered", amounts(news, "delivered")),
            ("rejected", amounts(news, "rejected")),
            ("still waiting:", amounts(row, "waiting")),
        )
        if amount
    ]
    why = f" ({row['error']})" if row["error"] and parts else ""
    return f"{row['name']}: {'; '.join(parts) or 'nothing was owed'}{why}"

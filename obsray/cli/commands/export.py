from typing import TYPE_CHECKING, Annotated, Any

import typer

from obsray.aggregator.export import saved, sinks
from obsray.base.settings import SettingError
from obsray.cli.errors import Failure, Misuse
from obsray.cli.options import ClusterOption, Format, FormatOption, select_folder
from obsray.cli.output import note, print_object
from obsray.history.readers import sink_accounts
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
    """Deliver what an ended cluster still owes its sinks, or replay its history to a new one."""
    from obsray.aggregator.export import offline
    from obsray.history.readers.history import History

    chosen = None if to is None else _checked(sinks.at(to))
    folder = select_folder(cluster)
    history = History.open(folder)
    for text in history.notes:
        note(text)
    targets, unknown = ([chosen], []) if chosen else _own_sinks(history, from_start)
    if history.live and (chosen is None or chosen.name in {sink.name for sink in _saved(history)}):
        raise Failure(
            "The cluster is running, and delivers to its own sinks. See `obsray audit`, or use --to URL."
        )
    try:
        rows = offline.deliver(folder, history.snapshot, targets, from_start)
    except offline.Busy:
        raise Failure("Another `obsray export` is at work on this cluster. Let it finish.") from None
    if not history.live:
        offline.forget_settled(folder, history.snapshot)
    if not rows and not unknown:
        note("This cluster owes nothing to any sink. To replay its history, use --to URL.")
    failed = False
    for row in rows:
        news = _since(row, row.pop("before"))
        print_object(row, format, _in_words(row, news))
        failed = failed or bool(
            sink_accounts.amounts(row, "waiting") or sink_accounts.amounts(news, "rejected")
        )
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

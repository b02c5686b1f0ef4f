from typing import Any

import typer

from obsray.base.ids import short
from obsray.base.terminal import safe
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import paint, print_object, print_table, write
from obsray.history.archive import progress

_SINK_COUNTS = ("stored", "delivered", "folded", "waiting", "rejected", "expired")


def command(
    cluster: ClusterOption = None, address: AddressOption = None, format: FormatOption = Format.table
) -> None:
    """Check that every event is accounted for. Exits with 1 if any is lost, rejected or unknown."""
    history = open_history(cluster, address)
    from obsray.history.readers.audit import is_clean

    audit = history.audit()
    if format == Format.table:
        _print_audit(audit, is_clean(audit))
    else:
        print_object(audit, format)
    if not is_clean(audit):
        raise typer.Exit(1)


def _print_audit(audit: dict[str, Any], clean: bool) -> None:
    logs, spans = audit["logs"], audit["spans"]
    print(
        "Events  {written} written = {stored} stored + {pending} pending + {lost} lost".format_map(audit)
        + _also(audit, "expired")
    )
    print(f"Logs    {logs['stored']} stored{_also(logs, 'cut')}{_also(logs, 'expired')}")
    print(f"Spans   {spans['stored']} stored, apart from those of tasks{_also(spans, 'expired')}")
    for writer in audit["unsealed_writers"]:
        write(
            safe(f"Unknown tail: {writer['source']} {short(writer['id'])} on node {short(writer['node_id'])}")
        )
    for epoch in audit["missing_heads"]:
        print(f"Missing: what head number {epoch} stored")
    for name in audit["missing_files"]:
        write(safe(f"Missing: the file {name}"))
    if archive := audit["archive"]:
        settled = "holds everything" if archive.get("checked") else "has been sent everything"
        state = f"is owed {debt}" if (debt := progress.debt(archive)) else settled
        write(
            safe(
                f"Archive {archive['name']} {state}" + (f" ({archive['error']})" if archive["error"] else "")
            )
        )
    if audit["sinks"]:
        print()
        rows = [
            [sink["name"], signal, *(str(counts[key]) for key in _SINK_COUNTS), sink.get("error") or ""]
            for sink in audit["sinks"]
            for signal, counts in (
                ("events", sink),
                *((key, sink.get(key)) for key in ("logs", "spans", "metrics", "profiles")),
            )
            if counts
        ]
        print_table(["SINK", "SIGNAL", *map(str.upper, _SINK_COUNTS), "LAST ERROR"], rows)
    verdict = (
        "Nothing is lost."
        if clean
        else "Some records are missing. `obsray events --name telemetry.gap` says which, and why."
    )
    if audit["missing_files"]:
        verdict = "Some records are missing, because files of the history have been deleted."
    print(f"\n{paint(verdict, 'ok' if clean else 'error')}")


def _also(counts: dict[str, Any], key: str) -> str:
    return f"; {counts[key]} {key}" if counts[key] else ""

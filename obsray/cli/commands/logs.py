import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from obsray.base.ids import short
from obsray.base.terminal import safe
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import note, paint, print_rows, write
from obsray.history.model import Log
from obsray.history.times import clock


def command(
    for_id: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="ID",
            help="A task, actor, worker, job or node; an actor's name; a submission id.",
        ),
    ] = None,
    stream: Annotated[
        str | None, typer.Option("--stream", metavar="NAME", help="stdout, stderr, logging or structlog.")
    ] = None,
    severity: Annotated[
        str | None, typer.Option("--severity", metavar="LEVEL", help="At least this.")
    ] = None,
    contains: Annotated[
        str | None, typer.Option("--contains", metavar="TEXT", help="Lines that hold this.")
    ] = None,
    since: Annotated[str | None, typer.Option("--since", metavar="TIME", help="From this time on.")] = None,
    until: Annotated[str | None, typer.Option("--until", metavar="TIME", help="Before this time.")] = None,
    after: Annotated[
        int | None, typer.Option("--after", metavar="CURSOR", help="After this line's cursor.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", metavar="N", help="The last N; with --after, the first N.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the cluster ends.")] = False,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Show what tasks and actors printed and logged, also after their node has gone."""
    from obsray.jobs import entrypoint_output

    history = open_history(cluster, address)
    wanted = {
        "for_id": for_id, "stream": stream, "severity": severity, "contains": contains,
        "since": since, "until": until, "after": after, "limit": limit,
    }  # fmt: skip
    lines = (history.follow_logs if follow else history.logs)(**wanted)
    if for_id is not None and (kept := entrypoint_output.lines(history, for_id)) is not None:
        lines = entrypoint_output.matching(kept, wanted)
    if format != Format.table:
        print_rows((line.to_dict() for line in lines), format, Log.__struct_fields__, flush=follow)
    elif not _print_lines(lines, follow):
        note(f"No output of cluster {history.cluster_id} matches.")
    cut, expired = (
        history.snapshot.manifest.sequences.logs_cut,
        history.snapshot.count("logs", history.snapshot.expired("logs")),
    )
    if cut or expired:
        note(
            f"Of this cluster's lines, {cut} were cut by OBSRAY_LOG_BUDGET and {expired} have expired. "
            "`obsray events --name telemetry.gap` says whose."
        )


def _print_lines(lines: Iterable[Log], flush: bool) -> int:
    count = 0
    for line in lines:
        count += 1
        author = short(line.task_id or line.actor_id or line.worker_id or "") or line.source
        kind = line.stream if line.stream.startswith("std") else line.severity
        shown = line.attributes.items() if line.stream == "structlog" else ()
        fields = " ".join(f"{k}={v}" for k, v in shown if not k.startswith("exception."))
        if stack := line.attributes.get("exception.stacktrace"):
            fields += f"\n{stack}"
        prefix = paint(safe(f"{clock(line.time)}  {author:8}  {kind:7}"), "debug")
        text = safe(f"{line.body} {fields}".rstrip(), lines=True).replace("\n", "\n" + " " * 33)
        write(f"{prefix}  {paint(text, None if line.severity == 'debug' else line.severity)}")
        if flush:
            sys.stdout.flush()
    return count

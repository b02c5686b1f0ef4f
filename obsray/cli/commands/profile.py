from pathlib import Path
from typing import Annotated

import msgspec
import typer

from obsray.base import formatting
from obsray.base.terminal import safe
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import note, print_rows, print_table, write
from obsray.explain import subjects
from obsray.explain.evidence import Evidence
from obsray.history.times import parse_time

_MOST_ROWS = 30


def command(
    subject: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID_OR_LABEL]", help="A task, label, actor, deployment, operator, trial or job."
        ),
    ] = None,
    job: Annotated[str | None, typer.Option(help="Only this job.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 10m, or a date.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Also write a .html, .speedscope.json or .pprof file."),
    ] = None,
    all_frames: Annotated[bool, typer.Option("--all-frames", help="Show obsray's own frames too.")] = False,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Show where work spent its time, by function; with no argument, all the cluster's work."""
    from obsray.explain.profile_subjects import scope_of
    from obsray.explain.profiles import formats, samples
    from obsray.explain.profiles.model import Function

    encode = None if output is None else formats.writer_for(output.name)
    begin, end = (None if time is None else parse_time(time) for time in (since, until))
    evidence = Evidence(open_history(cluster, address))
    within = scope_of(None if subject is None else subjects.name_of(subject), evidence, job)
    profile = samples.read(within, evidence, since=begin, until=end, all_frames=all_frames)
    rows = profile.functions()
    if not rows:
        why = "It may have run too briefly to be seen, or at another time."
        if not evidence.history.snapshot.last("samples"):
            why = "This history has none: it may be from an older release, or OBSRAY_PROFILING may have been off."
        note(f"There are no samples of {profile.title}. {why}")
    if output is not None and encode is not None:
        output.write_bytes(encode(profile))
        note(f"Wrote {output}.")
    if format is not Format.table:
        print_rows(map(msgspec.structs.asdict, rows), format, Function.__struct_fields__)
    elif rows:
        write(safe(f"{formatting.seconds(profile.seconds)} of {profile.title}: {profile.summary()}."))
        print_table(
            ["FUNCTION", "SHARE", "SELF", "ON CPU", "WAITING", "TOTAL", "WHERE"],
            (
                [
                    row.function, f"{row.self_seconds / profile.seconds:.0%}",
                    *map(formatting.seconds, (row.self_seconds, row.cpu_seconds, row.waiting_seconds)),
                    formatting.seconds(row.total_seconds),
                    f"{row.file}:{row.line}" if row.file else "",
                ]
                for row in rows[:_MOST_ROWS]
            ),
        )  # fmt: skip
        if len(rows) > _MOST_ROWS:
            note(f"These are {_MOST_ROWS} of {len(rows):,} functions. --format json has them all.")

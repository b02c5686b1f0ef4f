import shutil
from typing import Annotated

import typer

from obsray.base import formatting, layout, settings
from obsray.base.terminal import safe
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import note, print_object, print_table, write
from obsray.explain import render
from obsray.explain.evidence import Evidence

_MOST_ROWS = 10
_WIDEST = 120


def command(
    before: Annotated[
        str | None, typer.Argument(metavar="[A]", help="A job's id. Alone, the later run.")
    ] = None,
    after: Annotated[str | None, typer.Argument(metavar="[B]", help="The job to compare it with.")] = None,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Compare two jobs from any clusters; with no arguments, the last two runs of the newest script."""
    from obsray.explain.profiles import comparison, runs

    is_named = cluster or address or settings.ADDRESS.get() or not layout.clusters()
    first = Evidence(open_history(cluster, address)) if is_named else None
    found = comparison.diff(*runs.pair(before, after, first))
    if format is not Format.table:
        return print_object(found.to_dict(), format)
    write(
        "\n".join(render.wrapped(found.summary, min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)))
    )
    labels = [
        [
            *_times(each.before_seconds, each.after_seconds),
            f"{each.before.attempts:,} -> {each.after.attempts:,}",
            each.label,
        ]
        for each in found.labels
    ]
    functions = [
        [
            *_times(each.before_seconds, each.after_seconds),
            f"{each.function} {each.file and f'{each.file}:{each.line}'}",
        ]
        for each in found.functions
    ]
    for headers, rows in ((["ATTEMPTS", "LABEL"], labels), (["FUNCTION"], functions)):
        if rows:
            print()
            print_table(["BEFORE", "AFTER", "CHANGE", *headers], rows[:_MOST_ROWS])
    if found.changes:
        write("\n".join(["\nWhat else changed:", *(f"  {safe(change.summary)}" for change in found.changes)]))
    if max(len(labels), len(functions)) > _MOST_ROWS:
        note(f"Each table has its {_MOST_ROWS} largest changes. --format json has them all.")


def _times(before: float, after: float) -> list[str]:
    change = f"{'+' if after >= before else '-'}{formatting.seconds(abs(after - before))}"
    return [formatting.seconds(before), formatting.seconds(after), change]

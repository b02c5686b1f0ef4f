from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from obsray.cli.errors import Failure
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import note, print_rows, print_table
from obsray.explain import attempts, critical_path, perfetto, wording
from obsray.explain.evidence import Evidence
from obsray.explain.wording import count, duration, short
from obsray.history.times import iso

if TYPE_CHECKING:
    from obsray.explain.critical_path import Stretch

_MOST_STRETCHES = 25


def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="Where the trace goes.")] = Path(
        "timeline.json"
    ),
    job: Annotated[
        str | None, typer.Option(help="Only this job. Default: all, with the last one's path.")
    ] = None,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Write a trace that Perfetto opens, and print the job's critical path."""

    evidence = Evidence(open_history(cluster, address))
    chosen = job and attempts.job_named(job, evidence)
    every = [*attempts.ended(evidence, chosen), *attempts.running(evidence, chosen)]
    if not every:
        raise Failure("no task has run here, so there is no timeline. `obsray list tasks` shows what waits.")
    perfetto.write(perfetto.trace(every, evidence), output)
    note(
        f"Wrote {wording.count(len(every), 'attempt')} to {output}. Open it in Perfetto or chrome://tracing."
    )
    last_job = max(every, key=lambda attempt: attempt.ended).job_id
    path = critical_path.critical_path(attempt for attempt in every if attempt.job_id == last_job)
    if format is Format.table:
        _print_path(path, last_job)
    else:
        rows = (
            {
                "entity_id": attempt.task_id,
                "attempt": attempt.attempt,
                "label": attempt.label,
                "state": attempt.state,
                "job_id": attempt.job_id,
                "started": iso(attempt.started),
                "after": after,
                "waited_seconds": waited / 1e9,
                "ran_seconds": ran / 1e9,
            }
            for attempt, after, waited, ran in path
        )
        print_rows(rows, format)


def _print_path(path: "list[Stretch]", job_id: str | None) -> None:

    waited, ran = sum(each.waited for each in path), sum(each.ran for each in path)
    print(
        f"Critical path of job {short(job_id or '')}: {count(len(path), 'step')} "
        f"in {duration(waited + ran)}, of which {duration(ran)} running and {duration(waited)} waiting."
    )
    kept = critical_path.longest(path, _MOST_STRETCHES)
    rows = [
        [
            short(each.attempt.task_id),
            each.attempt.label,
            duration(each.waited),
            duration(each.ran),
            critical_path.AFTER[each.after],
        ]
        for each in kept
    ]
    print_table(["TASK", "LABEL", "WAITED", "RAN", "CAME AFTER"], rows)
    if len(kept) < len(path):
        note(f"These are the {len(kept)} longest steps. --format json has all {len(path):,}.")

import shutil
from typing import TYPE_CHECKING, Annotated, Any

import typer

from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, open_history
from obsray.cli.output import paint, print_object, print_rows
from obsray.explain import subjects
from obsray.explain.evidence import Evidence

if TYPE_CHECKING:
    from obsray.explain.answers import Explanation, Report

_WIDEST = 120


def command(
    subject: Annotated[
        str | None, typer.Argument(metavar="[ID_OR_LABEL]", help="A task, actor, node or any other entity.")
    ] = None,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Say why something waits, failed or was slow; with no argument, what is wrong in the cluster."""
    from obsray.explain import survey

    evidence = Evidence(open_history(cluster, address))
    answer = (
        survey.survey(evidence) if subject is None else subjects.explain(subjects.name_of(subject), evidence)
    )
    if format is Format.json:
        print_object(answer.to_dict(), format)
    elif format is Format.csv:
        print_rows(_rows(answer), format)
    else:
        print(*answer.lines(paint, min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)), sep="\n")


def _rows(answer: "Explanation | Report") -> list[dict[str, Any]]:
    """A row for each link of a chain, or for each problem."""
    whole = answer.to_dict()
    if "chain" in whole:
        return [{**link, "advice": whole["advice"]} for link in whole["chain"]]
    return [
        {
            **problem["root"],
            **{key: problem[key] for key in ("severity", "summary", "advice")},
            "affected": sum(group["number"] for group in problem["affected"]),
        }
        for problem in whole["problems"]
    ]

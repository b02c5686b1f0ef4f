"""`obsray report`."""

from pathlib import Path
from typing import Annotated

import typer

from obsray.base import settings
from obsray.cli.errors import Misuse
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, connect, open_history
from obsray.cli.output import note, print_object
from obsray.explain import subjects
from obsray.explain.evidence import Evidence


def command(
    subject: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID_OR_LABEL]", help="A job, task or any other entity. Default: the whole cluster."
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="Where it goes.")
    ] = Path("report.html"),
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Write one HTML file with the cause, findings, timeline, output and profile, to hand to someone else."""
    from obsray.explain import incident_report
    from obsray.history.readers.remote import RemoteStore

    if output.suffix.lower() not in (".html", ".htm"):
        raise Misuse(f"a report is an HTML file, so give {output} a name that ends in .html.")
    history = open_history(cluster, address)
    if isinstance(history.place, RemoteStore):
        token = connect(cluster, address)[1]
    else:
        token = (history.folder and history.folder.token()) or settings.TOKEN.get()
    name = None if subject is None else subjects.name_of(subject)
    text, warnings = incident_report.page(name, Evidence(history), token)
    size = output.write_bytes(text.encode())
    for warning in warnings:
        note(f"{warning} Set OBSRAY_TOKEN to the cluster's token to hide the rest.")
    print_object({"path": str(output), "bytes": size}, format, f"Wrote {output}.")

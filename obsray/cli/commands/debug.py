"""`obsray debug`."""

import codecs
import contextlib
import socket
import sys
from typing import Annotated

import typer

from obsray.base import terminal
from obsray.cli.errors import Failure
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, connect, open_history
from obsray.cli.output import note, print_rows, print_table
from obsray.explain import wording
from obsray.explain.evidence import Evidence, Record
from obsray.wire import debugging
from obsray.wire.endpoint import split_host

_COLUMNS = ("id", "label", "task_id", "node_id", "state", "place", "error", "seconds")


def command(
    subject: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID_OR_LABEL]", help="A breakpoint or its task. Without it, they are listed."
        ),
    ] = None,
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """List the tasks that wait at a breakpoint, or attach pdb to one."""
    head, token = connect(cluster, address)
    evidence = Evidence(open_history(None, head.address))
    if subject is None:
        _list(evidence, format)
    else:
        with _attach(_named(subject, evidence), token) as sock:
            _converse(sock)


def _list(evidence: Evidence, format: Format) -> None:
    rows = [
        (
            each.entity_id, each.label, each.attributes.get("task"), each.node_id, each.state,
            each.attributes["place"], each.attributes.get("error"), round(evidence.lasted(each) / 1e9, 1),
        )
        for each in evidence.breakpoints()
    ]  # fmt: skip
    if format is not Format.table:
        print_rows((dict(zip(_COLUMNS, row, strict=True)) for row in rows), format, _COLUMNS)
    elif not rows:
        note("No task waits at a breakpoint.")
    else:
        cells = [
            [wording.short(key), label or "", wording.short(task or ""), state or "", place, error or ""]
            for key, label, task, _, state, place, error, _ in rows
        ]
        print_table(["ID", "LABEL", "TASK", "STATE", "PLACE", "ERROR"], cells)
        note("To attach, run: obsray debug ID")


def _named(subject: str, evidence: Evidence) -> Record:
    """Of several with one label, the first that nobody has attached to."""
    stops, prefix = evidence.breakpoints(), subject.strip().lower()
    found = [each for each in stops if each.label == subject]
    if not found and prefix:
        found = [
            each
            for each in stops
            if each.entity_id.startswith(prefix) or (each.attributes.get("task") or "").startswith(prefix)
        ]
        if len(found) > 1:
            raise Failure(
                f"{subject!r} begins the ids of {len(found)} breakpoints or tasks. Give more of it."
            )
    if not found:
        raise Failure(f"nothing that waits at a breakpoint is called {subject!r}. `obsray debug` lists them.")
    if free := [each for each in found if each.state == "WAITING"]:
        return free[0]
    raise Failure(f"another debugger is attached to {wording.named(found[0])}. Leave that one first.")


def _attach(stop: Record, token: str) -> socket.socket:
    host, port = split_host(stop.attributes["address"])
    try:
        return debugging.authenticated(
            socket.create_connection((host, port), 10), token, stop.entity_id, host
        )
    except (OSError, ValueError) as error:
        raise Failure(
            f"cannot attach to {wording.named(stop)} at {stop.attributes['address']}: {error}. Run this on the "
            f"machine of node {wording.short(stop.node_id or '')}, or give the task OBSRAY_DEBUG_HOST."
        ) from None


def _converse(sock: socket.socket) -> None:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
    decode, text = codecs.getincrementaldecoder("utf-8")("replace").decode, ""
    while data := sock.recv(1 << 16):
        lines, newline, text = (text + decode(data)).rpartition("\n")
        print(terminal.safe(lines, lines=True), end=newline, flush=True)
        if text.endswith(debugging.PROMPT):
            try:
                line, text = input(terminal.safe(text[:-1])), ""
            except EOFError:
                print()
                note("The task still waits. Attach again and type `continue` to let it go on.")
                return
            sock.sendall(f"{line}\n".encode(errors="replace"))
    print(terminal.safe(text))

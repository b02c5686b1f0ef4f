import sysconfig
from typing import TYPE_CHECKING, Annotated

import typer

from obsray.base.system import is_own_frame
from obsray.cli.errors import Failure
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, connect, open_history
from obsray.cli.output import print_object
from obsray.explain import subjects, waits, wording
from obsray.explain.evidence import Evidence
from obsray.wire.messages.control import GetStack, Stack

if TYPE_CHECKING:
    from obsray.explain.evidence import Evidence, Record


def command(
    subject: Annotated[
        str, typer.Argument(metavar="ID_OR_LABEL", help="A running task, an actor or a worker.")
    ],
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Show the Python stack of a running task, actor or worker."""
    from obsray.wire.gcs_client import GcsClient, GcsRefused

    head, token = connect(cluster, address)
    record, worker_id = _at_work(subject, Evidence(open_history(cluster, address)))
    try:
        with GcsClient(head.address, token, timeout=30) as gcs:
            stack = gcs.call(GetStack(worker_id), Stack)
    except GcsRefused as refusal:
        raise Failure(str(refusal)) from None
    if stack.text is None:
        raise Failure(f"no stack came from worker {wording.short(worker_id)}: {stack.error}")
    about = {
        "entity": record.entity,
        "entity_id": record.entity_id,
        "label": record.label,
        "worker_id": worker_id,
    }
    heading = f"{wording.titled(record)}, on worker {wording.short(worker_id)}:"
    print_object({**about, "stack": stack.text}, format, f"{heading}\n{_users_part(stack.text)}")


def _users_part(text: str) -> str:
    """Each thread without the frames of obsray that it starts from. All of it, if no other code runs."""
    threads = []
    for thread in text.strip().split("\n\n"):
        lines = thread.split("\n")
        while lines[1:] and (is_own_frame(lines[-1]) or '/threading.py"' in lines[-1]):
            lines.pop()
        if any(sysconfig.get_path("stdlib") not in line or "-packages/" in line for line in lines[1:]):
            threads.append("\n".join(lines))
    return "\n\n".join(threads) or text.rstrip()


def _at_work(subject: str, evidence: "Evidence") -> "tuple[Record, str]":

    record = next((task for task in evidence.running() if task.label == subject), None)
    record = record or subjects.resolve(subjects.name_of(subject), evidence)[0]
    if record.entity not in ("task", "actor", "worker"):
        raise Failure(f"{wording.titled(record)} has no stack. Name a task, an actor or a worker.")
    if (
        record.entity == "actor"
        and record.state != "ALIVE"
        and (constructor := waits.calls_of(record, evidence))
    ):
        record = constructor[0]
    worker_id = record.entity_id if record.entity == "worker" else record.worker_id
    if record.state not in ("RUNNING", "ALIVE") or not worker_id:
        brief = wording.short(record.entity_id)
        raise Failure(
            f"{wording.titled(record)} is {record.state}, so it has no stack. Try `obsray why {brief}`."
        )
    return record, worker_id

"""`obsray cancel`."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated

import typer

from obsray.base import ids, settings
from obsray.base.formatting import count
from obsray.cli.errors import Failure, Misuse
from obsray.cli.options import AddressOption, ClusterOption, Format, FormatOption, connect, open_history
from obsray.cli.output import print_object
from obsray.explain import subjects
from obsray.explain.evidence import Evidence
from obsray.runtime.scheduling import terms
from obsray.wire.messages import base, control

if TYPE_CHECKING:
    from obsray.base.layout import HeadInfo
    from obsray.explain.cancelling import Target
    from obsray.wire.gcs_client import GcsClient

_PATIENCE_SECONDS = 60
_OWNERS_AT_ONCE = 4


def command(
    subject: Annotated[str, typer.Argument(metavar="ID_OR_LABEL", help="Tasks, an actor or a job.")],
    job: Annotated[str | None, typer.Option(metavar="ID", help="Only what belongs to this job.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Everything with this label, in however many jobs.")
    ] = False,
    grace: Annotated[
        str,
        typer.Option(metavar="TIME", help="How long a task may take to stop before its worker is killed."),
    ] = "2s",
    cluster: ClusterOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Cancel a task, all the tasks that have a label, an actor or a job, and record who did."""
    from obsray.explain import cancelling
    from obsray.wire.gcs_client import GcsClient, GcsRefused

    try:
        seconds, user = min(settings.duration(grace), 1e6), terms.own_user()
    except ValueError as error:
        raise Misuse(f"{error}.") from None
    if not subject.strip() or job == "":
        raise Misuse("give an id or a label. `obsray list tasks` shows what there is.")
    head, token = connect(cluster, address)
    # The newest history may be that of a cluster which has ended.
    history = open_history(cluster, address or (None if cluster else head.address))
    left_over = []
    with GcsClient(head.address, token, timeout=_PATIENCE_SECONDS) as gcs:
        for target in cancelling.find(subjects.name_of(subject), job, everything, Evidence(history)):
            try:
                if target.entity == "task":
                    number, problems = _cancel_tasks(gcs, target, user, seconds)
                elif target.entity == "actor":
                    number, problems = _cancel_actor(gcs, target, user), []
                else:
                    number, problems = _cancel_job(gcs, head, target, user), []
            except GcsRefused as refusal:
                number, problems = 0, [f"{refusal}."]
            if not number and not problems:
                problems = [f"{target} ended before it could be cancelled."]
            left_over += problems
            done = target._replace(number=number)
            about = {name: getattr(done, name) for name in ("entity", "entity_id", "label", "job_id")}
            if number or format is not Format.table:
                text = f"Cancelled {done} ({done.label}), as {user}."
                print_object({**about, "cancelled": number, "cancelled_by": user}, format, text)
    if left_over:
        raise Failure(" ".join(left_over))


def _cancel_tasks(gcs: "GcsClient", target: "Target", user: str, grace: float) -> tuple[int, list[str]]:
    def ask(owner: str) -> control.TasksCancelled:
        label = None if target.entity_id else target.label
        return gcs.call(
            control.CancelTasks(owner, target.entity_id, label, user, grace), control.TasksCancelled
        )

    with ThreadPoolExecutor(_OWNERS_AT_ONCE) as pool:
        answers = list(pool.map(ask, target.owners))
    problems = [
        f"Process {ids.short(owner)}, which submitted {target.label}, does not answer. It will cancel its tasks "
        f"when it does. To end them now, run `obsray cancel {target.job_id}`, which cancels their job."
        for owner, answer in zip(target.owners, answers, strict=True)
        if not answer.answered
    ]
    running = sum(answer.running for answer in answers)
    if actors := sorted({actor for answer in answers for actor in answer.actors}):
        problems.append(
            f"{count(running, 'call')} could not be interrupted, and will end as cancelled on returning. "
            f"To stop one now, cancel its actor: {', '.join(map(ids.short, actors[:10]))}."
        )
    elif running:
        problems.append(
            f"{count(running, 'task')} did not stop yet, and will be killed when --grace is over."
        )
    return sum(answer.cancelled for answer in answers), problems


def _cancel_actor(gcs: "GcsClient", target: "Target", user: str) -> int:
    failure = base.Failure("CANCELLED", f"it was cancelled by {user}", cancelled_by=user)
    status = gcs.call(control.KillActor(target.entity_id or "", failure), control.ActorStatus)
    return int(status.failure is not None and status.failure.cancelled_by == user)


def _cancel_job(gcs: "GcsClient", head: "HeadInfo", target: "Target", user: str) -> int:
    if target.submission_id is None:
        return int(gcs.call(control.CancelJob(target.entity_id or "", user), control.Flag).value)
    from obsray.job_submission import JobSubmissionClient
    from obsray.jobs.endpoint import RequestRefused

    client = JobSubmissionClient(head.address)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        if not client.stop_job(target.submission_id, cancelled_by=user):
            return 0
        while not (status := client.get_job_status(target.submission_id)).is_terminal():
            if time.monotonic() > deadline:
                raise Failure(
                    f"{target} was told to stop, and is still {status}. See `obsray why {target.job_id}`."
                )
            time.sleep(0.2)
    except RequestRefused as refusal:
        raise Failure(refusal.text or str(refusal)) from None
    return int(status == "STOPPED")

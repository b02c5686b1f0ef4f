"""`obsray job`: submit a command to a cluster, and follow, stop or delete it."""

import contextlib
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from obsray.base.terminal import safe
from obsray.cli import environments
from obsray.cli.environments import json_object
from obsray.cli.errors import Failure, Misuse
from obsray.cli.options import Format, FormatOption
from obsray.cli.output import note, print_object, print_rows
from obsray.history.times import clock

if TYPE_CHECKING:
    from obsray.job_submission import JobDetails, JobSubmissionClient

app = typer.Typer(help="Submit jobs to a cluster, and manage them.", no_args_is_help=True)

JobId = Annotated[str, typer.Argument(metavar="JOB", help="Its submission id, or its driver's job id.")]
Address = Annotated[
    str | None,
    typer.Option(
        help="The dashboard's URL, or each head's with commas between. "
        "Default: RAY_API_SERVER_ADDRESS, else the cluster here."
    ),
]
Headers = Annotated[str | None, typer.Option(help="More HTTP headers, as JSON. Default: RAY_JOB_HEADERS.")]
Verify = Annotated[str, typer.Option(help="For https: true, false, or a file or folder of authorities.")]

_STOP_WAIT = 120


@contextlib.contextmanager
def _client(address: str | None, headers: str | None, verify: str) -> Iterator["JobSubmissionClient"]:
    from obsray.job_submission import JobSubmissionClient
    from obsray.jobs.endpoint import RequestRefused

    checking = {"true": True, "1": True, "false": False, "0": False}.get(verify.lower(), verify)
    try:
        extra = None if headers is None else json_object("--headers", headers)
        yield JobSubmissionClient(address, headers=extra, verify=checking)
    except RequestRefused as refusal:
        remedy = ". `obsray job list` shows those that do." if refusal.text.endswith("does not exist") else ""
        raise Failure(refusal.text + remedy or str(refusal)) from None
    except (ValueError, TypeError) as error:
        raise Misuse(str(error)) from None


def _show(text: str) -> None:
    sys.stdout.write(safe(text.replace("\r\n", "\n"), lines=True))
    sys.stdout.flush()


def _follow(client: "JobSubmissionClient", job: str) -> "JobDetails":
    """Print its output to the end, and say why there is none while it is pending."""
    pending, said = True, None
    try:
        for text in client.follow_job_logs(job):
            _show(text)
            if pending := pending and not text:
                details = client.get_job_info(job)
                if (pending := details.status == "PENDING") and details.message != said:
                    note(f"Job {job} is PENDING. {(said := details.message)}")
    except KeyboardInterrupt:
        note(f"Job {job} goes on. To stop it: obsray job stop {shlex.quote(job)}")
        raise typer.Exit(130) from None
    return client.get_job_info(job)


@app.command(context_settings={"allow_interspersed_args": False})
def submit(
    entrypoint: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
    address: Address = None,
    submission_id: Annotated[str | None, typer.Option("--submission-id", "--job-id", help="Its id.")] = None,
    runtime_env: Annotated[
        Path | None, typer.Option(help="A YAML file with its runtime environment.")
    ] = None,
    runtime_env_json: Annotated[str | None, typer.Option(help="Its runtime environment, as JSON.")] = None,
    working_dir: Annotated[str | None, typer.Option(help="A folder to upload and run in, or a URI.")] = None,
    metadata_json: Annotated[str | None, typer.Option(help="Strings to keep with it, as JSON.")] = None,
    entrypoint_num_cpus: Annotated[float | None, typer.Option(min=0, help="CPUs for the command.")] = None,
    entrypoint_num_gpus: Annotated[float | None, typer.Option(min=0, help="GPUs for the command.")] = None,
    entrypoint_memory: Annotated[int | None, typer.Option(min=0, help="Bytes for the command.")] = None,
    entrypoint_resources: Annotated[str | None, typer.Option(help="Other resources for it, as JSON.")] = None,
    entrypoint_label_selector: Annotated[
        str | None, typer.Option(help="Labels of its node, as JSON.")
    ] = None,
    priority: Annotated[
        int | None, typer.Option(help="When work waits, the higher priority goes first. Default: 0.")
    ] = None,
    max_resources: Annotated[
        str | None, typer.Option(help='The most that it may hold at once, as JSON: {"CPU": 4}.')
    ] = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Print its id, and do not follow it.")] = False,
    headers: Headers = None,
    verify: Verify = "true",
) -> None:
    """Run a command on the cluster, print its output, and exit with 0 if it succeeded, else 1."""
    env = environments.runtime_env(runtime_env, runtime_env_json, working_dir)
    with _client(address, headers, verify) as client:
        job = client.submit_job(
            # One word is a whole shell command; several are a program and its arguments.
            entrypoint=entrypoint[0] if len(entrypoint) == 1 else shlex.join(entrypoint),
            submission_id=submission_id,
            runtime_env=env,
            metadata=json_object("--metadata-json", metadata_json),
            entrypoint_num_cpus=entrypoint_num_cpus,
            entrypoint_num_gpus=entrypoint_num_gpus,
            entrypoint_memory=entrypoint_memory,
            entrypoint_resources=json_object("--entrypoint-resources", entrypoint_resources),
            entrypoint_label_selector=json_object("--entrypoint-label-selector", entrypoint_label_selector),
            priority=priority,
            max_resources=json_object("--max-resources", max_resources),
        )
        if no_wait:
            print(safe(job))
            return
        note(f"Job {job} is submitted.")
        details = _follow(client, job)
    if details.status == "SUCCEEDED":
        note(f"Job {job} succeeded.")
        return
    first_sentence = (details.message or "").partition(". ")[0].rstrip(".")
    raise Failure(f"Job {job} {details.status.lower()}. {first_sentence}.")


@app.command()
def status(
    job: JobId, address: Address = None, format: FormatOption = Format.table, headers: Headers = None,
    verify: Verify = "true",
) -> None:  # fmt: skip
    """Show a job's status, and why it has it."""
    with _client(address, headers, verify) as client:
        details = client.get_job_info(job)
    print_object(details.to_dict(), format, f"Job {job}: {details.status}\n{details.message or ''}".rstrip())


@app.command()
def logs(
    job: JobId,
    address: Address = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    headers: Headers = None,
    verify: Verify = "true",
) -> None:
    """Print a job's output."""
    with _client(address, headers, verify) as client:
        if follow:
            _follow(client, job)
        else:
            _show(client.get_job_logs(job))


@app.command()
def stop(
    job: JobId,
    address: Address = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return before it has ended.")] = False,
    headers: Headers = None,
    verify: Verify = "true",
) -> None:
    """Stop a job and all its processes."""
    with _client(address, headers, verify) as client:
        if not client.stop_job(job):
            note(f"Job {job} had already ended: {client.get_job_status(job)}.")
            return
        deadline = time.monotonic() + _STOP_WAIT
        while not (now := client.get_job_status(job)).is_terminal() and not no_wait:
            if time.monotonic() > deadline:
                raise Failure(f"Job {job} is still {now} after {_STOP_WAIT} s. See `obsray why {job}`.")
            time.sleep(0.2)
    note(f"Job {job} is {now if now.is_terminal() else 'stopping'}.")


@app.command()
def delete(job: JobId, address: Address = None, headers: Headers = None, verify: Verify = "true") -> None:
    """Forget an ended job and its output. Its events stay."""
    with _client(address, headers, verify) as client:
        client.delete_job(job)
    note(f"Job {job} is deleted.")


@app.command("list")
def list_(
    address: Address = None,
    format: FormatOption = Format.table,
    headers: Headers = None,
    verify: Verify = "true",
) -> None:
    """List submitted jobs, and drivers that connected by themselves."""

    with _client(address, headers, verify) as client:
        rows = [details.to_dict() for details in client.list_jobs()]
    if format is Format.table:
        rows = [{**row, "started": clock(row["start_time"] * 1_000_000)} for row in rows]
    print_rows(rows, format, ["submission_id", "job_id", "type", "user", "status", "started", "entrypoint"])

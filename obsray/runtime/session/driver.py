"""A driver's joining and leaving."""

import os
import socket
import sys
import sysconfig
import time
import traceback
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from obsray.base import exceptions, exit_status, ids, versions
from obsray.runtime.session import provenance
from obsray.runtime.session.blocking import Signal
from obsray.runtime.session.driver_output import Recorded
from obsray.runtime.session.log_style import apply as apply_log_style
from obsray.runtime.session.session import Session, hooks
from obsray.telemetry import secrets
from obsray.telemetry.profiling.sampler import Sampler
from obsray.telemetry.recorder import clip
from obsray.wire.endpoint import Endpoint, node_of
from obsray.wire.loop import Loop
from obsray.wire.messages.base import Failure, JobConfig, LogStyle, Message, Refused, Terms
from obsray.wire.messages.control import FinishJob, StartJob
from obsray.wire.messages.leases import GetNodeFacts, NodeFacts
from obsray.wire.ports import NoFreePort

_CONNECT_SECONDS = 60.0
_FINISH_SECONDS = 20.0
_PACKAGE = os.path.join(Path(os.path.abspath(__file__)).parents[2], "")

_streams: list[Recorded] = []
_started_at: dict[str, int] = {}
"""By job, while it runs."""


def _raise_again() -> None:
    raise


def node_facts(raylet_address: str, token: str) -> NodeFacts:
    loop = Loop()
    loop.on_error = _raise_again
    answers: list[Message | None] = []
    endpoint = Endpoint(loop, token, ids.random_id(), node_of(raylet_address))
    try:
        raylet = endpoint.connect(raylet_address)
        raylet.ask(GetNodeFacts(versions.OBSRAY, versions.PYTHON), answers.append)
        loop.later(_CONNECT_SECONDS, lambda: raylet.close("it did not answer"))
        while not answers:
            loop.step()
    finally:
        endpoint.close()
        loop.close()
    if isinstance(answer := answers[0], NodeFacts):
        return answer
    if isinstance(answer, Refused):
        raise ConnectionError(answer.why)
    if "token" in (raylet.error or ""):
        raise exceptions.AuthenticationError(
            "the cluster refused this process's token. Set OBSRAY_TOKEN to the head's token"
        )
    raise ConnectionError(f"cannot reach this machine's node: {raylet.error or 'it has gone'}")


def own_paths() -> list[str]:
    """Where this program's modules are: its `sys.path`, less what comes with the interpreter."""
    paths = sysconfig.get_paths()
    installed = (os.path.dirname(paths["stdlib"]) + os.sep + "python", paths["purelib"], paths["platlib"])
    absolute = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    # A folder inside obsray is kept even if obsray is installed there: `obsray run` puts its `ray` in one.
    return [
        entry
        for entry in dict.fromkeys(absolute)
        if entry.startswith(_PACKAGE) or not entry.startswith(installed)
    ]


def new_job(
    namespace: str | None, paths: list[str], log_to_driver: bool, log_style: LogStyle | None, terms: Terms
) -> JobConfig:
    """This program's job. Its node is filled in once that is known."""
    paths, namespace = [*paths, *own_paths()], namespace or ids.random_id(16)
    job = JobConfig(
        ids.random_id(4), namespace, "", paths, os.getcwd(), {}, log_to_driver, log_style=log_style
    )
    job.terms = replace(terms, account=terms.account or job.job_id)
    return job


def connect(raylet: str, token: str, job: JobConfig) -> Session:
    node = node_facts(raylet, token)
    job.driver_node = node.node_id
    try:
        return Session(ids.random_id(), node, token, job, driver=True)
    except NoFreePort as error:
        raise ConnectionError(
            f"this driver needs a port of its node, and {error}. End other work there, or widen the range"
        ) from None


def start_job(
    session: Session, env: dict[str, Any], submission_id: str | None, metadata: dict[str, str]
) -> None:
    session.start()
    apply_log_style(session)
    session.runtime_env = session.job.runtime_env = session.upload(env)
    session.introduce()
    script = os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0] not in ("", "-c") else "python"
    label = script.encode(errors="replace").decode()
    attributes: dict[str, Any] = {
        "pid": os.getpid(),
        "namespace": session.job.namespace,
        **provenance.of_this_program(),
    }
    if session.remote_address:
        attributes["remote_host"] = socket.gethostname()
    if submission_id:
        attributes["submission_id"] = submission_id
    if metadata:
        attributes["metadata"] = metadata
    session.call_gcs(StartJob(session.job, session.worker_id, label, attributes))
    _started_at[session.job_id] = time.time_ns()
    _streams[:] = [Recorded(session.journal, name, session.token) for name in ("stdout", "stderr")]
    secrets.record(os.environ, session.token)
    Sampler(session.journal).start()
    for hook in hooks:
        hook(session)


def _outcome(job_id: str, error: BaseException | None) -> FinishJob:
    if isinstance(error, SystemExit) and (code := exit_status.code_of(error)):
        said = "" if isinstance(error.code, int) else f": {str(error.code)[:2000]}"
        message = f"the driver exited with code {code}{said}".encode(errors="backslashreplace").decode()
        return FinishJob(job_id, "FAILED", Failure("EXIT_CODE", message))
    if error is None or isinstance(error, SystemExit):
        return FinishJob(job_id)
    if isinstance(error, KeyboardInterrupt):
        return FinishJob(job_id, "STOPPED", Failure("CANCELLED", "the driver was interrupted"))
    text = "".join(traceback.format_exception(error)).encode(errors="backslashreplace").decode()
    return FinishJob(job_id, "FAILED", Failure("EXCEPTION", text.strip().splitlines()[-1][:2000]), clip(text))


def _stop_recording_output(uncaught: BaseException | None) -> None:
    # `with obsray.init():`, or a `shutdown` in `finally`, ends the session before Python prints the traceback.
    if _streams and isinstance(uncaught, Exception) and uncaught is not getattr(sys, "last_value", None):
        _streams[1].record("".join(traceback.format_exception(uncaught)).splitlines())
    while _streams:
        _streams.pop().close()


def leave(session: Session, uncaught: BaseException | None) -> bool:
    """Unfinished tasks are cancelled, and the job's last output is shown.

    False if the job's outcome is still with its node, since no GCS has answered.
    """
    reachable, finished = session.ended is None, Signal()
    started_at = _started_at.pop(session.job_id, None)
    _stop_recording_output(uncaught)
    secrets.record(os.environ, session.token)
    error = exceptions.RaySystemError(
        "this connection to the cluster has been shut down. After obsray.init(), make new references and handles"
    )
    try:
        session.post(session.end, Failure("JOB_ENDED", "its job ended"), error)
        if reachable:
            outcome = _outcome(session.job_id, uncaught)
            outcome.ran = started_at and max(0, time.time_ns() - started_at)
            session.post(session.ask_gcs, outcome, finished.set)
            session.blocking.wait_even_if_ended(finished, _FINISH_SECONDS)
            session.post(session.say_goodbye)
        return finished.is_set or not reachable  # Before `close`, which settles every request.
    finally:
        session.close()

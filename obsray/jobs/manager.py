"""What the Jobs API does. All that it knows is in files, so its process may be replaced at any time."""

import contextlib
import fcntl
import json
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, BinaryIO

import msgspec

from obsray.base import ids, layout
from obsray.base.daemon import DaemonConfig
from obsray.jobs import details, output
from obsray.jobs.model import JobDetails, JobRequest, JobStatus, NoSuchJob, Output
from obsray.jobs.submission import State, Submission
from obsray.runtime.environments import spec
from obsray.runtime.environments.build import without_secrets
from obsray.runtime.environments.store import PackageStore
from obsray.runtime.scheduling import labels, terms
from obsray.telemetry import recorder
from obsray.wire.gcs_client import GcsClient
from obsray.wire.gcs_kv import RUNTIME_ENV_NAMESPACE, GcsKeyValue
from obsray.wire.messages.control import ExpectStop

if TYPE_CHECKING:
    from obsray.history.readers.history import History

_SUBMISSION_ID = re.compile(r"(?!\.+$)[^\x00-\x1f\x7f/?#%]{1,200}")
_PACKAGE_NAME = re.compile(r"\w[\w.+!-]{0,250}", re.ASCII)
_LONGEST_ARGUMENT = 120_000
"""Linux passes no longer argument or variable to a program."""


class JobManager:
    """Submits, lists, stops and deletes the jobs of one cluster."""

    def __init__(self, config: DaemonConfig, history: Callable[[], "History"]) -> None:
        self._config = config
        self._history = history
        self._root = config.folder.private / "jobs"
        self._gcs = GcsClient(config.head.address, config.token, timeout=60)
        self._packages = PackageStore(GcsKeyValue(self._gcs.call, RUNTIME_ENV_NAMESPACE))
        self._changing = threading.Lock()

    def has_package(self, name: str) -> bool:
        return self._packages.has(name)

    def put_package(self, name: str, file: BinaryIO) -> None:
        if not _PACKAGE_NAME.fullmatch(name) or not name.endswith(spec.ARCHIVES):
            raise ValueError(f"{name!r} is not the file name of an archive ({', '.join(spec.ARCHIVES)})")
        self._packages.put(name, file)

    def submit(self, request: JobRequest) -> str:
        name = request.submission_id or request.job_id or f"submit_{ids.random_id()}"
        request = self._checked(name, request)
        submission = self._submission(name)
        with self._changing:
            if submission.load() is not None:
                raise ValueError(
                    f"A job with submission_id {name} already exists. Choose another id, or delete it."
                )
            shutil.rmtree(submission.folder, ignore_errors=True)
            self._start(submission, State(name, ids.random_id(4), request, time.time_ns()))
        return name

    def details(self, job: str) -> JobDetails:
        state = self._submission(job).current()
        if state is not None:
            return details.of_submission(state, self._history())
        history = self._history()
        for record in history.lookup(job) if re.fullmatch(r"[0-9a-f]{8}", job) else ():
            name = record.attributes.get("submission_id")
            if name and (state := self._submission(name).current()):
                return details.of_submission(state, history)
            if record.entity == "job" and record.attributes.get("type") != "submission":
                return details.of_driver(record, history)
        raise NoSuchJob(f"Job {job} does not exist")

    def all(self) -> list[JobDetails]:
        states = (Submission(path.parent).current() for path in self._root.glob("*/state.json"))
        return details.of_all([state for state in states if state is not None], self._history())

    def stop(self, job: str) -> bool:
        submission, state = self._find(job, "stopped")
        if state.status.is_terminal():
            return False
        self._gcs.call(ExpectStop(state.submission_id))
        submission.stop_path.touch()
        return True

    def delete(self, job: str) -> None:
        with self._changing:
            submission, state = self._find(job, "deleted")
            if not state.status.is_terminal():
                raise ValueError(f"Job {job} is {state.status}. Stop it before deleting it.")
            (submission.folder / "state.json").unlink()
            shutil.rmtree(submission.folder, ignore_errors=True)

    def output(self, job: str, offset: int, limit: int) -> Output:
        submission, state = self._find(job, "asked for logs (try `obsray logs`)")
        ended = state.status.is_terminal()
        text, after = output.read(submission.folder, offset, limit, final=ended)
        return Output(text, after, ended and not output.read(submission.folder, after, 1, final=True)[0])

    def _submission(self, name: str) -> Submission:
        return Submission(self._root / spec.fingerprint(name))

    def _find(self, job: str, done: str) -> tuple[Submission, State]:
        submission = self._submission(job)
        if (state := submission.current()) is not None:
            return submission, state
        if name := self.details(job).submission_id:
            return self._find(name, done)
        raise ValueError(
            f"Job {job} is a driver that was not submitted, so it cannot be {done} through this API."
        )

    def _checked(self, name: str, request: JobRequest) -> JobRequest:
        if not _SUBMISSION_ID.fullmatch(name):
            raise ValueError("submission_id must be 1 to 200 printable characters, without / ? # or %")
        if not request.entrypoint.strip() or "\0" in request.entrypoint:
            raise ValueError("entrypoint must be a shell command")
        env = spec.validate(request.runtime_env)
        env.pop("excludes", None)
        for uri in filter(None, [env.get("working_dir"), *env.get("py_modules", ())]):
            if not spec.is_uri(uri):
                raise ValueError(f"runtime_env names the local path {uri}. Upload it, or give a URI.")
            if uri.startswith("gcs://"):
                self._packages.manifest(uri.removeprefix("gcs://"))
        for resource, field in {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}.items():
            if resource in (request.entrypoint_resources or ()):
                raise ValueError(f"entrypoint_resources cannot hold {resource}: use entrypoint_{field}")
        labels.check(request.entrypoint_label_selector or {}, selector=True)
        sizes = {
            "entrypoint": request.entrypoint.encode(),
            "runtime_env with metadata": json.dumps([env, request.metadata]),
        }
        for field, value in sizes.items():
            if len(value) > _LONGEST_ARGUMENT:
                raise ValueError(
                    f"{field} is longer than {_LONGEST_ARGUMENT:,} bytes; put it in the working_dir"
                )
        terms.check_priority(request.priority or 0)
        terms.check_limits(request.max_resources)
        user = terms.own_user() if request.user is None else terms.check_user(request.user)
        return msgspec.structs.replace(request, runtime_env=env, user=user)

    def _start(self, submission: Submission, state: State) -> None:
        """The lock is taken here and inherited, so that at no moment does a live job look abandoned."""
        folder = layout.make_private(submission.folder)
        with open(submission.lock_path, "w") as lock, open(folder / "runner.err", "wb") as errors:
            fcntl.flock(lock, fcntl.LOCK_EX)
            entrypoint = recorder.clip(without_secrets(state.request.entrypoint), 2000)
            submission.move(state, JobStatus.PENDING, "The job was submitted.", entrypoint=entrypoint)
            runner = subprocess.Popen(
                [sys.executable, "-P", "-m", "obsray.jobs.runner", str(folder)],
                stdin=subprocess.PIPE,
                stdout=errors,
                stderr=errors,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        assert runner.stdin is not None
        with contextlib.suppress(OSError), runner.stdin:
            runner.stdin.write(msgspec.json.encode(self._config))

        def see_off() -> None:
            runner.wait()
            submission.current()

        threading.Thread(target=see_off, name="obsray-job", daemon=True).start()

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
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO

import msgspec

from obsray.base import ids, layout
from obsray.base.daemon import DaemonConfig
from obsray.history import liveness
from obsray.jobs import details, output, places, registry, succession
from obsray.jobs.model import JobDetails, JobRequest, JobStatus, NoSuchJob, Output
from obsray.jobs.submission import State, Submission
from obsray.runtime.environments import spec
from obsray.runtime.environments.build import without_secrets
from obsray.runtime.environments.store import PackageStore
from obsray.runtime.scheduling import labels, limits, terms
from obsray.telemetry import parts, recorder
from obsray.wire.gcs_client import GcsClient
from obsray.wire.gcs_kv import RUNTIME_ENV_NAMESPACE, GcsKeyValue
from obsray.wire.messages.base import Terms
from obsray.wire.messages.control import ClusterState, ExpectStop, GetClusterState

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
        self._registry = registry.of(config)
        self._changing = threading.Lock()
        self._taking_over = threading.Lock()
        self._has_taken_over = config.head.epoch == 1

    def take_over(self) -> None:
        """Settle the jobs of earlier heads, once. No request about jobs is answered before."""
        with self._taking_over:
            done = self._config.folder.node(self._config.node_id) / "jobs-taken-over"
            if not self._has_taken_over and not done.exists():
                ended = self._inherit(self._config.head.epoch)
                done.touch()
                threading.Thread(target=self._tidy_up_after, args=(ended,), daemon=True).start()
            self._has_taken_over = True

    def _inherit(self, epoch: int) -> list[tuple[Submission, State]]:
        """Returns the jobs that ended shortly before their head did."""
        if self._registry is not None:
            succession.copy_from(self._registry, self._root, epoch)
        nodes = self._gcs.call(GetClusterState(), ClusterState).nodes
        deaths = {node.view.node_id: node.view.death for node in nodes}
        jobs = succession.inherited(self._submissions(), epoch)
        ended = [(submission, state) for submission, state in jobs if state.status.is_terminal()]
        for submission, state in jobs:
            state.epoch = epoch
            if succession.can_go_on(state):
                self._start(submission, state)
            elif not state.status.is_terminal():
                succession.end_with_its_head(submission, state, deaths)
        return ended

    def _tidy_up_after(self, ended: list[tuple[Submission, State]]) -> None:
        with parts.guarded("takeover of submitted jobs"):
            for _, state in ended:
                places.release(self._config, state.actor_id)
            while ended and not liveness.catch_up(self._config.folder):
                time.sleep(1)
            succession.repeat_lost_endings(ended, self._history())

    def has_package(self, name: str) -> bool:
        return self._packages.has(name)

    def put_package(self, name: str, file: BinaryIO) -> None:
        if not _PACKAGE_NAME.fullmatch(name) or not name.endswith(spec.ARCHIVES):
            raise ValueError(f"{name!r} is not the file name of an archive ({', '.join(spec.ARCHIVES)})")
        self._packages.put(name, file)

    def submit(self, request: JobRequest, key: str | None = None) -> str:
        """A request that has the same `key` as the one which submitted the job is answered as that was."""
        name = request.submission_id or request.job_id or f"submit_{ids.random_id()}"
        request = self._checked(name, request)
        submission = self._submission(name)
        with self._changing:
            if (earlier := submission.load()) is not None:
                if key is not None and earlier.request_key == key:
                    return name
                raise ValueError(
                    f"A job with submission_id {name} already exists. Choose another id, or delete it."
                )
            shutil.rmtree(submission.folder, ignore_errors=True)
            state = State(name, ids.random_id(4), request, time.time_ns(), request_key=key)
            state.epoch = self._config.head.epoch
            self._start(submission, state)
        return name

    def details(self, job: str) -> JobDetails:
        state = self._current(self._submission(job))
        if state is not None:
            return details.of_submission(state, self._history())
        history = self._history()
        for record in history.lookup(job) if re.fullmatch(r"[0-9a-f]{8}", job) else ():
            name = record.attributes.get("submission_id")
            if name and (state := self._current(self._submission(name))):
                return details.of_submission(state, history)
            if record.entity == "job" and record.attributes.get("type") != "submission":
                return details.of_driver(record, history)
        raise NoSuchJob(f"Job {job} does not exist")

    def all(self) -> list[JobDetails]:
        self.take_over()
        states = map(self._current, self._submissions())
        return details.of_all([state for state in states if state is not None], self._history())

    def stop(self, job: str, cancelled_by: str | None = None) -> bool:
        who = b"" if cancelled_by is None else terms.check_user(cancelled_by, "cancelled_by").encode()
        submission, state = self._find(job, "stopped")
        if state.status.is_terminal():
            return False
        if self._registry is not None:
            self._registry.put("stop", submission.folder, who)
        self._gcs.call(ExpectStop(state.submission_id, cancelled_by))
        if not submission.stop_path.exists():
            layout.write_bytes(submission.stop_path, who)
        return True

    def delete(self, job: str) -> None:
        with self._changing:
            submission, state = self._find(job, "deleted")
            if not state.status.is_terminal():
                raise ValueError(f"Job {job} is {state.status}. Stop it before deleting it.")
            if self._registry is not None:
                self._registry.forget(submission.folder)
            (submission.folder / "state.json").unlink()
            shutil.rmtree(submission.folder, ignore_errors=True)

    def output(self, job: str, offset: int, limit: int) -> Output:
        submission, state = self._find(job, "asked for logs (try `obsray logs`)")
        ended = state.status.is_terminal()
        if ended:  # Otherwise its runner does this.
            submission.fetch_output()
        text, after = output.read(submission.folder, offset, limit, final=ended)
        return Output(text, after, ended and not output.read(submission.folder, after, 1, final=True)[0])

    def _submission(self, name: str) -> Submission:
        self.take_over()
        return Submission(self._root / spec.fingerprint(name), self._registry)

    def _submissions(self) -> Iterator[Submission]:
        return (Submission(path.parent, self._registry) for path in self._root.glob("*/state.json"))

    def _current(self, submission: Submission) -> State | None:
        def abandoned(state: State) -> bool:
            if self._config.head_ending() == "head":
                return False  # The runner has left it to the next head.
            places.release(self._config, state.actor_id)
            return True

        return submission.current(abandoned)

    def _find(self, job: str, done: str) -> tuple[Submission, State]:
        submission = self._submission(job)
        if (state := self._current(submission)) is not None:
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
        if why := limits.beyond(Terms(limits=terms.check_limits(request.max_resources)), request.amounts()):
            raise ValueError(f"the entrypoint could never start: {why}")
        user = terms.own_user() if request.user is None else terms.check_user(request.user)
        return msgspec.structs.replace(request, runtime_env=env, user=user)

    def _start(self, submission: Submission, state: State) -> None:
        """The lock is taken here and inherited, so that at no moment does a live job look abandoned."""
        folder = layout.make_private(submission.folder)
        submission.lock_path.unlink(missing_ok=True)  # The runner of a head that is paused still holds it.
        with open(submission.lock_path, "w") as lock, open(folder / "runner.err", "wb") as errors:
            fcntl.flock(lock, fcntl.LOCK_EX)
            entrypoint = recorder.clip(without_secrets(state.request.entrypoint), 2000)
            if state.status is JobStatus.PENDING:
                message = "A new head has taken the job over." if state.message else "The job was submitted."
                state.actor_id = None
                submission.move(state, JobStatus.PENDING, message, entrypoint=entrypoint)
            else:
                # Again, since the first event may have been only on the disk of the head that was lost.
                submission.move(state, JobStatus.RUNNING, state.message, entrypoint=entrypoint)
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
            with contextlib.suppress(registry.HeadEnded):
                self._current(submission)

        threading.Thread(target=see_off, name="obsray-job", daemon=True).start()

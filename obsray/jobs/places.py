"""The two places where an entrypoint runs, behind one interface for the runner."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Protocol

import obsray
from obsray.base import current, exceptions, ids
from obsray.base.daemon import DaemonConfig
from obsray.jobs.entrypoint import JobEntrypoint, JobHolder
from obsray.jobs.model import JobErrorType, JobStatus
from obsray.jobs.submission import State
from obsray.runtime.environments.builder import Builder
from obsray.wire.gcs_kv import RUNTIME_ENV_NAMESPACE, GcsKeyValue
from obsray.wire.messages.base import Failure, Wait
from obsray.wire.messages.control import HOLDER_NAMESPACE, ActorStatus, KillActor, WatchActor

_LATE_SECONDS = 1.0
"""An exit that is heard of later than this, as by the next head, is dated back."""


class JobFailed(Exception):
    """A job cannot start or go on, for the reason that its event will give."""

    def __init__(self, message: str, reason: str, error_type: JobErrorType, cause: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.error_type = error_type
        self.caused_by = cause


class Place(Protocol):
    """Where a job's command runs."""

    actor_id: str | None

    def ready(self, timeout: float) -> str | None:
        """The node that the command will run on, once it could start there."""

    def read(self, offset: int, timeout: float) -> tuple[int, bytes, int | None]:
        """Output and where it starts; after the last of it, the exit code. The first call starts the command."""

    def wait(self) -> Wait | None:
        """Why its actor has not started, if that is known."""

    def stop(self) -> None: ...
    def close(self) -> None: ...


def _setup_failure(error: Exception) -> JobFailed:
    message = f"The job's runtime environment could not be built. {error}"
    return JobFailed(
        message, "RUNTIME_ENV", JobErrorType.RUNTIME_ENV_SETUP_FAILURE, getattr(error, "event_id", None)
    )


class OnHead:
    """Runs the command as a child of the runner."""

    actor_id: str | None = None

    def __init__(self, config: DaemonConfig, state: State, variables: Mapping[str, str]) -> None:
        self._config = config
        self._entrypoint = JobEntrypoint()
        self._started = False
        self._command, self._variables = state.request.entrypoint, variables
        self._launch: Future[Any] = Future()
        self._cancel: Callable[[], None] = lambda: None
        if state.request.runtime_env:
            self._build(config, state.request.runtime_env, state.entity_id)
        else:
            self._launch.set_result(None)

    def _build(self, config: DaemonConfig, env: dict[str, Any], job_id: str) -> None:
        """In the head's own cache, so that the job's workers there find it built. It is pinned until exit."""
        from obsray.wire.gcs_client import GcsClient

        kv = GcsKeyValue(GcsClient(config.head.address, config.token, timeout=60).call, RUNTIME_ENV_NAMESPACE)
        self._builder = Builder(config.folder.node(config.node_id), kv)

        def build() -> None:
            try:
                self._launch.set_result(self._builder.acquire(env, job_id))
            except Exception as error:
                self._launch.set_exception(_setup_failure(error))

        thread = threading.Thread(target=build, daemon=True)
        thread.start()

        def cancel() -> None:
            self._builder.cancel()
            thread.join(5)

        self._cancel = cancel

    def ready(self, timeout: float) -> str | None:
        try:
            self._launch.result(timeout)
        except TimeoutError:
            return None
        head = self._config.folder.node_info(self._config.node_id)
        return head.raylet_id if head else self._config.node_id

    def read(self, offset: int, timeout: float) -> tuple[int, bytes, int | None]:
        if not self._started:
            self._started = True
            self._start()
        return offset, *self._entrypoint.read(timeout)

    def _start(self) -> None:
        if (launch := self._launch.result()) is None:
            self._entrypoint.start(self._command, self._variables, None, None)
        else:
            self._entrypoint.start(
                self._command, {**launch.env_vars, **self._variables}, launch.cwd, launch.python
            )

    def stop(self) -> None:
        self._entrypoint.stop()

    def wait(self) -> Wait | None:
        return None

    def close(self) -> None:
        self._cancel()


class InActor:
    """The scheduler chooses the node, and the autoscaler sees the demand.

    The actor is detached and has the job's id as its name, so the command goes on without this head or its raylet.
    """

    def __init__(self, config: DaemonConfig, state: State, variables: Mapping[str, str]) -> None:
        os.environ["OBSRAY_JOB_CONFIG"] = json.dumps(state.terms_for_drivers())
        self._address, self._state, self._variables = config.head.address, state, dict(variables)
        self._actor: Any = None
        self._pending: Any = None
        self._stopping = False
        self.actor_id: str | None = state.actor_id

    def ready(self, timeout: float) -> str | None:
        node_id: str | None = self._ask(timeout, "locate")
        return node_id

    def read(self, offset: int, timeout: float) -> tuple[int, bytes, int | None]:
        start, data, end = self._ask(timeout + 1, "read", offset, timeout, self._stopping) or (
            offset,
            b"",
            None,
        )
        if end is None:
            return start, data, None
        exit_code, age = end
        if age > _LATE_SECONDS:
            self._state.ended = max(self._state.started or 0, time.time_ns() - int(age * 1e9))
        return start, data, exit_code

    def wait(self) -> Wait | None:
        if self._actor is None or (session := current.session) is None:
            return None
        with contextlib.suppress(exceptions.RayError, ConnectionError):
            status: ActorStatus = session.call_gcs(WatchActor(self.actor_id or "", -1))
            return status.wait
        return None

    def stop(self) -> None:
        self._stopping = True

    def close(self) -> None:
        obsray.shutdown()

    def _connect(self) -> None:
        state = self._state
        obsray.init(address=self._address, namespace=HOLDER_NAMESPACE, log_to_driver=False)
        if self.actor_id is not None and state.status is JobStatus.RUNNING:
            try:
                self._actor = obsray.get_actor(state.entity_id)
            except ValueError:
                raise _holder_gone(f"`obsray why {ids.short(self.actor_id)}` says how it ended.") from None
            return
        options = {"num_cpus": 0, "runtime_env": state.request.runtime_env, **state.request.placement()}
        holder: Any = obsray.remote(enable_task_events=False)(JobHolder)
        named = holder.options(name=state.entity_id, lifetime="detached", get_if_exists=True, **options)
        self._actor = named.remote(state.request.entrypoint, self._variables)
        self.actor_id = self._actor._actor_id.hex()

    def _ask(self, timeout: float, method: str, *args: object) -> Any:
        """`None` if there is no answer yet. Asking again then waits for the same call."""
        try:
            if self._actor is None:
                self._connect()
            self._pending = self._pending or getattr(self._actor, method).remote(*args)
            if not obsray.wait([self._pending], timeout=timeout)[0]:
                return None
            done, self._pending = self._pending, None
            return obsray.get(done)
        except exceptions.RuntimeEnvSetupError as error:
            raise _setup_failure(error) from None
        except (exceptions.RayError, ConnectionError) as error:
            if self._actor is None or current.session is None or current.session.ended is not None:
                obsray.shutdown()  # The head's raylet has died, and another is coming.
                self._actor = self._pending = None
            elif not isinstance(error, exceptions.ActorUnavailableError):
                raise _holder_gone(str(error)) from None
        time.sleep(timeout)
        return None


def release(config: DaemonConfig, actor_id: str | None) -> None:
    """End the actor of a job that has ended. If the GCS is away, the actor finds out by itself."""
    if actor_id is not None:
        from obsray.wire.gcs_client import GcsClient, GcsRefused

        with (
            contextlib.suppress(OSError, GcsRefused),
            GcsClient(config.head.address, config.token, 60) as gcs,
        ):
            gcs.call(KillActor(actor_id, Failure("JOB_ENDED", "its submitted job ended")))


def _holder_gone(detail: str) -> JobFailed:
    message = f"The actor that held the entrypoint's resources has gone, and the job with it. {detail}"
    return JobFailed(message, "ACTOR_DIED", JobErrorType.JOB_SUPERVISOR_ACTOR_DIED)

"""The two places where an entrypoint runs, behind one interface for the runner."""

import json
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Protocol

import obsray
from obsray.base import exceptions
from obsray.base.daemon import DaemonConfig
from obsray.jobs.entrypoint import JobEntrypoint
from obsray.jobs.model import JobErrorType
from obsray.jobs.submission import State
from obsray.runtime.environments.builder import Builder
from obsray.wire.gcs_kv import RUNTIME_ENV_NAMESPACE, GcsKeyValue

HOLDER_NAMESPACE = "_obsray_job_resources"
"""Of the drivers that only hold an entrypoint's resources."""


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

    def started(self, timeout: float) -> str | None:
        """The node that the command runs on, once it does."""

    def read(self, timeout: float) -> tuple[bytes, int | None]: ...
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
        head = config.folder.node_info(config.node_id)
        self._node_id = head.raylet_id if head else config.node_id
        self._entrypoint = JobEntrypoint()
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

    def started(self, timeout: float) -> str | None:
        try:
            launch = self._launch.result(timeout)
        except TimeoutError:
            return None
        if launch is None:
            self._entrypoint.start(self._command, self._variables, None, None)
        else:
            self._entrypoint.start(
                self._command, {**launch.env_vars, **self._variables}, launch.cwd, launch.python
            )
        return self._node_id

    def read(self, timeout: float) -> tuple[bytes, int | None]:
        return self._entrypoint.read(timeout)

    def stop(self) -> None:
        self._entrypoint.stop()

    def close(self) -> None:
        self._cancel()


class InActor:
    """The scheduler chooses the node, and the autoscaler sees the demand."""

    def __init__(self, config: DaemonConfig, state: State, variables: Mapping[str, str]) -> None:

        os.environ["OBSRAY_JOB_CONFIG"] = json.dumps(state.terms_for_drivers())
        obsray.init(address=config.head.address, namespace=HOLDER_NAMESPACE, log_to_driver=False)
        options = {"num_cpus": 0, "runtime_env": state.request.runtime_env, **state.request.placement()}
        holder: Any = obsray.remote(JobEntrypoint)
        self._actor = holder.options(**options).remote()
        self.actor_id: str | None = self._actor._actor_id.hex()
        self._start = self._call("start", state.request.entrypoint, dict(variables), None, None)
        self._reading: Any = None

    def started(self, timeout: float) -> str | None:
        node_id: str | None = self._result(self._start, timeout)
        return node_id

    def read(self, timeout: float) -> tuple[bytes, int | None]:
        self._reading = self._reading or self._call("read", timeout)
        result: tuple[bytes, int | None] | None = self._result(self._reading, timeout + 1)
        if result is None:
            return b"", None
        self._reading = None
        return result

    def stop(self) -> None:
        self._call("stop")

    def close(self) -> None:

        obsray.shutdown()

    def _call(self, method: str, *args: object) -> Any:
        return getattr(self._actor, method).options(enable_task_events=False).remote(*args)

    def _result(self, ref: Any, timeout: float) -> Any:

        try:
            return obsray.get(ref) if obsray.wait([ref], timeout=timeout)[0] else None
        except exceptions.RuntimeEnvSetupError as error:
            raise _setup_failure(error) from None
        except exceptions.RayError as error:
            message = f"The actor that held the entrypoint's resources has gone, and the job with it. {error}"
            raise JobFailed(message, "ACTOR_DIED", JobErrorType.JOB_SUPERVISOR_ACTOR_DIED) from None

"""Where the calling code runs."""

import json
from typing import Any

from obsray.api.actor_handle import ActorHandle, load_handle
from obsray.api.cluster_info import nodes
from obsray.api.lifecycle import ensure_session
from obsray.api.options import captured_group
from obsray.base import resources
from obsray.runtime.executor.actor_host import ActorHost
from obsray.runtime.executor.running import Running
from obsray.runtime.session import serialization
from obsray.runtime.session.identifiers import ActorID, JobID, NodeID, TaskID
from obsray.runtime.session.session import Session
from obsray.telemetry import context


def _running() -> Running | None:
    task = context.current()
    return task if isinstance(task, Running) else None


class RuntimeContext:
    """Ids are hex strings, and `None` where there is no such thing: a driver has no task."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def _actor(self) -> ActorHost | None:
        return self._session.executor.actor if self._session.executor else None

    def get_job_id(self) -> str:
        return self._session.job_id

    def get_node_id(self) -> str:
        return self._session.node.node_id

    def get_worker_id(self) -> str:
        return self._session.worker_id

    def get_session_name(self) -> str:
        return self._session.head.cluster_id

    def get_node_labels(self) -> dict[str, str]:
        return dict(next(node["Labels"] for node in nodes() if node["NodeID"] == self.get_node_id()))

    def get_task_id(self) -> str | None:
        return task.task_id if (task := _running()) else None

    def get_task_name(self) -> str | None:
        return task.label if (task := _running()) else None

    def get_task_function_name(self) -> str | None:
        return task.callee.function_name or task.label if (task := _running()) else None

    def get_attempt_number(self) -> int | None:
        """0 for a task's first run. This one is obsray's own."""
        return task.attempt if (task := _running()) else None

    def is_canceled(self) -> bool:
        return (task := _running()) is not None and task.cancelled

    def get_actor_id(self) -> str | None:
        return self._actor.actor_id if self._actor else None

    def get_actor_name(self) -> str | None:
        return self._actor.spec.name or "" if self._actor else None

    def get_placement_group_id(self) -> str | None:
        if self._actor is not None:
            return self._actor.spec.demand.group
        return task.callee.placement_group if (task := _running()) else None

    def get_assigned_resources(self) -> dict[str, float]:
        if self._actor is not None:
            return resources.to_floats(self._actor.spec.demand.resources)
        return resources.to_floats(task.callee.resources) if (task := _running()) else {}

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": list(self._session.executor.gpu_ids) if self._session.executor else []}

    def get_runtime_env_string(self) -> str:
        return json.dumps(self._session.runtime_env)

    def get(self) -> dict[str, Any]:
        found = {"job_id": self.job_id, "node_id": self.node_id, "namespace": self.namespace}
        return found | {
            name: each for name in ("task_id", "actor_id") if (each := getattr(self, name)) is not None
        }

    @property
    def job_id(self) -> JobID:
        return JobID(self.get_job_id())

    @property
    def node_id(self) -> NodeID:
        return NodeID(self.get_node_id())

    @property
    def task_id(self) -> TaskID | None:
        return TaskID(task.task_id) if (task := _running()) else None

    @property
    def actor_id(self) -> ActorID | None:
        return ActorID(self._actor.actor_id) if self._actor else None

    @property
    def namespace(self) -> str:
        return self._session.job.namespace

    @property
    def gcs_address(self) -> str:
        return self._session.head.address

    @property
    def runtime_env(self) -> dict[str, Any]:
        return dict(self._session.runtime_env)

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        return captured_group(self._session) is not None

    @property
    def was_current_actor_reconstructed(self) -> bool:
        return self._actor is not None and self._actor.incarnation > 0

    @property
    def current_actor(self) -> ActorHandle[Any]:
        """A handle that does not keep the actor alive."""
        if self._actor is None:
            raise RuntimeError("current_actor can only be used inside an actor")
        return load_handle(serialization.loads(self._actor.spec.handle))


def get_runtime_context() -> RuntimeContext:
    """Tells the calling code which job, node, worker, task and actor it is in."""
    return RuntimeContext(ensure_session())


def get_gpu_ids() -> list[int | str]:
    """The GPUs that this task or actor was given, as in its `CUDA_VISIBLE_DEVICES`."""
    return [
        int(name) if name.isdigit() else name for name in get_runtime_context().get_accelerator_ids()["GPU"]
    ]

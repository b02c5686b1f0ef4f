"""Each machine is a pod. The API server is the only record of them."""

import os

from obsray.autoscaler.config import ClusterConfig, NodeType
from obsray.autoscaler.machines import MACHINE_LABEL, TYPE_LABEL, Machine, last_lines
from obsray.autoscaler.providers.kubernetes import manifests
from obsray.autoscaler.providers.kubernetes.api import Api, Object
from obsray.base.daemon import DaemonConfig


class KubernetesProvider:
    """Launches, lists and deletes the pods of one cluster."""

    def __init__(self, config: ClusterConfig, daemon: DaemonConfig) -> None:
        self._config = config
        self._head_uid = os.environ.get("OBSRAY_POD_UID")
        self._is_one_of_several = bool(self._head_uid and daemon.head.shared)
        self._address = (
            manifests.service_address(config) if self._is_one_of_several else daemon.head.addresses
        )
        self._api = Api(config.provider.namespace, "" if self._head_uid else config.provider.context)

    def machines(self) -> list[Machine]:
        return [machine_of(pod) for pod in self._api.find("Pod", manifests.worker_selector(self._config))]

    def launch(self, machine_id: str, kind: NodeType) -> None:
        self._api.create(manifests.worker_pod(self._config, kind, machine_id, self._address, self._owner()))

    def _owner(self) -> tuple[str, str] | None:
        """Workers must outlive a head's pod if another head can take over."""
        if not self._is_one_of_several:
            return ("Pod", self._head_uid) if self._head_uid else None
        for pod in self._api.find("Pod", manifests.head_selector(self._config)):
            for owner in pod["metadata"].get("ownerReferences", ()):
                if pod["metadata"]["uid"] == self._head_uid and owner["kind"] == "ReplicaSet":
                    return "ReplicaSet", owner["uid"]
        return None

    def terminate(self, machine_id: str) -> None:
        self._api.delete("Pod", manifests.worker_name(self._config, machine_id))

    def close(self) -> None:
        for machine in self.machines():
            self.terminate(machine.id)


def machine_of(pod: Object) -> Machine:
    labels, status = pod["metadata"]["labels"], pod.get("status", {})
    containers = {each["name"]: each.get("state", {}) for each in status.get("containerStatuses", ())}
    node = containers.get(pod["spec"]["containers"][0]["name"], {})
    # A sidecar may keep the pod running after the node's container has ended.
    ended = status.get("phase") in ("Succeeded", "Failed") or "terminated" in node
    note, reason = _trouble(pod, node)
    name = pod["metadata"]["name"]
    return Machine(
        labels.get(MACHINE_LABEL, name),
        labels.get(TYPE_LABEL, ""),
        ended,
        note and f"pod {name} {note}",
        reason,
    )


def _trouble(pod: Object, node: Object) -> tuple[str, str | None]:
    status = pod.get("status", {})
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    end = node.get("terminated", {})
    if end.get("reason") == "OOMKilled":
        limit = pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get("memory")
        return "was OOM-killed" + (f" at its memory limit of {limit}" if limit else ""), "OUT_OF_MEMORY"
    if status.get("reason") == "Evicted":
        return f"was evicted ({_words(status)})", "PREEMPTED"
    if conditions.get("DisruptionTarget", {}).get("status") == "True":
        return f"was evicted ({_words(conditions['DisruptionTarget'])})", "PREEMPTED"
    if "deletionTimestamp" in pod["metadata"]:
        return "was deleted", None
    if end.get("exitCode"):
        return f"exited with {end['exitCode']}. {last_lines(end.get('message', ''))}".strip(), None
    if status.get("phase") == "Failed":
        return f"failed ({_words(status)})", None
    if conditions.get("PodScheduled", {}).get("status") == "False":
        return f"has no machine ({_words(conditions['PodScheduled'])})", None
    if "waiting" in node and node["waiting"].get("reason") not in ("ContainerCreating", "PodInitializing"):
        return f"is waiting ({_words(node['waiting'])})", None
    return "", None


def _words(part: Object) -> str:
    return ": ".join(part[key] for key in ("reason", "message") if part.get(key))


def create(config: ClusterConfig, daemon: DaemonConfig) -> KubernetesProvider:
    return KubernetesProvider(config, daemon)

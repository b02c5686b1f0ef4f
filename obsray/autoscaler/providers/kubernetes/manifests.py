"""The Kubernetes objects of a cluster, made from its file. No I/O."""

import base64
import copy
import math

import msgspec

from obsray.autoscaler.config import ClusterConfig, NodeType
from obsray.autoscaler.machines import MACHINE_LABEL, TYPE_LABEL, ProviderError, head_options, node_options
from obsray.autoscaler.providers.kubernetes.api import Object

CLUSTER_LABEL = "obsray.io/cluster"
ROLE_LABEL = "obsray.io/role"
PORT, DASHBOARD_PORT = 6379, 8265

_CONFIG_FOLDER = "/etc/obsray"
_GRACE = 60
_IMAGE_USER = 1000
_OWN_NEEDS = {"head": (0.5, 2 << 30), "worker": (0.1, 512 << 20)}
"""The least CPUs, and the bytes, that a node asks for. A pod that uses more than it asked for is evicted first."""


def head_name(config: ClusterConfig) -> str:
    """Every object that `up` makes has this name."""
    return f"{config.name}-head"


def worker_name(config: ClusterConfig, machine_id: str) -> str:
    return f"{config.name}-worker-{machine_id}"


def worker_selector(config: ClusterConfig) -> str:
    return f"{CLUSTER_LABEL}={config.name},{ROLE_LABEL}=worker"


def head_selector(config: ClusterConfig) -> str:
    return f"{CLUSTER_LABEL}={config.name},{ROLE_LABEL}=head"


def service_address(config: ClusterConfig) -> str:
    return f"{head_name(config)}.{config.provider.namespace}.svc:{_ports(config)['gcs']}"


def supporting_objects(config: ClusterConfig, token: str) -> list[Object]:
    """What the head's pod needs. Its account may manage pods in this namespace, and do nothing else."""
    name, rbac = head_name(config), "rbac.authorization.k8s.io"
    texts = {"token": token, "cluster.yaml": config.text}
    data = {key: base64.b64encode(text.encode()).decode() for key, text in texts.items()}
    ports = [{"name": name, "port": port} for name, port in _ports(config).items()]
    selector = {CLUSTER_LABEL: config.name, ROLE_LABEL: "head"}
    return [
        _object(config, "v1", "Secret", data=data),
        _object(config, "v1", "ServiceAccount"),
        _object(
            config, f"{rbac}/v1", "Role",
            rules=[{"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "delete", "list"]}],
        ),
        _object(
            config, f"{rbac}/v1", "RoleBinding",
            roleRef={"apiGroup": rbac, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name, "namespace": config.provider.namespace}],
        ),
        _object(config, "v1", "Service", spec={"selector": selector, "ports": ports}),
    ]  # fmt: skip


def heads(config: ClusterConfig) -> Object:
    """One pod or, if the state is in PostgreSQL, a set of them that Kubernetes keeps complete.

    Only the active head is ready, so the Service sends everything to it. That is also why the set is no
    Deployment, whose updates would wait for ever for the standby to become ready.
    """
    pod = head_pod(config)
    if config.provider.state_secret is None:
        return pod
    spec, (name, key) = pod["spec"], config.provider.state_secret
    spec["restartPolicy"] = "Always"
    spec["containers"][0]["env"].insert(
        0, {"name": "OBSRAY_STATE", "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}
    )
    selector = {"matchLabels": {CLUSTER_LABEL: config.name, ROLE_LABEL: "head"}}
    apart = {"labelSelector": copy.deepcopy(selector), "topologyKey": "kubernetes.io/hostname"}
    affinity, preferred = spec.get("affinity") or {}, "preferredDuringSchedulingIgnoredDuringExecution"
    rules = affinity.get("podAntiAffinity") or {}
    wishes = [*(rules.get(preferred) or ()), {"weight": 100, "podAffinityTerm": apart}]
    spec["affinity"] = affinity | {"podAntiAffinity": rules | {preferred: wishes}}
    metadata = {field: value for field, value in pod["metadata"].items() if field != "name"}
    template = {"metadata": metadata, "spec": spec}
    return _object(
        config, "apps/v1", "ReplicaSet",
        spec={"replicas": config.provider.heads, "selector": selector, "template": template},
    )  # fmt: skip


def head_pod(config: ClusterConfig) -> Object:
    ports = _ports(config)
    provider = msgspec.structs.replace(config.provider, port=ports["gcs"], dashboard_port=ports["dashboard"])
    options = head_options(
        msgspec.structs.replace(config, provider=provider), f"{_CONFIG_FOLDER}/cluster.yaml"
    )
    # `kubectl port-forward` connects to the pod's loopback address.
    options.append("--dashboard-host=0.0.0.0")
    pod = _pod(config, config.head, head_name(config), {ROLE_LABEL: "head"}, options)
    spec, container = pod["spec"], pod["spec"]["containers"][0]
    spec["serviceAccountName"] = head_name(config)
    secret = {"secretName": head_name(config), "items": [{"key": "cluster.yaml", "path": "cluster.yaml"}]}
    _mount(spec, {"name": "obsray-config", "secret": secret}, _CONFIG_FOLDER)
    parts = [head_name(config), config.provider.namespace, "svc", "cluster.local"]
    names = ",".join(".".join(parts[: length + 1]) for length in range(len(parts)))
    container["env"][:0] = [
        _field("OBSRAY_POD_UID", "metadata.uid"),
        {"name": "OBSRAY_DASHBOARD_HOSTS", "value": names},
    ]
    container.setdefault("ports", []).extend({"name": n, "containerPort": port} for n, port in ports.items())
    probe: Object = {"httpGet": {"path": "/healthz", "port": "dashboard"}, "periodSeconds": 5}
    if config.provider.state_secret is not None:
        if "readinessProbe" in container:
            raise ProviderError(
                "with state_secret, the head's readinessProbe is obsray's: the Service follows it"
            )
        probe = {
            "httpGet": {"path": "/healthz/active", "port": "dashboard"},
            "periodSeconds": 1,
            "failureThreshold": 2,
        }
    container.setdefault("readinessProbe", probe)
    return pod


def worker_pod(
    config: ClusterConfig, kind: NodeType, machine_id: str, address: str, head: tuple[str, str] | None
) -> Object:
    """`head` is the kind and the uid of the object that `heads` describes."""
    labels = {ROLE_LABEL: "worker", MACHINE_LABEL: machine_id}
    options = [f"--address={address}", *node_options(kind, machine_id)]
    pod = _pod(config, kind, worker_name(config, machine_id), labels, options)
    pod["spec"].setdefault("automountServiceAccountToken", "serviceAccountName" in pod["spec"])
    if head:
        # Kubernetes then removes the workers of a cluster that can have no head any more.
        version = "v1" if head[0] == "Pod" else "apps/v1"
        owner = {"apiVersion": version, "kind": head[0], "name": head_name(config), "uid": head[1]}
        pod["metadata"]["ownerReferences"] = [owner]
    return pod


def _ports(config: ClusterConfig) -> dict[str, int]:
    return {
        "gcs": config.provider.port or PORT,
        "dashboard": config.provider.dashboard_port or DASHBOARD_PORT,
    }


def _object(config: ClusterConfig, version: str, kind: str, **fields: object) -> Object:
    labels = {"app.kubernetes.io/managed-by": "obsray", CLUSTER_LABEL: config.name}
    metadata = {"name": head_name(config), "namespace": config.provider.namespace, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def _pod(
    config: ClusterConfig, kind: NodeType, name: str, labels: dict[str, str], options: list[str]
) -> Object:
    """The type's `node_config` is the template; its first container runs the node."""
    template = copy.deepcopy(kind.pod)
    spec = template.get("spec") or {}
    pod = _object(config, "v1", "Pod", spec=spec)
    given = template.get("metadata") or {}
    all_labels = {**given.get("labels", {}), **pod["metadata"]["labels"], TYPE_LABEL: kind.name, **labels}
    pod["metadata"] = {**given, **pod["metadata"], "name": name, "labels": all_labels}
    spec["restartPolicy"] = "Never"
    # A Service named obsray-... would otherwise set variables that look like obsray's settings.
    spec.setdefault("enableServiceLinks", False)
    grace = int(spec.setdefault("terminationGracePeriodSeconds", _GRACE))
    spec["containers"] = spec.get("containers") or [{}]
    container = spec["containers"][0]
    container.setdefault("name", "obsray")
    container.setdefault("image", config.provider.image)
    container["resources"] = _resources(kind, labels[ROLE_LABEL], container.get("resources") or {})
    spec["securityContext"] = _security(spec.get("securityContext") or {})
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    container["command"] = ["obsray"]
    container["args"] = [
        "start",
        "--block",
        "--host=$(OBSRAY_POD_IP)",
        *(part.replace("$", "$$") for part in options),
    ]
    token = {"secretKeyRef": {"name": head_name(config), "key": "token"}}
    container["env"] = [
        # The drain that SIGTERM starts must end, and the journals be shipped, before the SIGKILL.
        {"name": "OBSRAY_DRAIN_DEADLINE", "value": f"{max(grace - 15, grace / 2):g}s"},
        _field("OBSRAY_POD_IP", "status.podIP"),
        {"name": "OBSRAY_TOKEN", "valueFrom": token},
        *container.get("env", ()),
    ]
    _mount(spec, {"name": "obsray-shm", "emptyDir": {"medium": "Memory"}}, "/dev/shm")
    return pod


def _resources(kind: NodeType, role: str, given: Object) -> Object:
    """Fills in each amount that the template leaves out. Kubernetes takes a limit as the request too."""
    requests, limits = dict(given.get("requests") or {}), dict(given.get("limits") or {})
    named = requests.keys() | limits.keys()
    least_cpus, own_memory = _OWN_NEEDS[role]
    if "cpu" not in named:
        requests["cpu"] = f"{math.ceil(max(kind.resources.get('CPU', 0), least_cpus) * 1000)}m"
    if "memory" not in named:
        offered = kind.resources.get("memory", 0) + kind.resources.get("object_store_memory", 0)
        requests["memory"] = str(int(max(offered, own_memory)))
    if (gpus := kind.resources.get("GPU")) and not any(name.endswith("/gpu") for name in named):
        limits["nvidia.com/gpu"] = str(math.ceil(gpus))
    return given | {
        name: section for name, section in (("requests", requests), ("limits", limits)) if section
    }


def _security(given: Object) -> Object:
    """A new volume belongs to root, and the node does not run as root. `fsGroup: null` turns this off."""
    # The policy keeps the kubelet from opening every private file of the history to the group at each start.
    defaults = {"fsGroup": given.get("runAsGroup", _IMAGE_USER), "fsGroupChangePolicy": "OnRootMismatch"}
    return {name: value for name, value in (defaults | given).items() if value is not None}


def _field(variable: str, path: str) -> Object:
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _mount(spec: Object, volume: Object, path: str) -> None:
    mounts = spec["containers"][0].setdefault("volumeMounts", [])
    if not any(mount.get("mountPath") == path for mount in mounts):
        mounts.append({"name": volume["name"], "mountPath": path})
        spec.setdefault("volumes", []).append(volume)

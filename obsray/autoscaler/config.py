"""The cluster file: Ray's keys, checked."""

import re
from typing import Any

import msgspec

from obsray.autoscaler import document
from obsray.autoscaler.document import ClusterFileError, Value
from obsray.runtime.scheduling import labels
from obsray.wire.ports import Ports

__all__ = ["ClusterConfig", "ClusterFileError", "NodeType", "load", "parse"]

_COMMANDS = ("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands")
_START_COMMANDS = ("head_start_ray_commands", "worker_start_ray_commands")
_TUNING = ("metadata", "no_restart", "auth_mode")
_UNSUPPORTED = ("docker", "cluster_synced_files", "file_mounts_sync_continuously", "rsync_filter")
_TOP = (
    "cluster_name", "provider", "max_workers", "min_workers", "upscaling_speed", "idle_timeout_minutes",
    "launch_timeout_s", "available_node_types", "head_node_type", "auth", "file_mounts", "rsync_exclude",
    *_COMMANDS, *_START_COMMANDS, *_TUNING, *_UNSUPPORTED,
)  # fmt: skip
_NODE_TYPE = (
    "node_config", "resources", "labels", "min_workers", "max_workers", "idle_timeout_s", "priority",
    "initialization_commands", "worker_setup_commands", "docker",
)  # fmt: skip
_PORTS = ("port", "dashboard_port", "min_worker_port", "max_worker_port")
_PROVIDERS = {
    "local": ("type", *_PORTS),
    "ssh": ("type", *_PORTS, "head_ip", "external_head_ip", "worker_ips", "home"),
    "kubernetes": ("type", *_PORTS, "namespace", "image", "context", "state_secret", "heads"),
}
_NODE_CONFIG = {"ssh": ("ips",), "kubernetes": ("apiVersion", "kind", "metadata", "spec")}
_POD_TEXT_MAPPINGS = ("labels", "annotations", "nodeSelector", "matchLabels")
_POD_TEXTS = ("value", "values", "name", "command", "args")
_POD_COUNTS = (
    "containerPort", "hostPort", "terminationGracePeriodSeconds", "activeDeadlineSeconds", "tolerationSeconds",
    "runAsUser", "runAsGroup", "fsGroup",
)  # fmt: skip
_AUTH = ("ssh_user", "ssh_private_key", "ssh_port", "ssh_proxy_command", "ssh_options")

_CLUSTER_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,39}", re.ASCII)
_DNS_NAME = re.compile(r"[a-z]([a-z0-9-]*[a-z0-9])?")
_SECRET_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_SECRET_KEY = re.compile(r"[\w.-]{1,253}", re.ASCII)
_MOST_HEADS = 5
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)
_HOST = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_STOCK_START = re.compile(
    r"\s*(ulimit -\w+ \w+|(obs)?ray stop|(obs)?ray start( +--(head|disable-usage-stats|"
    r"(address|port|object-manager-port|autoscaling-config)[= ]\S+))*|)\s*"
)


class NodeType(msgspec.Struct, frozen=True):
    """One kind of machine that the autoscaler may launch, and how many of it."""

    name: str
    resources: dict[str, float]
    labels: dict[str, str] = {}
    min_workers: int = 0
    max_workers: int = 0
    idle_timeout: float = 300.0
    priority: int = 0
    setup_commands: list[str] = []
    """All that runs on a machine of this type before its node starts, in order."""
    ips: list[str] = []
    pod: dict[str, Any] = {}


class ProviderConfig(msgspec.Struct, frozen=True):
    """Where machines come from, and how the head is reached there."""

    type: str = "local"
    port: int | None = None
    dashboard_port: int | None = None
    head_ip: str = ""
    external_head_ip: str = ""
    home: str = ""
    namespace: str = "default"
    image: str = ""
    context: str = ""
    min_worker_port: int | None = None
    max_worker_port: int | None = None
    state_secret: tuple[str, str] | None = None
    """The name of the Secret that has the URL of the heads' PostgreSQL database, and its key there."""
    heads: int = 1


class Auth(msgspec.Struct, frozen=True):
    """How `ssh` logs in to a machine."""

    user: str = ""
    private_key: str = ""
    port: int | None = None
    proxy_command: str = ""
    options: list[str] = []


class ClusterConfig(msgspec.Struct, frozen=True):
    """A whole cluster file, after it has been checked."""

    name: str
    head: NodeType
    workers: dict[str, NodeType]
    max_workers: int
    provider: ProviderConfig = ProviderConfig()
    upscaling_speed: float = 1.0
    launch_timeout: float = 600.0
    auth: Auth = Auth()
    file_mounts: dict[str, str] = {}
    mount_excludes: list[str] = []
    text: str = ""
    """The file itself, which the head gets a copy of."""


def load(path: str) -> ClusterConfig:
    return _cluster(*document.read(path))


def parse(text: str, path: str = "cluster.yaml") -> ClusterConfig:
    return _cluster(document.parse(text, path), text)


def _cluster(top: Value, text: str) -> ClusterConfig:
    top.mapping(_TOP)
    provider = _provider(top["provider"])
    _refuse_what_would_be_ignored(top, provider.type)
    name = _matching(top["cluster_name"].required(), _CLUSTER_NAME, "up to 40 letters, digits, - and _")
    if provider.type == "kubernetes":
        _matching(
            top["cluster_name"], _DNS_NAME, "lower-case letters, digits and -, to name Kubernetes objects"
        )
    head, workers = _node_types(top, provider)
    most = top["max_workers"].count(sum(kind.max_workers for kind in workers.values()))
    if provider.type == "ssh":
        most = min(most, len({ip for kind in workers.values() for ip in kind.ips}))
    if (least := sum(kind.min_workers for kind in workers.values())) > most:
        raise top["max_workers"].error(f"allows {most} workers, but the min_workers add up to {least}")
    mounts = top["file_mounts"].mapping()
    return ClusterConfig(
        name, head, workers, most, provider,
        upscaling_speed=top["upscaling_speed"].number(1.0),
        launch_timeout=top["launch_timeout_s"].number(600.0),
        auth=_auth(top["auth"]),
        file_mounts={remote: local.required().text() for remote, local in mounts.items()},
        mount_excludes=top["rsync_exclude"].texts(),
        text=text,
    )  # fmt: skip


def _refuse_what_would_be_ignored(top: Value, provider: str) -> None:
    for key in _UNSUPPORTED:
        if top[key].plain():
            raise top[key].error("is not supported by obsray")
    for key in (*_COMMANDS, "file_mounts", "auth"):
        if provider != "ssh" and top[key].plain():
            raise top[key].error(f"is only for the ssh provider, and this file's is {provider}")
    for command in (item for key in _START_COMMANDS for item in top[key].items()):
        if not all(_STOCK_START.fullmatch(part) for part in re.split(r";|&&", command.text())):
            raise command.error(
                "is not supported: obsray starts each node itself. Give resources and labels in the node "
                "type, and other commands in setup_commands."
            )


def _provider(value: Value) -> ProviderConfig:
    kind = value["type"].text("local")
    if kind == "local" and value["head_ip"]:
        kind = "ssh"  # What Ray calls its local provider.
    if kind not in _PROVIDERS:
        raise value["type"].error(f"must be local, ssh or kubernetes, not {kind!r}")
    value.mapping(_PROVIDERS[kind])
    head_ip = _host(value["head_ip"].required()) if kind == "ssh" else ""
    lowest, highest = _port(value["min_worker_port"]), _port(value["max_worker_port"])
    try:
        Ports.between(lowest, highest)
    except ValueError as error:
        raise value.error(f"has a wrong range of ports: {error}") from None
    return ProviderConfig(
        kind, _port(value["port"]), _port(value["dashboard_port"]), head_ip,
        external_head_ip=_host(value["external_head_ip"]) if value["external_head_ip"] else head_ip,
        home=value["home"].text(),
        namespace=value["namespace"].text("default"),
        image=value["image"].text(),
        context=value["context"].text(),
        min_worker_port=lowest, max_worker_port=highest,
        state_secret=_state_secret(value["state_secret"]), heads=_heads(value),
    )  # fmt: skip


def _state_secret(value: Value) -> tuple[str, str] | None:
    """No message quotes the value, since someone may have put the URL itself there."""
    if not value:
        return None
    if isinstance(value.plain(), dict):
        value.mapping(("name", "key"))
        name, key = value["name"].required().text(), value["key"].text("url")
    else:
        name, key = value.text(), "url"
    if not (_SECRET_NAME.fullmatch(name) and _SECRET_KEY.fullmatch(key)):
        raise value.error("must name a Secret that holds the database's URL, and not be the URL itself")
    return name, key


def _heads(provider: Value) -> int:
    heads = provider["heads"].count(2 if provider["state_secret"] else 1)
    if not 1 <= heads <= _MOST_HEADS:
        raise provider["heads"].error(f"must be from 1 to {_MOST_HEADS}")
    if heads > 1 and not provider["state_secret"]:
        raise provider["heads"].error(
            "needs state_secret: heads share the cluster's state through PostgreSQL"
        )
    return heads


def _auth(value: Value) -> Auth:
    value.mapping(_AUTH)
    return Auth(
        value["ssh_user"].text(), value["ssh_private_key"].text(), _port(value["ssh_port"]),
        value["ssh_proxy_command"].text(), value["ssh_options"].texts(),
    )  # fmt: skip


def _node_types(top: Value, provider: ProviderConfig) -> tuple[NodeType, dict[str, NodeType]]:
    listed = top["available_node_types"].mapping()
    if not listed and provider.type == "ssh":
        return _bare_machines(top, provider)
    if not listed:
        raise top["available_node_types"].error("is missing: list the head's type and the workers'")
    if top["min_workers"].count():
        raise top["min_workers"].error("belongs in a node type")
    head_name = top["head_node_type"].required().text()
    if head_name not in listed:
        raise top["head_node_type"].error(f"must be one of {', '.join(listed)}, not {head_name!r}")
    head = _node_type(head_name, listed[head_name], top, provider, head=True)
    workers = {
        name: _node_type(name, value, top, provider, head=False)
        for name, value in listed.items()
        if name != head_name or value["max_workers"].count() or value["min_workers"].count()
    }
    return head, workers


def _bare_machines(top: Value, provider: ProviderConfig) -> tuple[NodeType, dict[str, NodeType]]:
    """Ray's form for a fixed list: every machine joins, with the resources that it turns out to have."""
    ips = _hosts(top["provider"]["worker_ips"], provider)
    most = min(top["max_workers"].count(len(ips)), len(ips))
    common = [*top["initialization_commands"].texts(), *top["setup_commands"].texts()]
    worker = NodeType(
        "worker", {}, min_workers=top["min_workers"].count(most), max_workers=most, ips=ips,
        idle_timeout=top["idle_timeout_minutes"].number(5) * 60,
        setup_commands=[*common, *top["worker_setup_commands"].texts()],
    )  # fmt: skip
    return NodeType("head", {}, setup_commands=[*common, *top["head_setup_commands"].texts()]), {
        "worker": worker
    }


def _node_type(name: str, value: Value, top: Value, provider: ProviderConfig, *, head: bool) -> NodeType:
    if not _LABEL_VALUE.fullmatch(name):
        raise value.error("must be named with up to 63 letters, digits, -, _ and .")
    value.mapping(_NODE_TYPE)
    value["node_config"].mapping(_NODE_CONFIG.get(provider.type))
    for key in ("docker", "node_config", "initialization_commands", "worker_setup_commands"):
        usable = (
            provider.type != "local" if key == "node_config" else provider.type == "ssh" and key != "docker"
        )
        if value[key].plain() and not usable:
            raise value[key].error(f"is not supported with the {provider.type} provider")
    resources = _resources(value["resources"])
    if provider.type == "kubernetes":
        resources = _container_resources(value["node_config"], provider) | resources
    own = value["initialization_commands"] or top["initialization_commands"]
    last = (
        top["head_setup_commands"] if head else value["worker_setup_commands"] or top["worker_setup_commands"]
    )
    kind = NodeType(
        name, resources, _labels(value["labels"]),
        idle_timeout=value["idle_timeout_s"].number(top["idle_timeout_minutes"].number(5) * 60),
        priority=value["priority"].count(),
        setup_commands=[*own.texts(), *top["setup_commands"].texts(), *last.texts()],
        pod=_pod_template(value["node_config"]) or {} if provider.type == "kubernetes" else {},
    )  # fmt: skip
    return kind if head else _with_limits(kind, value, top, provider)


def _with_limits(kind: NodeType, value: Value, top: Value, provider: ProviderConfig) -> NodeType:
    if "CPU" not in kind.resources:
        raise value["resources"]["CPU"].error("is missing: the autoscaler must know what a new node brings")
    least = value["min_workers"].count()
    most = value["max_workers"].count(top["max_workers"].count(max(least, 2)))
    ips = []
    if provider.type == "ssh":
        ips = _hosts(value["node_config"]["ips"] or top["provider"]["worker_ips"].required(), provider)
        most = min(most, len(ips)) if value["max_workers"] or top["max_workers"] else len(ips)
    if least > most:
        raise value["min_workers"].error(f"is {least}, but the type can have at most {most} workers")
    return msgspec.structs.replace(kind, min_workers=least, max_workers=most, ips=ips)


def _pod_template(value: Value, key: str = "") -> Any:
    """The API refuses `value: 8000` and `containerPort: "8000"`, though both are plain to a reader."""
    plain = value.plain()
    if isinstance(plain, dict):
        entries = value.mapping().items()
        if key in _POD_TEXT_MAPPINGS:
            return {name: item.text() for name, item in entries}
        return {name: _pod_template(item, name) for name, item in entries}
    if isinstance(plain, list):
        return [_pod_template(item, key) for item in value.items()]
    if value and key in _POD_TEXTS:
        return value.text()
    is_port_number = key == "port" and value.text().isdecimal()
    return value.count() if isinstance(plain, str) and (key in _POD_COUNTS or is_port_number) else plain


def _container_resources(pod: Value, provider: ProviderConfig) -> dict[str, float]:
    containers = pod["spec"]["containers"].items()
    first = containers[0] if containers else pod["spec"]["containers"]
    if not provider.image and not (containers and first["image"]):
        raise pod.error("names no image, and neither does provider.image")
    for key in ("command", "args") if containers else ():
        if first[key]:
            raise first[key].error("cannot be set: the first container runs the node")
    found = {}
    # Not memory: the container's also holds the object store, so it is not all there for tasks to reserve.
    for section in ("requests", "limits") if containers else ():
        for key, amount in first["resources"][section].mapping().items():
            if key == "cpu" or key.endswith("/gpu"):
                if not (match := re.fullmatch(r"(\d*\.?\d+)(m?)", amount.text())):
                    raise amount.error("must be a quantity such as 2 or 500m")
                found["CPU" if key == "cpu" else "GPU"] = float(match[1]) / (1000 if match[2] else 1)
    return found


def _resources(value: Value) -> dict[str, float]:
    spelling = {name.lower(): name for name in ("CPU", "GPU", "memory")}
    for name, amount in value.mapping().items():
        if spelling.get(name.lower(), name) != name:
            raise amount.error(f"must be written {spelling[name.lower()]}")
    return {name: amount.required().number() for name, amount in value.mapping().items()}


def _labels(value: Value) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, text in value.mapping().items():
        given = {key: text.required().text()}
        try:
            found |= labels.check(given, selector=False)
        except ValueError as error:
            raise text.error(f"is refused. {error}") from None
    return found


def _matching(value: Value, pattern: re.Pattern[str], wanted: str) -> str:
    if not pattern.fullmatch(value.text()):
        raise value.error(f"must be {wanted}, not {value.text()!r}")
    return value.text()


def _host(value: Value) -> str:
    return _matching(value, _HOST, "an IPv4 address or a host name")


def _hosts(value: Value, provider: ProviderConfig) -> list[str]:
    hosts: list[str] = []
    for item in value.items():
        if (host := _host(item)) in hosts or host == provider.head_ip:
            raise item.error(f"is {host}, which is already the head or a worker")
        hosts.append(host)
    return hosts


def _port(value: Value) -> int | None:
    if value and not 0 < value.count() < 65536:
        raise value.error("must be a port, from 1 to 65535")
    return value.count() if value else None

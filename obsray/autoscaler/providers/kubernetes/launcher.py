"""`up` and `down` on Kubernetes."""

import base64
import secrets
import time
from collections.abc import Callable

import yaml

from obsray.autoscaler.config import ClusterConfig
from obsray.autoscaler.machines import ProviderError
from obsray.autoscaler.providers.kubernetes import manifests
from obsray.autoscaler.providers.kubernetes.api import Api, Object
from obsray.autoscaler.providers.kubernetes.provider import machine_of
from obsray.base import formatting, settings

_KINDS = ("Secret", "ServiceAccount", "Role", "RoleBinding", "Service")


def preview(config: ClusterConfig) -> str:
    """Ready for `kubectl apply -f -`, with a token made for this output alone."""
    objects = [*manifests.supporting_objects(config, secrets.token_hex(32)), manifests.heads(config)]
    return yaml.safe_dump_all(objects, sort_keys=False)


def up(config: ClusterConfig, say: Callable[[str], None], wait: bool) -> str:
    api, name = _api(config), manifests.head_name(config)
    heads = manifests.heads(config)
    _refuse_strangers(api, config)
    _check_state(api, config)
    secret = api.get("Secret", name)
    token = base64.b64decode(secret["data"]["token"]).decode() if secret else settings.TOKEN.get()
    for body in manifests.supporting_objects(config, token or secrets.token_hex(32)):
        api.apply(body)
        say(f"{body['kind']} {name} is in place")
    head = api.get("Pod", name)
    if head and (machine_of(head).ended or "deletionTimestamp" in head["metadata"]):
        say(f"Replacing the head, which has ended. {machine_of(head).note}".strip())
        _remove_pods(api, config)
    if heads["kind"] == "ReplicaSet":
        api.apply(heads)
        say(f"ReplicaSet {name} is in place, for {formatting.count(config.provider.heads, 'head')}")
    elif api.create(heads) is None:
        say("The head is already there. It follows this file once Kubernetes has updated its Secret.")
    if wait:
        (_wait_until_one_is_active if config.provider.state_secret else _wait_until_ready)(api, config, say)
    kubectl = f"kubectl --namespace {config.provider.namespace}"
    port = config.provider.dashboard_port or manifests.DASHBOARD_PORT
    return (
        f"Cluster {config.name} is {'up' if wait else 'starting'}. To submit a job from here:\n"
        f"  {kubectl} port-forward service/{name} {port} &\n"
        f"  export OBSRAY_TOKEN=$({kubectl} get secret {name} -o jsonpath='{{.data.token}}' | base64 -d)\n"
        f"  obsray job submit --address http://127.0.0.1:{port} --working-dir . -- python script.py"
    )


def down(config: ClusterConfig, say: Callable[[str], None]) -> str:
    api, name = _api(config), manifests.head_name(config)
    _refuse_strangers(api, config)
    has_state = api.delete("ReplicaSet", name) or config.provider.state_secret is not None
    pods = _remove_pods(api, config)
    kinds = [kind for kind in reversed(_KINDS) if not (has_state and kind == "Secret")]
    removed = [kind for kind in kinds if api.delete(kind, name)]
    if not pods and not removed:
        return f"Cluster {config.name} has nothing in namespace {config.provider.namespace}."
    if has_state:
        return (
            f"Cluster {config.name} is down. Its state is still in PostgreSQL and its token in Secret {name}, "
            "so `up` carries it on. For a new cluster, give `up` an empty database."
        )
    return f"Cluster {config.name} is down."


def _api(config: ClusterConfig) -> Api:
    return Api(config.provider.namespace, config.provider.context)


def _refuse_strangers(api: Api, config: ClusterConfig) -> None:
    name = manifests.head_name(config)
    for kind in (*_KINDS, "Pod", "ReplicaSet"):
        found = api.get(kind, name)
        if found and found["metadata"].get("labels", {}).get(manifests.CLUSTER_LABEL) != config.name:
            raise ProviderError(
                f"{kind} {name} exists, and obsray did not make it. Choose another cluster_name."
            )


def _check_state(api: Api, config: ClusterConfig) -> None:
    wanted, name = config.provider.state_secret, manifests.head_name(config)
    if api.get("Pod" if wanted else "ReplicaSet", name):
        raise ProviderError(
            f"cluster {config.name} runs with{'out' * bool(wanted)} state_secret. Run `down` first."
        )
    if wanted and wanted[1] not in (api.get("Secret", wanted[0]) or {}).get("data", {}):
        raise ProviderError(
            f"namespace {config.provider.namespace} has no Secret {wanted[0]} with the key {wanted[1]}. Make it with "
            f"`kubectl --namespace {config.provider.namespace} create secret generic {wanted[0]} "
            f"--from-file={wanted[1]}=FILE`, where FILE holds the postgresql:// URL."
        )


def _remove_pods(api: Api, config: ClusterConfig) -> bool:
    """The head goes first, or its autoscaler would replace the workers."""
    found = False
    deadline = time.monotonic() + config.launch_timeout
    while pods := api.find("Pod", f"{manifests.CLUSTER_LABEL}={config.name}"):
        found = True
        names = sorted(pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"])
        for name in names:
            api.delete("Pod", name)
        if time.monotonic() > deadline:
            left = ", ".join(pod["metadata"]["name"] for pod in pods)
            raise ProviderError(
                f"after {config.launch_timeout:g} s these pods are still being deleted: {left}"
            )
        time.sleep(0.5)
    return found


def _is_ready(pod: Object) -> bool:
    return any(c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", ()))


def _wait_until_one_is_active(api: Api, config: ClusterConfig, say: Callable[[str], None]) -> None:
    """A head that ends is started again, so its trouble is told and waited out."""
    said: dict[str, None] = {}
    deadline = time.monotonic() + config.launch_timeout
    say("Waiting for a head to become active")
    while not any(map(_is_ready, pods := api.find("Pod", manifests.head_selector(config)))):
        refusals = (
            (api.get("ReplicaSet", manifests.head_name(config)) or {}).get("status", {}).get("conditions", ())
        )
        for note in (*(machine_of(pod).note for pod in pods), *(each.get("message") for each in refusals)):
            if note and note not in said:
                said[note] = None
                say(note)
        if time.monotonic() > deadline:
            last = next(reversed(said), "")
            raise ProviderError(
                f"no head was active after {config.launch_timeout:g} s (launch_timeout_s). {last}".strip()
            )
        time.sleep(0.5)


def _wait_until_ready(api: Api, config: ClusterConfig, say: Callable[[str], None]) -> None:
    name, said = manifests.head_name(config), ""
    deadline = time.monotonic() + config.launch_timeout
    say(f"Waiting for pod {name}")
    while time.monotonic() < deadline:
        pod = api.get("Pod", name)
        if pod is None:
            raise ProviderError(f"pod {name} was deleted before it was ready")
        machine = machine_of(pod)
        if machine.ended:
            raise ProviderError(machine.note or f"pod {name} ended before it was ready")
        if _is_ready(pod):
            return
        if machine.note and machine.note != said:
            say(said := machine.note)
        time.sleep(0.5)
    raise ProviderError(
        f"pod {name} was not ready after {config.launch_timeout:g} s (launch_timeout_s). {said}".strip()
    )

import base64
import urllib.error

import pytest
import yaml

import obsray
from obsray.autoscaler import config
from obsray.autoscaler.machines import ProviderError
from obsray.autoscaler.providers.kubernetes import manifests
from obsray.autoscaler.providers.kubernetes.api import Api
from obsray.autoscaler.providers.kubernetes.provider import machine_of
from obsray.autoscaler.sdk import request_resources
from obsray.base import layout
from obsray.job_submission import JobSubmissionClient
from tests.autoscaler import burst
from tests.autoscaler.kubernetes_rig import NAMESPACE, PODS, ApiServer, Kubelet
from tests.support.ports import free_port
from tests.support.programs import require_module, run_cli
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(400)

FILE = """
cluster_name: kube
provider: {{type: kubernetes, image: obsray, port: {port}, dashboard_port: {dashboard_port}}}
head_node_type: head
available_node_types:
  head:
    resources: {{CPU: 0}}
    node_config:
      spec: {{containers: [{{env: [{{name: OBSRAY_AUTOSCALER_INTERVAL, value: 200ms}}]}}]}}
  small:
    max_workers: 2
    idle_timeout_s: 4
    node_config:
      metadata: {{labels: {{team: vision}}}}
      spec:
        terminationGracePeriodSeconds: 100
        containers: [{{name: main, resources: {{limits: {{cpu: 1000m, memory: 2Gi}}}}}}]
"""
CORE = f"/api/v1/namespaces/{NAMESPACE}"


@pytest.fixture(scope="module")
def cluster_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("up") / "cluster.yaml"
    path.write_text(FILE.format(port=free_port(), dashboard_port=free_port()))
    return path


@pytest.fixture(scope="module")
def api(module_home, tmp_path_factory):
    require_module("kubernetes")
    server = ApiServer(tmp_path_factory.mktemp("api"))
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def kubelet(api, cluster_file, module_home):
    with Kubelet(api, module_home) as running, pytest.MonkeyPatch.context() as patch:
        env = {"KUBECONFIG": api.kubeconfig("admin")}
        run_cli("up", cluster_file, env=env)
        token = base64.b64decode(api.call("GET", f"{CORE}/secrets/kube-head")["data"]["token"]).decode()
        patch.setenv("OBSRAY_TOKEN", token)
        patch.setenv("OBSRAY_HOME", str(running.home("kube-head")))
        patch.setenv("OBSRAY_ADDRESS", layout.running_nodes()[0].head.address)
        yield running
        obsray.shutdown()
        run_cli("down", cluster_file, env=env)
        assert api.pods() == {}
        assert api.call("GET", f"{CORE}/secrets")["items"] == []
        assert (
            api.call("GET", f"/apis/rbac.authorization.k8s.io/v1/namespaces/{NAMESPACE}/roles")["items"] == []
        )


@pytest.fixture
def history(kubelet):
    return layout.clusters()[0].history


@pytest.fixture
def driver(kubelet):
    """One worker is asked for, so that it stays while it is idle."""
    obsray.init(ignore_reinit_error=True)
    request_resources(num_cpus=1)


def worker():
    """The pod's name and the node's id, once there is one worker."""

    def only_one():
        nodes = [node for node in obsray.nodes() if node["State"] != "DEAD" and node["Resources"].get("CPU")]
        return len(nodes) == 1 and nodes[0]["State"] == "ALIVE" and nodes[0]

    node = wait_until(only_one)
    return f"kube-worker-{node['Labels']['obsray.io/machine']}", node["NodeID"]


def loss_of(history, node_id):
    return wait_until(
        lambda: [e for e in burst.events(history, "autoscaler.node_lost") if e.node_id == node_id]
    )[0]


def test_a_dry_run_prints_every_object_and_needs_no_cluster(cluster_file):
    objects = list(
        yaml.safe_load_all(run_cli("up", cluster_file, "--dry-run", env={"KUBECONFIG": "absent"}).stdout)
    )
    assert [each["kind"] for each in objects] == [
        "Secret",
        "ServiceAccount",
        "Role",
        "RoleBinding",
        "Service",
        "Pod",
    ]
    assert objects[4]["spec"]["selector"].items() <= objects[5]["metadata"]["labels"].items()
    assert base64.b64decode(objects[0]["data"]["token"]).decode() not in str(objects[5])


def test_a_workers_pod_keeps_its_template_and_drains_within_its_grace_period(cluster_file):
    cluster = config.load(str(cluster_file))
    pod = manifests.worker_pod(cluster, cluster.workers["small"], "m1", "10.0.0.1:6379", ("Pod", "uid"))
    (container,) = pod["spec"]["containers"]
    assert (pod["metadata"]["labels"]["team"], container["name"], container["image"]) == (
        "vision",
        "main",
        "obsray",
    )
    assert {"name": "OBSRAY_DRAIN_DEADLINE", "value": "85s"} in container["env"]
    assert "--num-cpus=1" in container["args"]
    assert pod["spec"]["automountServiceAccountToken"] is False
    pod["status"] = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on memory."}
    machine = machine_of(pod)
    assert (machine.id, machine.kind, machine.ended, machine.reason) == ("m1", "small", True, "PREEMPTED")
    assert "low on memory" in machine.note


def test_a_burst_scales_up_from_zero_finishes_and_drains_back_to_zero(api, history, tmp_path):
    (tmp_path / "burst.py").write_text(burst.PROGRAM)
    client = JobSubmissionClient()
    job = client.submit_job(entrypoint="python burst.py", runtime_env={"working_dir": tmp_path})
    assert "nodes used: 2" in "".join(client.follow_job_logs(job))
    burst.check_it_went_up_and_back_down(history)
    wait_until(lambda: list(api.pods()) == ["kube-head"])


@pytest.mark.parametrize(
    "path", [f"{CORE}/secrets/kube-head", f"{CORE}/services", "/api/v1/namespaces/kube-system/pods"]
)
def test_the_heads_account_may_do_nothing_but_manage_its_namespaces_pods(api, kubelet, path):
    token = api.account_token("kube-head")
    assert api.call("GET", PODS, token=token)["items"]
    with pytest.raises(urllib.error.HTTPError, match="403"):
        api.call("GET", path, token=token)


def test_why_says_that_a_node_is_launching_and_what_holds_its_pod(kubelet):
    obsray.init(ignore_reinit_error=True)
    kubelet.is_full = True
    ref = obsray.remote(lambda: 1).remote()
    summary = wait_until(lambda: "Insufficient cpu" in (text := obsray.why(ref).summary) and text)
    assert "has been launching" in summary
    request_resources(num_cpus=1)
    kubelet.is_full = False
    assert obsray.get(ref, timeout=90) == 1


def test_evicting_a_pod_drains_its_node_so_its_task_finishes_and_it_is_replaced(
    api, driver, history, tmp_path
):
    @obsray.remote(max_retries=0)
    def held():
        (tmp_path / "started").touch()
        wait_until((tmp_path / "go").exists)
        return "done"

    (pod, node_id), ref = worker(), held.remote()
    wait_until((tmp_path / "started").exists)
    api.call(
        "POST",
        f"{PODS}/{pod}/eviction",
        {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}},
    )
    wait_until(lambda: any(node["State"] == "DRAINING" for node in obsray.nodes()))
    (tmp_path / "go").touch()
    assert obsray.get(ref, timeout=90) == "done"
    loss = loss_of(history, node_id)
    assert loss.reason == "PREEMPTED" and f"pod {pod} was evicted" in loss.message
    assert next(node.reason for node in burst.workers(history) if node.entity_id == node_id) == "DRAINED"
    assert worker()[1] != node_id


def test_a_pod_that_is_killed_for_memory_is_reported_removed_and_replaced(api, kubelet, driver, history):
    pod, node_id = worker()
    kubelet.kill_for_memory(pod)
    loss = loss_of(history, node_id)
    assert loss.reason == "OUT_OF_MEMORY" and "OOM-killed at its memory limit of 2Gi" in loss.message
    wait_until(lambda: pod not in api.pods() and worker()[1] != node_id)


TEMPLATE = """
cluster_name: typed
provider: {type: kubernetes, image: obsray, port: "6380"}
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      metadata: {labels: {version: 1.10}}
      spec:
        terminationGracePeriodSeconds: "90"
        nodeSelector: {spot: false}
        volumes: [{name: history, persistentVolumeClaim: {claimName: history}}]
        containers:
          - env: [{name: THREADS, value: 4}]
            ports: [{containerPort: "8000"}]
            volumeMounts: [{name: history, mountPath: /home/obsray/history}]
  gpu:
    resources: {CPU: 2, GPU: 1, memory: 1e9}
    node_config:
      spec:
        securityContext: {fsGroup: null}
        containers: [{resources: {limits: {memory: 2e9}}}]
"""


def test_the_api_accepts_a_head_that_asks_for_room_and_can_write_to_its_volume(api):
    cluster = config.parse(TEMPLATE)
    head = manifests.head_pod(cluster)
    head["spec"]["serviceAccountName"] = "default"
    head = api.call("POST", f"{PODS}?dryRun=All", head)
    assert head["status"]["qosClass"] == "Burstable"
    assert head["spec"]["containers"][0]["resources"] == {"requests": {"cpu": "500m", "memory": "2147483648"}}
    assert head["spec"]["securityContext"] == {"fsGroup": 1000, "fsGroupChangePolicy": "OnRootMismatch"}
    assert (head["metadata"]["labels"]["version"], head["spec"]["nodeSelector"]) == (
        "1.10",
        {"spot": "false"},
    )
    worker = manifests.worker_pod(cluster, cluster.workers["gpu"], "m1", "10.0.0.1:6380", None)
    spec = api.call("POST", f"{PODS}?dryRun=All", worker)["spec"]
    assert "fsGroup" not in spec["securityContext"]
    assert spec["containers"][0]["resources"]["requests"] == {
        "cpu": "2",
        "memory": "2e9",
        "nvidia.com/gpu": "1",
    }


def test_a_conflict_is_tried_again_and_is_not_taken_for_an_object_that_exists(api, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", api.kubeconfig("admin"))
    client, body = (
        Api(NAMESPACE),
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "raced"}},
    )
    assert client.create(body) and client.create(body) is None
    stale = {**body, "metadata": {"name": "raced", "resourceVersion": "1", "labels": {"a": "b"}}}
    real, conflicts = client._client.request, []

    def racing(method, path, **options):
        """The server's own answer to a lost race, which is what a contended quota gives a new pod."""
        if conflicts and conflicts.pop():
            return real("put", f"{CORE}/serviceaccounts/raced", **{**options, "body": stale})
        return real(method, path, **options)

    monkeypatch.setattr(client._client, "request", racing)
    monkeypatch.setattr("obsray.autoscaler.providers.kubernetes.api._RETRIES", 2)
    conflicts[:] = [True] * 3
    with pytest.raises(ProviderError, match="the object has been modified"):
        client.create({**body, "metadata": {"name": "second"}})
    conflicts[:] = [True] * 2
    assert client.create({**body, "metadata": {"name": "second"}})["metadata"]["uid"]


@pytest.mark.parametrize("affinity", ["null", "{podAntiAffinity: {%s: [{weight: 1}]}}"])
def test_two_heads_are_kept_apart_whatever_affinity_the_template_has(affinity):
    key = "preferredDuringSchedulingIgnoredDuringExecution"
    cluster = config.parse(
        "cluster_name: two\nprovider: {type: kubernetes, image: obsray, state_secret: db}\nhead_node_type: head\n"
        "available_node_types: {head: {node_config: {spec: {affinity: " + affinity.replace("%s", key) + "}}}}"
    )
    wishes = manifests.heads(cluster)["spec"]["template"]["spec"]["affinity"]["podAntiAffinity"][key]
    assert [wish["weight"] for wish in wishes] == ([100] if affinity == "null" else [1, 100])

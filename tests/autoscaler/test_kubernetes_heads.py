"""Two heads behind one Service, with Kubernetes' own API server and ReplicaSet controller."""

import base64

import pytest
import yaml

from obsray.autoscaler import config
from obsray.job_submission import JobSubmissionClient
from tests.autoscaler.kubernetes_rig import NAMESPACE, PODS, ApiServer, Kubelet, ServiceProxy
from tests.support.heads import PASSWORD, database  # noqa: F401
from tests.support.ports import free_port
from tests.support.programs import require_module, run_cli
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(500)

FILE = """
cluster_name: pair
provider: {{type: kubernetes, image: obsray, port: {port}, dashboard_port: {web}, state_secret: {secret}}}
head_node_type: head
available_node_types:
  head:
    resources: {{CPU: 0, object_store_memory: 50000000}}
    node_config:
      spec: {{containers: [{{env: [{{name: OBSRAY_HEAD_LEASE, value: 3s}}]}}]}}
  small: {{resources: {{CPU: 1, object_store_memory: 50000000}}, min_workers: 1, max_workers: 2}}
"""
SECRETS = f"/api/v1/namespaces/{NAMESPACE}/secrets"


@pytest.mark.parametrize(
    ("secret", "words"),
    [
        ("'postgresql://me:hunter2@db/x'", "not be the URL itself"),
        ("{name: db, kye: uri}", "Did you mean key"),
        ("null, heads: 2", "needs state_secret"),
        ("db, heads: 0", "from 1 to 5"),
    ],
)
def test_a_wrong_choice_of_heads_is_refused(secret, words):
    with pytest.raises(config.ClusterFileError, match=words) as caught:
        config.parse(FILE.format(port=1, web=2, secret=secret))
    assert "hunter2" not in str(caught.value)


@pytest.fixture
def api(tmp_path_factory):
    require_module("kubernetes")
    server = ApiServer(tmp_path_factory.mktemp("api"))
    try:
        server.start()
        server.start_controllers()
        yield server
    finally:
        server.stop()


def test_the_service_follows_the_active_head_and_the_workers_stay(api, database, home, tmp_path, monkeypatch):  # noqa: F811
    ports, file = (free_port(), free_port()), tmp_path / "cluster.yaml"
    file.write_text(FILE.format(port=ports[0], web=ports[1], secret="{name: db, key: uri}"))
    env = {"KUBECONFIG": api.kubeconfig("admin")}
    assert list(yaml.safe_load_all(run_cli("up", file, "--dry-run").stdout))[-1]["spec"]["replicas"] == 2
    assert "has no Secret db with the key uri" in run_cli("up", file, env=env, check=False).stderr
    api.call("POST", SECRETS, {"metadata": {"name": "db"}, "stringData": {"uri": database.fresh()}})

    def pods(role):
        return {
            name: pod
            for name, pod in api.pods().items()
            if pod["metadata"]["labels"]["obsray.io/role"] == role
        }

    def active_once_another_stands_by():
        def stands_by(name):
            return (log := kubelet.home(name).with_name("log")).exists() and "stand" in log.read_text()

        ready = service.endpoints()
        others = pods("head").keys() - ready.keys()
        return len(ready) == len(others) == 1 and stands_by(*others) and next(iter(ready))

    with Kubelet(api, home) as kubelet, ServiceProxy(api, "pair-head", ports) as service:
        kubelet.names[f"pair-head.{NAMESPACE}.svc"] = service.ADDRESS
        run_cli("up", file, env=env)
        token = base64.b64decode(api.call("GET", f"{SECRETS}/pair-head")["data"]["token"]).decode()
        monkeypatch.setenv("OBSRAY_TOKEN", token)
        client = JobSubmissionClient(f"http://{service.ADDRESS}:{ports[1]}")
        command = (
            f"env | grep -c {PASSWORD[:-1]}[0-9]; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo done"
        )
        job = client.submit_job(entrypoint=command, entrypoint_num_cpus=1)
        wait_until(lambda: client.get_job_logs(job))
        ((worker, pod),) = pods("worker").items()
        assert [owner["kind"] for owner in pod["metadata"]["ownerReferences"]] == ["ReplicaSet"]
        assert PASSWORD not in str(api.pods()) and "OBSRAY_STATE" not in str(pod)

        first = wait_until(active_once_another_stands_by, 120)
        kubelet.lose_machine(first)
        second = wait_until(active_once_another_stands_by, 120)
        assert client.get_job_status(job) == "RUNNING"
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": second}}
        api.call("POST", f"{PODS}/{second}/eviction", eviction)
        third = wait_until(active_once_another_stands_by, 120)
        assert len({first, second, third}) == 3

        (tmp_path / "go").touch()
        assert ("".join(client.follow_job_logs(job)), client.get_job_status(job)) == (
            "0\ndone\n",
            "SUCCEEDED",
        )
        assert list(pods("worker")) == [worker]

        assert "`up` carries it on" in run_cli("down", file, env=env).stdout
        assert api.pods() == {}
        run_cli("up", file, env=env)
        assert client.get_job_logs(job) == "0\ndone\n"
        run_cli("down", file, env=env)

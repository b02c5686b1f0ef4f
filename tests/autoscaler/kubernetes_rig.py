"""A real Kubernetes API server with RBAC, and a stand-in for the kubelet that runs pods as processes."""

import base64
import contextlib
import json
import os
import re
import select
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request

import psutil
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.leaks import kill_all
from tests.support.ports import free_port
from tests.support.programs import require_program
from tests.support.waiting import wait_until

NAMESPACE = "default"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
ADMIN = "admin-token"


class ApiServer:
    def __init__(self, folder):
        self.folder = folder
        self.url = f"https://127.0.0.1:{free_port()}"
        self._processes = []
        self._opener = None

    def start(self):
        folder, etcd, peer = self.folder, *(f"http://127.0.0.1:{free_port()}" for _ in range(2))
        formats = (
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (folder / "signing.key").write_bytes(ec.generate_private_key(ec.SECP256R1()).private_bytes(*formats))
        (folder / "tokens.csv").write_text(f'{ADMIN},admin,1,"system:masters"\n')
        self._run(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            "--unsafe-no-fsync",
        )
        self._run(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--cert-dir={folder}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.url.rpartition(':')[2]}",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            f"--token-auth-file={folder}/tokens.csv",
            f"--service-account-key-file={folder}/signing.key",
            f"--service-account-signing-key-file={folder}/signing.key",
            "--service-account-issuer=https://127.0.0.1",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--enable-priority-and-fairness=false",
        )
        wait_until(self._is_ready, 150, "the API server")
        # The controller manager would make this account.
        self.call(
            "POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts", {"metadata": {"name": "default"}}
        )

    def start_controllers(self):
        """Kubernetes' own, which keep a ReplicaSet complete and delete what has lost its owner."""
        self._run(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig('controllers')}",
            "--controllers=replicaset,garbagecollector",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def call(self, method, path, body=None, token=ADMIN):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Authorization": f"Bearer {token}", "Content-Type": kind}, method=method
        )
        with self._opener.open(request, timeout=60) as response:
            return json.load(response)

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.call("GET", PODS)["items"]}

    def account_token(self, account):
        path = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def kubeconfig(self, name, token=ADMIN):
        server = {"server": self.url, "certificate-authority": f"{self.folder}/apiserver.crt"}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        (self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return str(self.folder / f"{name}.kubeconfig")

    def _run(self, program, *arguments):
        with open(self.folder / f"{program}.log", "w") as log:
            self._processes.append(
                subprocess.Popen([require_program(program), *arguments], stdout=log, stderr=log)
            )

    def _is_ready(self):
        assert all(process.poll() is None for process in self._processes), f"see the logs in {self.folder}"
        with contextlib.suppress(OSError):
            context = ssl.create_default_context(cafile=self.folder / "apiserver.crt")
            handlers = (urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
            self._opener = urllib.request.build_opener(*handlers)
            self.call("GET", "/apis/rbac.authorization.k8s.io/v1/clusterroles/view")
            return self.call("GET", f"/api/v1/namespaces/{NAMESPACE}")


class Kubelet:
    """It is the scheduler too. Each pod has a loopback address, a home, and only its own credentials."""

    def __init__(self, api, folder):
        self._api = api
        self._folder = folder
        self._deadlines = {}
        self._endings = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._loop)
        self.processes = {}
        self.is_full = False
        self.names = {}
        """In place of DNS: the address that stands for each name in a pod's arguments."""

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        for process in self.processes.values():
            process.send_signal(signal.SIGINT)
            process.wait()

    def home(self, name):
        return self._folder / name / "home"

    def kill_for_memory(self, name):
        """As the kernel does to a container's whole cgroup."""
        self._endings[name] = "OOMKilled"
        self._kill(name)

    def lose_machine(self, name):
        """Its processes and its disk go without a word, and then the pod is given up."""
        self._kill(name)
        self.processes[name].wait()
        shutil.rmtree(self.home(name))
        self._api.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})

    def _kill(self, name):
        parent = psutil.Process(self.processes[name].pid)
        kill_all([parent, *parent.children(recursive=True)])

    def _loop(self):
        while not self._stopping.wait(0.2):
            for name, pod in self._api.pods().items():
                try:
                    self._sync(name, pod)
                except urllib.error.HTTPError as error:
                    if error.code not in (404, 409):
                        raise

    def _sync(self, name, pod):
        process, deleted = self.processes.get(name), "deletionTimestamp" in pod["metadata"]
        if process is None and not deleted:
            self._start(name, pod)
        elif process is not None and process.poll() is None:
            if deleted and name not in self._deadlines:
                self._deadlines[name] = time.monotonic() + pod["metadata"]["deletionGracePeriodSeconds"]
                process.terminate()
            elif deleted and time.monotonic() > self._deadlines[name]:
                self._kill(name)
            elif not deleted and (pod["spec"]["restartPolicy"] == "Always" or not is_ready(pod)):
                self._probe(name, pod)
        elif deleted:
            self._api.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})
        elif pod["status"]["phase"] in ("Pending", "Running"):
            code = process.returncode if process.returncode >= 0 else 128 - process.returncode
            log = (self._folder / name / "log").read_text()
            end = {
                "exitCode": code,
                "reason": self._endings.get(name, "Error" if code else "Completed"),
                "message": log,
            }
            self._set(
                name,
                phase="Failed" if code else "Succeeded",
                containerStatuses=_container(pod, terminated=end),
            )

    def _start(self, name, pod):
        if self.is_full:
            refusal = {
                "type": "PodScheduled",
                "status": "False",
                "reason": "Unschedulable",
                "message": "Insufficient cpu",
            }
            self._set(name, conditions=[refusal])
            return
        self._api.call(
            "POST", f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": {"name": "machine"}}
        )
        address, container = f"127.0.1.{len(self.processes) + 1}", pod["spec"]["containers"][0]
        self.home(name).mkdir(parents=True)
        env = {key: value for key, value in os.environ.items() if key != "KUBECONFIG"} | {
            "OBSRAY_HOME": str(self.home(name))
        }
        env |= {entry["name"]: self._value(entry, pod, address) for entry in container["env"]}
        if pod["spec"].get("automountServiceAccountToken", True):
            env["KUBECONFIG"] = self._api.kubeconfig(
                name, self._api.account_token(pod["spec"]["serviceAccountName"])
            )
        arguments = [
            re.sub(r"\$\$|\$\((\w+)\)", lambda m: env[m[1]] if m[1] else "$", part)
            for part in container["args"]
        ]
        for inside, outside in {"0.0.0.0": address, **self.names, **self._mounts(name, pod)}.items():
            arguments = [part.replace(inside, outside) for part in arguments]
        assert container["command"] == ["obsray"]
        with open(self._folder / name / "log", "w") as log:
            command = [sys.executable, "-m", "obsray", *arguments]
            self.processes[name] = subprocess.Popen(
                command, env=env, stdout=log, stderr=log, start_new_session=True
            )
        self._set(name, phase="Running", podIP=address)

    def _value(self, entry, pod, address):
        source = entry.get("valueFrom", {})
        if field := source.get("fieldRef"):
            return {"status.podIP": address, "metadata.uid": pod["metadata"]["uid"]}[field["fieldPath"]]
        if secret := source.get("secretKeyRef"):
            return self._secret(secret["name"], secret["key"])
        return entry["value"]

    def _mounts(self, name, pod):
        secrets = {
            volume["name"]: volume["secret"] for volume in pod["spec"]["volumes"] if "secret" in volume
        }
        mounted = {}
        for mount in pod["spec"]["containers"][0]["volumeMounts"]:
            if secret := secrets.get(mount["name"]):
                mounted[mount["mountPath"]] = str(self._folder / name)
                for item in secret["items"]:
                    (self._folder / name / item["path"]).write_text(
                        self._secret(secret["secretName"], item["key"])
                    )
        return mounted

    def _secret(self, name, key):
        return base64.b64decode(
            self._api.call("GET", f"/api/v1/namespaces/{NAMESPACE}/secrets/{name}")["data"][key]
        ).decode()

    def _probe(self, name, pod):
        container = pod["spec"]["containers"][0]
        ready = True
        if probe := container.get("readinessProbe", {}).get("httpGet"):
            port = next(each["containerPort"] for each in container["ports"] if each["name"] == probe["port"])
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            try:
                direct.open(f"http://{pod['status']['podIP']}:{port}{probe['path']}", timeout=5).close()
            except OSError:
                ready = False
        if ready != is_ready(pod):
            self._set(
                name,
                conditions=[{"type": "Ready", "status": str(ready)}],
                containerStatuses=_container(pod, running={}),
            )

    def _set(self, name, **status):
        self._api.call("PATCH", f"{PODS}/{name}/status", {"status": status})


def is_ready(pod):
    return {"type": "Ready", "status": "True"} in [
        {key: each[key] for key in ("type", "status")} for each in pod["status"].get("conditions", ())
    ]


class ServiceProxy:
    """In place of kube-proxy: passes each connection to a ready pod that the Service selects."""

    ADDRESS = "127.0.2.1"

    def __init__(self, api, name, ports):
        self._api, self._name = api, name
        self._listeners = [socket.create_server((self.ADDRESS, port)) for port in ports]

    def __enter__(self):
        for listener in self._listeners:
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def endpoints(self):
        selector = self._api.call("GET", f"/api/v1/namespaces/{NAMESPACE}/services/{self._name}")["spec"][
            "selector"
        ]
        return {
            name: pod["status"]["podIP"]
            for name, pod in self._api.pods().items()
            if selector.items() <= pod["metadata"]["labels"].items()
            and is_ready(pod)
            and "deletionTimestamp" not in pod["metadata"]
        }

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError, StopIteration):
            address = next(iter(self.endpoints().values())), client.getsockname()[1]
            with socket.create_connection(address) as pod:
                other = {client: pod, pod: client}
                while all(_pass_on(each, other[each]) for each in select.select(list(other), [], [])[0]):
                    pass


def _pass_on(source, target):
    target.sendall(data := source.recv(1 << 16))
    return data


def _container(pod, **state):
    container = pod["spec"]["containers"][0]
    return [
        {
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "ready": "running" in state,
            "restartCount": 0,
            "state": state,
        }
    ]

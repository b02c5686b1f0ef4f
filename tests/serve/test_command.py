import re
import signal
import subprocess
import sys

import httpx
import pytest

from obsray import serve
from tests.support.programs import ROOT, Program, cli_json, require_module, run_cli

APP = """
import os
from obsray import serve
from wording import GREETING

@serve.deployment(ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.1)
class Greeter:
    def __init__(self, name):
        self.name, self.mark = name, ""

    def reconfigure(self, config):
        self.mark = config["mark"]

    def __call__(self):
        import wording
        return f"{wording.GREETING} {self.name}{self.mark} {os.environ.get('PLACE')} {os.getpid()}"

app = Greeter.bind("world")

def make(args):
    return Greeter.bind(args["name"])
"""

CONFIG = """
http_options: {port: "0"}
applications:
- name: main
  import_path: greeter:make
  args: {name: Ada}
  runtime_env: {env_vars: {PLACE: here}}
  deployments:
  - {name: Greeter, num_replicas: "1", ray_actor_options: {num_cpus: "0", memory: 1e6}, user_config: {mark: "%s"}}
"""
SECOND = "- {name: second, route_prefix: /second, import_path: greeter.app}"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "greeter.py").write_text(APP)
    (tmp_path / "wording.py").write_text("GREETING = 'hello'")
    return tmp_path


def get(url):
    return httpx.get(url, trust_env=False, timeout=60)


def test_run_serves_an_import_path_until_interrupted(project):
    command = [sys.executable, "-m", "obsray", "serve", "run", "greeter:make", "name=Bo", "--port", "0"]
    with Program(command, cwd=project, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert get(process.stdout.readline().split()[-1]).text.startswith("hello Bo")
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


def test_the_digits_example_classifies_in_batches():
    require_module("sklearn")
    require_module("fastapi")
    command = [sys.executable, str(ROOT / "examples/serve_digits.py")]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=170).stdout
    right, count, largest = map(
        int, re.search(r"(\d+) of (\d+) right; the largest batch had (\d+)", output).groups()
    )
    assert right / count > 0.9 and largest > 1


@pytest.mark.parametrize(("arguments", "status", "cause"), [
    (["run", "missing.yaml"], 2, "no file missing.yaml"),
    (["run", "greeter.py"], 2, "greeter:app"),
    (["run", "greeter:make", "name"], 2, "KEY=VALUE"),
    (["deploy", "greeter:app"], 1, "obsray start"),
])  # fmt: skip
def test_a_mistake_gets_one_line(project, arguments, status, cause):
    done = run_cli("serve", *arguments, cwd=project, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1)
    assert cause in done.stderr


def test_deploy_makes_the_cluster_match_the_config(cluster, project):
    def deploy(text, **options):
        (project / "serve.yaml").write_text(text)
        return run_cli(
            "serve", "deploy", "serve.yaml", "--wait", "-a", cluster.address, cwd=project, **options
        )

    cluster.add_node(num_cpus=1)
    url = deploy(CONFIG % "!" + SECOND).stdout.splitlines()[0].split()[-1]
    first = get(url).text
    assert first.startswith("hello Ada! here") and get(url + "second").text.startswith("hello world None")
    deploy(CONFIG % "?")
    assert get(url).text == first.replace("!", "?")
    assert get(url + "-/routes").json() == {"/": "main"}
    failed = deploy((CONFIG % "?").replace("greeter:", "greter:"), check=False)
    assert failed.returncode == 1 and "No module named 'greter'" in failed.stderr
    (status,) = cli_json("serve", "status", "-a", cluster.address, "--name", "main")
    assert status["applications"]["main"]["deployments"]["Greeter"]["replica_states"] == {"RUNNING": 1}
    run_cli("serve", "shutdown", "-y", "-a", cluster.address)
    assert "No application" in run_cli("serve", "status", "-a", cluster.address).stderr
    assert serve.status().applications == {}

"""Against a real sshd, whose loopback addresses stand for three machines."""

import getpass
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from obsray.base import layout
from obsray.job_submission import JobSubmissionClient
from tests.autoscaler import burst
from tests.support.leaks import MARK
from tests.support.ports import free_port
from tests.support.programs import require_program, run_cli
from tests.support.waiting import wait_until

HEAD, DEAF, WORKER = "127.0.0.1", "127.0.0.2", "127.0.0.3"


@pytest.fixture
def sshd(tmp_path):
    """The `auth` section for it. Nothing listens at DEAF."""
    for name in ("host", "user"):
        subprocess.run(
            [require_program("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", tmp_path / name], check=True
        )
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    port = free_port()
    (tmp_path / "sshd_config").write_text(f"""
        ListenAddress {HEAD}:{port}
        ListenAddress {WORKER}:{port}
        HostKey {tmp_path}/host
        AuthorizedKeysFile {tmp_path}/user.pub
        PidFile none
        StrictModes no
        UsePAM no
        PasswordAuthentication no
        SetEnv HOME={tmp_path} {MARK}={os.environ[MARK]}
    """)
    server = subprocess.Popen([require_program("sshd"), "-De", "-f", tmp_path / "sshd_config"])

    def listens():
        with socket.socket() as sock:
            return sock.connect_ex((WORKER, port)) == 0

    wait_until(listens)
    options = f"[UserKnownHostsFile={tmp_path}/known, IdentityAgent=none]"
    user = f"ssh_user: {getpass.getuser()}, ssh_private_key: {tmp_path}/user"
    yield f"{{{user}, ssh_port: {port}, ssh_options: {options}}}"
    server.terminate()
    server.wait()


def write_file(folder, auth, more=""):
    (folder / "cluster.yaml").write_text(f"""
cluster_name: lab
provider: {{type: ssh, head_ip: {HEAD}, worker_ips: [{DEAF}, {WORKER}]}}
auth: {auth}
setup_commands:
  - export PATH={Path(sys.executable).parent}:$PATH OBSRAY_AUTOSCALER_INTERVAL=200ms
head_node_type: head
available_node_types:
  head: {{resources: {{CPU: 0}}}}
  box:
    resources: {{CPU: 1, "it's $odd": 1}}
    max_workers: 1
    worker_setup_commands: [export ROLE='a worker']
{more}""")
    return folder / "cluster.yaml"


def test_a_cluster_starts_passes_over_a_dead_machine_runs_a_job_and_stops(sshd, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/words.txt").write_text("mounted")
    (tmp_path / "data/junk.tmp").touch()
    path = write_file(
        tmp_path, sshd, f"file_mounts: {{'~/my data': {tmp_path}/data}}\nrsync_exclude: ['*.tmp']"
    )
    homes = [tmp_path / ".obsray/lab" / host for host in (HEAD, WORKER)]
    try:
        run_cli("up", path)
        assert "already running" in run_cli("up", path).stdout
        assert os.listdir(tmp_path / "my data") == ["words.txt"]
        monkeypatch.setenv("OBSRAY_TOKEN", (homes[0] / "token").read_text())
        client = JobSubmissionClient(layout.running_nodes(homes[0])[0].head.address)
        job = client.submit_job(
            entrypoint='echo $ROLE; cat ~/"my data"/words.txt', entrypoint_resources={"it's $odd": 1}
        )
        assert "".join(client.follow_job_logs(job)) == "a worker\nmounted"
        history = layout.clusters(homes[0])[0].history
        (failure,) = burst.events(history, "autoscaler.launch_failed")
        assert f"ssh to {DEAF} failed" in failure.message and "Connection refused" in failure.message
        assert [node.attributes["host"] for node in burst.workers(history)] == [WORKER]
    finally:
        done = run_cli("down", path)
    assert f"ssh to {DEAF} failed" in done.stderr
    assert [layout.running_nodes(home) for home in homes] == [[], []]
    assert not (homes[0] / "ssh_key").exists()


def test_a_failing_setup_command_is_named(sshd, tmp_path):
    done = run_cli(
        "up", write_file(tmp_path, sshd, "head_setup_commands: ['echo no disk; false']"), check=False
    )
    assert done.returncode == 1
    assert "no disk This setup command failed: echo no disk; false" in done.stderr

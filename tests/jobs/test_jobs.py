import asyncio
import base64
import json
import os
import signal
import subprocess
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

import obsray
from benchmarks import harness
from obsray.base import layout
from obsray.events import open_history
from obsray.job_submission import JobStatus, JobSubmissionClient
from obsray.jobs.submission import Submission
from obsray.runtime.node import launch
from obsray.util import state
from tests.runtime.environments.packages import offline, wheel
from tests.support.leaks import is_gone
from tests.support.ports import free_port
from tests.support.programs import cli_json, missing, run_cli, write_script
from tests.support.waiting import wait_until


def finish(client, job):
    """Its output and its details."""
    return "".join(client.follow_job_logs(job)), client.get_job_info(job)


def printed(client, job, word):
    return wait_until(lambda: word in (logs := client.get_job_logs(job)) and logs, what=word)


def request(head, method, path, body=None, token=None):
    """The status and text of an answer."""
    headers = {"Authorization": f"Bearer {token or launch.folder_of(head).token()}"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        answer = opener.open(
            urllib.request.Request(head.head.dashboard_url + path, body, headers, method=method)
        )
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        return answer.status, answer.read().decode()


def test_a_job_runs_with_a_package_version_that_the_cluster_lacks(client, tmp_path):
    wheel(tmp_path / "index", "pathspec", "0.0.1")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/helper.py").write_text("import pathspec\ndef version(): return pathspec.__version__")
    (tmp_path / "project/main.py").write_text(
        "import helper, obsray\n"
        "print('driver', helper.version(), 'task', obsray.get(obsray.remote(helper.version).remote()))"
    )
    env = {"working_dir": tmp_path / "project", "pip": [*offline(tmp_path / "index"), "pathspec==0.0.1"]}
    job = client.submit_job(entrypoint="python main.py", runtime_env=env, metadata={"owner": "me"})
    output, details = finish(client, job)
    assert "driver 0.0.1 task 0.0.1" in output
    assert (details.status, details.driver_exit_code, details.metadata) == ("SUCCEEDED", 0, {"owner": "me"})
    assert client.get_job_info(details.job_id).submission_id == job
    assert [each.submission_id for each in client.list_jobs() if each.job_id == details.job_id] == [job]
    history = open_history()
    assert len(list(history.events(name="runtime_env.finished"))) == 1
    (record,) = history.records("job", where={"label": job})
    assert list(dict.fromkeys(step.state for step in record.transitions)) == [
        "PENDING",
        "RUNNING",
        "SUCCEEDED",
    ]


def test_submit_streams_output_and_exits_with_the_jobs_status(head):
    done = run_cli("job", "submit", "--", "printf", "%s|", "two words", "$HOME")
    assert done.stdout == "two words|$HOME|"
    done = run_cli(
        "job", "submit", "--submission-id", "a failure", "echo out; echo é >&2; exit 7", check=False
    )
    assert (done.returncode, done.stdout) == (1, "out\né\n")
    assert "Job a failure failed. The entrypoint exited with code 7." in done.stderr
    (status,) = cli_json("job", "status", "a failure")
    assert (status["error_type"], status["driver_exit_code"]) == ("JOB_ENTRYPOINT_COMMAND_ERROR", 7)
    assert "exited with code 7" in obsray.why("a failure").summary
    assert "a failure" in run_cli("job", "list").stdout
    run_cli("job", "delete", "a failure")
    done = run_cli("job", "logs", "a failure", check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)


def test_stopping_a_job_ends_all_its_processes(client, tmp_path):
    script = write_script(
        """
        import os, signal, subprocess, time
        import obsray

        @obsray.remote
        class Sleeper:
            def pid(self):
                return os.getpid()

        sleeper = Sleeper.remote()
        daemon = subprocess.check_output("setsid env -i sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
        signal.signal(signal.SIGTERM, lambda *_: print("refusing"))
        print(os.getpid(), int(daemon), obsray.get(sleeper.pid.remote()), "ready")
        time.sleep(600)
        """,
        tmp_path,
    )
    job = client.submit_job(entrypoint=f"python {script}")
    pids = [int(word) for word in printed(client, job, "ready").splitlines()[-1].split()[:3]]
    with pytest.raises(RuntimeError, match="Stop it before deleting"):
        client.delete_job(job)
    assert "is STOPPED" in run_cli("job", "stop", job).stderr
    assert is_gone(pids[0]) and is_gone(pids[1])
    wait_until(lambda: is_gone(pids[2]))
    assert "refusing" in client.get_job_logs(job)
    assert client.stop_job(job) is False
    assert [record.state for record in open_history().records("job", where={"submission_id": job})] == [
        "STOPPED"
    ] * 2


def test_a_job_and_its_follower_outlive_the_rest_server(client, tmp_path):
    job = client.submit_job(
        entrypoint=f"echo before; until test -e {tmp_path}/go; do sleep 0.05; done; echo after"
    )

    async def follow():
        text = ""
        async for piece in client.tail_job_logs(job):
            text += piece
            if text == "before\n":
                (node,) = layout.running_nodes()
                os.kill(next(each.pid for each in node.processes if each.role == "dashboard"), signal.SIGKILL)
                (tmp_path / "go").touch()
        return text

    assert asyncio.run(follow()) == "before\nafter\n"
    assert client.get_job_status(job) is JobStatus.SUCCEEDED


def test_a_job_whose_runner_is_killed_fails_and_leaves_no_process(client):
    job = client.submit_job(entrypoint="echo $$ ready; exec sleep 600")
    pid = int(printed(client, job, "ready").split()[0])
    psutil.Process(pid).parent().parent().kill()
    assert "The process that ran the job died" in finish(client, job)[1].message
    wait_until(lambda: is_gone(pid))


def test_the_resources_of_a_job_whose_runner_is_killed_are_freed(head, client):
    job = client.submit_job(entrypoint="echo $$ ready; exec sleep 600", entrypoint_num_cpus=2)
    pid = int(printed(client, job, "ready").split()[0])
    ours = psutil.Process(head.supervisor_pid).children(recursive=True)
    next(each for each in ours if "obsray.jobs.runner" in each.cmdline()).kill()
    assert "The process that ran the job died" in finish(client, job)[1].message
    wait_until(lambda: is_gone(pid))


def test_a_submission_that_is_sent_again_runs_once(client, tmp_path, monkeypatch):
    send, answers = client._endpoint._send, []

    def lose_the_first_answer(*args):
        answers.append(send(*args))
        if len(answers) == 1:
            raise ConnectionResetError
        return answers[-1]

    with monkeypatch.context() as patch:
        patch.setattr(client._endpoint, "_send", lose_the_first_answer)
        job = client.submit_job(entrypoint=f"echo ran >> {tmp_path}/marks")
    assert len(answers) == 2 and finish(client, job)[1].status == "SUCCEEDED"
    assert (tmp_path / "marks").read_text() == "ran\n"
    with pytest.raises(RuntimeError, match="already exists"):
        client.submit_job(entrypoint=f"echo ran >> {tmp_path}/marks", submission_id=job)


def test_a_list_of_addresses_is_searched_and_a_hopeless_one_fails_at_once(head, tmp_path, monkeypatch):
    monkeypatch.setenv("OBSRAY_TOKEN", launch.folder_of(head).token())
    monkeypatch.setenv("OBSRAY_HOME", str(tmp_path))
    nobody = [f"127.0.0.1:{free_port()}", f"http://me:se,cret@127.0.0.1:{free_port()}"]
    for address in (head.head.address, head.head.dashboard_url):
        assert JobSubmissionClient(",".join([*nobody, address])).get_address() == head.head.dashboard_url
    with pytest.raises(ConnectionError, match=f"active head.*{nobody[0]}.*refused") as caught:
        JobSubmissionClient(",".join(nobody))
    assert "cret" not in str(caught.value)
    with pytest.raises(ValueError, match="empty"):
        JobSubmissionClient(f"{nobody[0]},")


def test_an_entrypoint_waits_for_its_resources_and_runs_on_the_node_that_has_them(head, client):
    job = client.submit_job(
        entrypoint="echo $GREETING",
        entrypoint_resources={"special": 1},
        runtime_env={"env_vars": {"GREETING": "hi"}},
    )
    assert "special: 1" in wait_until(
        lambda: (answer := obsray.why(job)).reason == "INFEASIBLE" and " ".join(str(answer).split())
    )
    assert client.get_job_status(job) is JobStatus.PENDING
    node = launch.start_node(
        launch.NodeOptions(address=head.head.address, num_cpus=1, resources={"special": 1})
    )
    try:
        output, details = finish(client, job)
    finally:
        launch.stop_node(node)
    assert (output, details.status, details.driver_node_id) == ("hi\n", "SUCCEEDED", node.node_id)
    assert {each.type for each in client.list_jobs()} == {"SUBMISSION"}


def test_a_job_whose_environment_cannot_be_built_fails_with_the_cause(client, tmp_path):
    job = client.submit_job(
        entrypoint="true", runtime_env={"working_dir": (tmp_path / "absent.zip").as_uri()}
    )
    output, details = finish(client, job)
    assert (details.status, details.error_type) == ("FAILED", "RUNTIME_ENV_SETUP_FAILURE")
    assert "No such file" in details.message and "No such file" in output
    assert [link.entity for link in obsray.why(job).chain] == ["job", "runtime_env"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "entrypoint"),
        ({"entrypoint": " "}, "must be a shell command"),
        ({"entrypoint": "x" * 200_000}, "longer than"),
        ({"entrypoint": "true", "entrypoint_gpus": 1}, "entrypoint_gpus"),
        ({"entrypoint": "true", "entrypoint_num_cpus": -1}, "entrypoint_num_cpus"),
        ({"entrypoint": "true", "entrypoint_resources": {"CPU": 1}}, "entrypoint_num_cpus"),
        ({"entrypoint": "true", "submission_id": "../up"}, "submission_id"),
        ({"entrypoint": "true", "metadata": {"a": 1}}, "metadata"),
        ({"entrypoint": "true", "runtime_env": {"working_dir": "/srv"}}, "local path"),
        ({"entrypoint": "true", "runtime_env": {"working_dir": "gcs://absent.zip"}}, "never uploaded"),
        ({"entrypoint": "true", "runtime_env": {"image_uri": "x"}}, "image_uri"),
    ],
)
def test_a_wrong_submission_is_refused_with_its_cause(head, body, words):
    status, text = request(head, "POST", "/api/jobs/", json.dumps(body).encode())
    assert status == 400 and words in text


def test_other_wrong_requests_are_refused(head, client):
    assert request(head, "POST", "/api/jobs/", b"{not json")[0] == 400
    assert request(head, "PUT", "/api/packages/gcs/notes.txt", b"x")[0] == 400
    assert request(head, "PUT", "/api/packages/gcs/big.zip", bytes((1 << 20) + 1))[0] == 413
    assert request(head, "GET", "/api/jobs/absent")[0] == 404
    finish(client, client.submit_job(entrypoint="true", submission_id="taken"))
    with pytest.raises(RuntimeError, match="already exists"):
        client.submit_job(entrypoint="false", submission_id="taken")
    assert client.get_job_status("taken") is JobStatus.SUCCEEDED


def test_nothing_is_run_without_the_token(head, tmp_path, monkeypatch):
    body = json.dumps({"entrypoint": f"touch {tmp_path}/ran", "submission_id": "stranger"}).encode()
    assert request(head, "POST", "/api/jobs/", body, token="wrong")[0] == 401
    assert request(head, "GET", "/api/jobs/stranger")[0] == 404
    monkeypatch.setenv("OBSRAY_HOME", str(tmp_path))
    with pytest.raises(RuntimeError, match="Set OBSRAY_TOKEN"):
        JobSubmissionClient(head.head.dashboard_url)


RAY_CLIENT = """
import sys, time
from ray.job_submission import JobStatus, JobSubmissionClient
from ray.dashboard.modules.job.cli import job_cli_group

client = JobSubmissionClient(sys.argv[1])
env = {"py_modules": ["library"]}
job = client.submit_job(entrypoint="sleep 600", metadata={"by": "ray"}, runtime_env=env)
assert client.get_job_info(job).metadata == {"by": "ray"}
assert client.stop_job(job)
while not client.get_job_status(job).is_terminal():
    time.sleep(0.1)
assert client.get_job_status(job) == JobStatus.STOPPED
assert job in [each.submission_id for each in client.list_jobs()]
assert client.get_job_logs(job) == "" and client.delete_job(job)
job_cli_group(["submit", "--address", sys.argv[1], "--working-dir", "project", "--", "python", "main.py"])
"""


def test_rays_own_client_and_command_work(head, tmp_path):
    python = harness.peer_python() or missing("Ray (see `make peers`)")
    for folder in ("project", "library"):
        (tmp_path / folder).mkdir()
    (tmp_path / "project/main.py").write_text("import obsray; print('answer', obsray.get(obsray.put(42)))")
    command = [python, write_script(RAY_CLIENT, tmp_path), head.head.dashboard_url]
    with harness.quiet_environment() as env:
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": launch.folder_of(head).token()}
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "answer 42" in done.stdout and "succeeded" in done.stdout


def test_a_job_saved_in_format_1_is_read():
    state = Submission(Path(__file__).with_name("submission-format-1")).current()
    assert (state.submission_id, state.status, state.request.entrypoint) == ("old", "SUCCEEDED", "echo hello")


@pytest.mark.parametrize(
    ("method", "path", "token", "status"),
    [
        ("PUT", "/api/packages/gcs/big.zip", None, 413),
        ("POST", "/api/jobs/", None, 413),
        ("POST", "/api/jobs/", "wrong", 401),
        ("POST", "/api/nowhere", None, 404),
    ],
)
def test_a_body_larger_than_the_sockets_buffers_gets_its_refusal(head, method, path, token, status):
    assert request(head, method, path, bytes(32 << 20), token)[0] == status


def test_rays_variables_choose_the_cluster_and_the_headers(head, tmp_path, monkeypatch):
    url, token = head.head.dashboard_url, launch.folder_of(head).token()
    monkeypatch.setenv("OBSRAY_HOME", str(tmp_path))
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", url)
    monkeypatch.setenv("OBSRAY_ADDRESS", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("RAY_JOB_HEADERS", json.dumps({"Authorization": f"Bearer {token}"}))
    assert JobSubmissionClient().get_address() == url
    run_cli("job", "list")
    assert "refused the token" in run_cli("job", "list", "--headers", "{}", check=False).stderr

    monkeypatch.setenv("RAY_JOB_HEADERS", '{"Authorization": "Basic for-a-proxy"}')
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"http://127.0.0.1:{free_port()}")
    assert JobSubmissionClient(url).get_address() == url
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS")
    monkeypatch.delenv("OBSRAY_ADDRESS")
    monkeypatch.setenv("RAY_ADDRESS", url)
    assert JobSubmissionClient().get_address() == url

    monkeypatch.setenv("RAY_JOB_HEADERS", "Authorization: secret")
    with pytest.raises(ValueError, match="RAY_JOB_HEADERS must be a JSON object") as caught:
        JobSubmissionClient()
    assert "secret" not in str(caught.value)


def test_a_login_in_the_address_is_sent_to_the_proxy_and_never_shown(tmp_path, monkeypatch):
    seen = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"], self.headers["X-Ray-Authorization"]))
            self.send_error(401)

    monkeypatch.setenv("OBSRAY_HOME", str(tmp_path))
    monkeypatch.delenv("OBSRAY_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "from-a-file\n")
    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        address = f"http://me:secret%40@127.0.0.1:{proxy.server_port}/ray/"
        monkeypatch.setenv("RAY_API_SERVER_ADDRESS", address)
        with pytest.raises(RuntimeError, match="401") as refused:
            JobSubmissionClient()
    basic = base64.b64encode(b"me:secret@").decode()
    assert seen == [("/ray/api/version", f"Basic {basic}", "Bearer from-a-file")]
    with pytest.raises(ConnectionError, match="refused") as unreachable:
        JobSubmissionClient()
    with pytest.raises(ValueError, match="X-Key") as malformed:
        JobSubmissionClient(headers={"X-Key": "secret\nmore"})
    with pytest.raises(Exception, match="no cluster at") as unknown:
        state.list_jobs()
    assert not any("secret" in str(each.value) for each in (refused, unreachable, malformed, unknown))


def test_a_jobs_escape_codes_are_written_out_in_a_pipe_too(head):
    done = run_cli("job", "submit", "--submission-id", "codes", "--", r"printf 'a\033[2J\r\nb\n'")
    assert done.stdout == run_cli("job", "logs", "codes").stdout == "a\\x1b[2J\nb\n"

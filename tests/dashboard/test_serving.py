"""Which port the dashboard gets, and serving a history whose cluster has ended."""

import contextlib
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import pytest

import obsray
from obsray.base import layout
from obsray.dashboard import standalone
from tests.support.programs import run_cli


@contextlib.contextmanager
def taken(port=0):
    """If another program has the port already, that does as well."""
    with socket.socket() as holder:
        holder.setsockopt(
            socket.SOL_SOCKET, socket.SO_REUSEADDR, 1
        )  # An earlier test leaves it in TIME_WAIT.
        with contextlib.suppress(OSError):
            holder.bind(("127.0.0.1", port))
            holder.listen()
        yield holder.getsockname()[1]


def get(url):
    return httpx.get(url, trust_env=False, timeout=60)


def test_a_port_that_was_asked_for_and_is_taken_is_an_error():
    with taken() as port, pytest.raises(Exception, match=str(port)):
        obsray.init(num_cpus=1, dashboard_port=port)


def test_the_head_finds_another_port_and_the_files_are_served_elsewhere_afterwards(
    tmp_path, capfd, monkeypatch
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)  # The token is kept out of log files.
    with taken(standalone.DEFAULT_PORT):
        obsray.init(num_cpus=1)
        (link,) = [word for word in "".join(capfd.readouterr()).split() if "?token=" in word]
        assert f":{standalone.DEFAULT_PORT}/" not in link
        obsray.get(obsray.remote(lambda: 1).options(name="only_task").remote())
        assert "only_task" in get(link).text
        obsray.shutdown()

    copy = shutil.copytree(layout.clusters()[-1].history, tmp_path / "copied")
    command = [sys.executable, "-m", "obsray", "dashboard", "--cluster", str(copy), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            link = server.stdout.readline().strip()
            site = link.partition("/?")[0]
            assert [get(f"{site}{path}").status_code for path in ("/", "/healthz")] == [401, 200]
            page = get(link).text
            assert "only_task" in page
            assert "data-live" not in page
            refused = run_cli("dashboard", "--port", site.rpartition(":")[2], check=False)
            assert refused.returncode == 1
            assert "Choose another --port" in refused.stderr
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.stderr.read()
    assert server.returncode == 0

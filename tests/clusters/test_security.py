"""What this test's own clusters listen on, and whom they let in."""

import contextlib
import datetime
import ipaddress
import pickle
import socket
import ssl
import struct
import urllib.error
from pathlib import Path

import grpc
import httpx
import numpy as np
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import obsray
from obsray.base import layout
from obsray.job_submission import JobSubmissionClient
from obsray.runtime.node import launch
from obsray.wire import rpc
from obsray.wire.endpoint import split_host
from tests.support.clusters import here, on
from tests.support.metrics import fetch
from tests.support.programs import cli_json, run_cli, run_script


def listeners(*nodes):
    processes = [psutil.Process(node.info.supervisor_pid) for node in nodes]
    found = set()
    for process in [*processes, *(child for each in processes for child in each.children(recursive=True))]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {each.laddr for each in process.net_connections("tcp") if each.status == "LISTEN"}
    return {(host.removeprefix("::ffff:"), port) for host, port in found}


def use_both(far):
    array = obsray.remote(lambda: (here(), np.ones(1 << 20))).options(scheduling_strategy=on(far)).remote()
    node_id, ones = obsray.get(array)
    assert (node_id, ones.sum()) == (far.node_id, 1 << 20)
    assert list(obsray.events.query(name="task.running", node=far.node_id))


def test_every_port_is_on_loopback_and_acts_on_nothing_without_the_token(cluster, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    head, far = cluster.add_node(), cluster.add_node()
    cluster.connect()
    use_both(far)
    ports = listeners(head, far)
    assert len(ports) >= 5 and {host for host, _ in ports} == {"127.0.0.1"}
    payload = pickle.dumps(Touch())
    for address in ports:
        with socket.create_connection(address, 60) as stranger, contextlib.suppress(ConnectionResetError):
            stranger.sendall(struct.pack("<I", len(payload)) + payload + b"\r\n\r\n")
            while stranger.recv(4096):
                pass
    assert not (tmp_path / "unpickled").exists()

    for address in (head.address, head.info.head.aggregator_address):
        with rpc.channel(address) as channel, pytest.raises(grpc.RpcError) as refused:
            channel.unary_unary("/any/Method")(payload, timeout=60, metadata=rpc.metadata("guess"))
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(f"{head.info.head.dashboard_url}/api/history/catch-up")
    stranger = {"OBSRAY_HOME": str(tmp_path / "other"), "OBSRAY_TOKEN": "guess"}
    assert "token" in run_cli("start", "--address", head.address, env=stranger, check=False).stderr
    joined = run_script(f"import obsray; obsray.init({head.address!r})", tmp_path, env=stranger, check=False)
    assert joined.returncode == 1 and "token" in joined.stderr
    use_both(far)


def test_the_token_is_private_and_not_in_the_history(home):
    obsray.init(num_cpus=1)
    obsray.get(obsray.remote(lambda: 1).remote())
    obsray.shutdown()
    (history,) = (path for path in home.iterdir() if not path.name.startswith("."))
    assert history.stat().st_mode & 0o077 == 0
    assert not any(path.name == "token" for path in history.rglob("*"))


def certify(folder):
    """One self-signed certificate, as authority and as every node's own."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, folder.name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        .add_extension(x509.BasicConstraints(True, None), critical=True)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    folder.mkdir()
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert").write_bytes(certificate.public_bytes(pem))
    (folder / "key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    files = {"CA": "cert", "CERT": "cert", "KEY": "key"}
    return {f"OBSRAY_TLS_{setting}": str(folder / file) for setting, file in files.items()}


def test_mutual_tls_covers_grpc_and_framed_sockets(cluster, tmp_path, monkeypatch):
    for variable, path in (ours := certify(tmp_path / "ours")).items():
        monkeypatch.setenv(variable, path)
    head, far = cluster.add_node(), cluster.add_node()
    cluster.connect()
    use_both(far)

    no_certificate = ssl.create_default_context(cafile=ours["OBSRAY_TLS_CA"])
    no_certificate.set_alpn_protocols(["h2"])
    for address in listeners(head, far) - {split_host(head.info.head.dashboard_url.removeprefix("https://"))}:
        with (
            socket.create_connection(address, 60) as plain,
            contextlib.suppress(ssl.SSLError, ConnectionError),
            no_certificate.wrap_socket(plain, server_hostname="127.0.0.1") as stranger,
        ):
            assert stranger.recv(1) == b""
    url, browser = head.info.head.dashboard_url, ssl.create_default_context(cafile=ours["OBSRAY_TLS_CA"])
    with httpx.Client(base_url=url, verify=browser, trust_env=False, timeout=90) as client:
        assert [client.get(path).status_code for path in ("/healthz", "/metrics", "/nodes")] == [
            200,
            200,
            401,
        ]
        opened = client.get("/nodes", params={"token": layout.clusters()[-1].token()})
        assert (opened.url.scheme, "Secure" in opened.headers["set-cookie"]) == ("https", True)
        assert far.node_id in client.get("/nodes").text
    assert isinstance(JobSubmissionClient(url).list_jobs(), list)
    theirs = certify(tmp_path / "theirs")
    assert run_cli("start", "--address", head.address, env=theirs, check=False).returncode == 1
    assert len(cli_json("status")[0]["nodes"]) == 2


def test_half_set_tls_is_refused(cluster, monkeypatch):
    monkeypatch.setenv("OBSRAY_TLS_CA", __file__)
    with pytest.raises(launch.NodeStartError, match="OBSRAY_TLS_CERT"):
        cluster.add_node()


def test_a_node_of_another_version_is_refused_with_both_named(cluster, tmp_path):
    head = cluster.add_node()
    (tmp_path / "sitecustomize.py").write_text("import obsray.base.version as v; v.__version__ = '99.0'")
    done = run_cli("start", "--address", head.address, env={"PYTHONPATH": str(tmp_path)}, check=False)
    assert done.returncode == 1 and "99.0" in done.stderr and obsray.__version__ in done.stderr

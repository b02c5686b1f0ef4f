"""The core API's own tests, with a remote driver in a network from which only the head's port can be reached.

`test_core_api` runs this as a program, in new namespaces. It makes the laptop's network, and runs pytest there with
this module as a plug-in. Each `obsray.init(num_cpus=...)` then starts such a head, and connects to it by `ray://`.
"""

import json
import os
import socket
import subprocess
import sys

import pytest

import obsray
from obsray.base import current
from tests.support import leaks

HEAD, LAPTOP, PORT = "10.78.0.1", "10.78.0.2", 6379
FIREWALL = f"""
table inet wall {{
    chain input {{ type filter hook input priority 0; iif to-laptop tcp dport != {PORT} reject with tcp reset; }}
    chain output {{ type filter hook output priority 0; oif to-laptop tcp flags == syn reject with tcp reset; }}
}}
"""


def on_the_head(*args, home):
    command = ["nsenter", "--net=/proc/1/ns/net", sys.executable, "-m", "obsray", *map(str, args)]
    return subprocess.run(
        command, env=os.environ | {"OBSRAY_HOME": str(home)}, check=True, capture_output=True
    ).stdout


@pytest.fixture(scope="module", autouse=True)
def remote_init(module_home, tmp_path_factory):
    """A plug-in's fixtures come before the tests' own."""
    home, init, shutdown = tmp_path_factory.mktemp("head"), obsray.init, obsray.shutdown
    (module_home / "in use").touch()  # A remote driver writes nothing there, and an empty home is not shared.

    def through_a_head(address=None, **options):
        if not obsray.is_initialized():
            sizes = {
                name: options.pop(name, None)
                for name in ("num_cpus", "num_gpus", "resources", "object_store_memory")
            }
            flags = [f"--{name.replace('_', '-')}={json.dumps(size)}" for name, size in sizes.items() if size]
            on_the_head("start", "--head", "--host", HEAD, "--port", PORT, *flags, home=home)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((HEAD, 8265))
        return init(f"ray://{HEAD}:{PORT}", **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(obsray, "init", through_a_head)
        patch.setenv("OBSRAY_TOKEN", "secret")
        yield
        shutdown()
        on_the_head("stop", home=home)
    assert leaks.internal_errors(home) == []


@pytest.fixture(autouse=True)
def is_remote():
    yield
    assert current.session.remote_address


def main(arguments):
    for line in (
        "mount -t tmpfs run /run",
        "ip link set lo up",
        "ip netns add laptop",
        "ip link add to-laptop type veth peer name eth0 netns laptop",
        f"ip addr add {HEAD}/24 dev to-laptop",
        "ip link set to-laptop up",
        f"ip -n laptop addr add {LAPTOP}/24 dev eth0",
        "ip -n laptop link set eth0 up",
        "ip -n laptop link set lo up",
    ):
        subprocess.run(line.split(), check=True)
    subprocess.run(["nft", "-f", "-"], input=FIREWALL, text=True, check=True)
    pytest_there = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "-p",
        __spec__.name,
    ]
    return subprocess.run(["nsenter", "--net=/run/netns/laptop", *pytest_there, *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

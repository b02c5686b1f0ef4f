import os
import subprocess
import sys

import pytest

from tests.support.namespaces import unshare
from tests.support.programs import ROOT, require_program

FILES = ("tasks", "actors", "objects", "lifetimes", "dag", "as_on_ray", "interruptions", "stalls")
NOT_REMOTE = (
    # These start a cluster of their own with `init("local")`.
    "an_exception_larger_than_a_frame", "a_thread_that_never_ends", "real_signals_whose_handler_raises",
    # These are about the driver's own sockets to workers, and the owner in its process. It has neither.
    "a_driver_goes_past_the_soft_limit", "a_fault_in_a_drivers_own_code",
)  # fmt: skip


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", FILES)
def test_the_core_api_from_a_network_with_one_port_open(name, tmp_path):
    folders = {os.path.dirname(require_program(program)) for program in ("ip", "nft", "nsenter")}
    env = os.environ | {"PATH": os.pathsep.join([*folders, os.environ["PATH"]])}
    # Everything inside ends with the first process of the new PID namespace.
    inside = [*unshare("--net", "--mount-proc", "--pid", "--kill-child"), "sh", "-c", '"$@"; exit $?', "sh"]
    chosen = [
        f"tests/api/test_{name}.py",
        "-k",
        f"not ({' or '.join(NOT_REMOTE)})",
        "--basetemp",
        tmp_path / "inner",
    ]
    command = [*inside, sys.executable, "-m", "tests.runtime.remote.laptop", *chosen]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=580)
    assert done.returncode == 0, done.stdout + done.stderr

import os
import subprocess
import sys

import pytest

from tests.support.programs import ROOT, missing, require_program


@pytest.mark.timeout(400)
def test_a_job_is_right_through_a_partition_and_a_kill_and_the_audit_names_the_gap(tmp_path):
    folders = {os.path.dirname(require_program(name)) for name in ("ip", "nft", "nsenter")}
    # Everything inside ends with the first process of the new PID namespace.
    unshare = [require_program("unshare"), "--net", "--mount-proc", "--pid", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("permission to make namespaces")
    env = os.environ | {"OBSRAY_TOKEN": "secret", "OBSRAY_NODE_TIMEOUT": "5s"}
    env["PATH"] = os.pathsep.join([*folders, env["PATH"]])
    reaper = ["sh", "-c", '"$@"; exit $?', "sh"]
    command = [*unshare, *reaper, sys.executable, "-m", "tests.clusters.separate_hosts", str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=380)
    assert done.returncode == 0, done.stderr

"""Starts one run with a home of its own: a small file system, where the machine allows mounting one."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import uuid

import psutil

from tests.support import heads, leaks, s3
from tests.support.programs import ROOT

_SECONDS = 400
_MOUNT = 'mount -t tmpfs -o size=160m,mode=700 history "$0" && exec "$@"'


@functools.cache
def unshare():
    """The command that gives a process mounts of its own, or `None`."""
    command = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if shutil.which("unshare") and not subprocess.run([*command, "true"], capture_output=True).returncode:
        return command
    print("No mount namespace can be made here, so the disk is never filled.", file=sys.stderr)
    return None


@contextlib.contextmanager
def servers():
    """PostgreSQL and S3, for any number of runs. It gives a function that makes one run's variables."""
    with heads.running_database() as database, s3.running_server() as store:
        bucket = store.new_bucket(warm=True)
        yield lambda: {"CHAOS_STATE": database.fresh(), "OBSRAY_ARCHIVE": f"s3://{bucket}/{uuid.uuid4().hex}"}


def launch(folder, seed, minutes=0, with_heads=None):
    """`with_heads` are the variables from `servers`, for a run that loses its head."""
    home, mark = folder / "home", uuid.uuid4().hex
    home.mkdir(mode=0o700)
    command = [sys.executable, "-m", "tests.chaos.run", str(folder), str(seed), str(minutes)]
    if not minutes and not with_heads and unshare():
        command = [*unshare(), "sh", "-c", _MOUNT, str(home), *command]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OBSRAY_", "OTEL_"))}
    env |= {"OBSRAY_HOME": str(home), leaks.MARK: mark, **(with_heads or {})}
    with open(folder / "driver.err", "w") as errors, contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, env=env, cwd=ROOT, stderr=errors, timeout=_SECONDS + minutes * 90)
    for process in leaks.marked_processes(mark):
        with contextlib.suppress(psutil.Error):
            process.kill()
    output = (folder / "driver.err").read_text(errors="replace")
    if not (folder / "result.json").exists():
        complaint = f"the run crashed or hung:\n{output[-3000:]}"
        return {"faults": [], "rounds": {}, "events": 0, "absences": [], "complaints": [complaint]}
    result = json.loads((folder / "result.json").read_text())
    if (at := output.find("obsray: internal error")) >= 0:
        result["complaints"].append(output[at : at + 3000])
    return result

"""A real PostgreSQL server, on a socket in a folder of its own."""

import glob
import os
import shutil
import subprocess
import tempfile

import pytest

from tests.support.programs import missing, require_module


@pytest.fixture(scope="module")
def postgres():
    """Its connection string."""
    require_module("psycopg")
    initdb = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    programs = os.path.dirname(initdb or missing("PostgreSQL"))
    # It refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *args):
            command = [f"{programs}/{program}", "-D", f"{folder}/data", *args]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--no-sync", "--auth=trust", "--username=test", "--encoding=UTF8", "--locale=C")
        run("pg_ctl", "-l", f"{folder}/log", "-o", f"-F -h '' -k {folder}", "--wait", "start")
        try:
            yield f"host={folder} user=test dbname=postgres"
        finally:
            run("pg_ctl", "--mode=immediate", "--wait", "stop")

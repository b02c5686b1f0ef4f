import os
import subprocess

from tests.support.programs import missing, require_program


def unshare(*flags):
    """The start of a command that runs in new namespaces."""
    command = [require_program("unshare"), *flags, *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        missing("permission to make namespaces")
    return command

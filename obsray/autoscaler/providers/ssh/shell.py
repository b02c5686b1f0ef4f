"""Running scripts on a machine with the `ssh` program, and the scripts that start and stop a node there."""

import base64
import io
import os
import shlex
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from pathspec import GitIgnoreSpec

from obsray.autoscaler.config import Auth, ClusterConfig
from obsray.autoscaler.machines import ProviderError, last_lines


class Shell:
    """Runs scripts on other machines, and copies files to them, with one login's settings."""

    def __init__(self, auth: Auth, timeout: float) -> None:
        self._auth = auth
        self._timeout = timeout
        self._running: set[subprocess.Popen[bytes]] = set()

    def run(self, host: str, script: str) -> str:
        """The script travels on standard input, so the secrets in it show in no process list."""
        whole = f"main() {{\nset -e\n{script}\n}}\nmain </dev/null\n"
        with tempfile.TemporaryFile() as file:
            file.write(whole.encode())
            return self._ssh(host, "bash --login -s", file)

    def copy(self, host: str, local: str, remote: str, excludes: Sequence[str]) -> None:
        source = Path(local).expanduser().resolve()
        if not source.exists():
            raise ProviderError(f"file_mounts: {local} does not exist")
        folder, name = (remote, ".") if source.is_dir() else os.path.split(remote)
        patterns = GitIgnoreSpec.from_lines(excludes)

        def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
            return None if patterns.match_file(member.name + "/" * member.isdir()) else member

        with tempfile.TemporaryFile() as file:
            with tarfile.open(fileobj=file, mode="w") as archive:
                archive.add(source, name, filter=wanted)
            target = remote_path(folder or ".")
            self._ssh(
                host, f"mkdir -p {target} && tar -x --no-same-owner --no-overwrite-dir -C {target}", file
            )

    def close(self) -> None:
        for process in list(self._running):
            process.kill()

    def _ssh(self, host: str, command: str, source: IO[bytes]) -> str:
        source.seek(0)
        # Output goes to a file: a pipe would stay open for as long as a ProxyCommand's child lives.
        with tempfile.TemporaryFile() as log:
            try:
                process = subprocess.Popen(
                    [*self._command(), "--", host, command], stdin=source, stdout=log, stderr=log
                )
            except FileNotFoundError:
                raise ProviderError(
                    "the ssh provider needs the ssh program; install an OpenSSH client"
                ) from None
            self._running.add(process)
            try:
                problem = f"exit status {status}" if (status := process.wait(self._timeout)) else None
            except subprocess.TimeoutExpired:
                problem = f"not done after {self._timeout:g} s (launch_timeout_s)"
            finally:
                process.kill()
                process.wait()
                self._running.discard(process)
            log.seek(max(0, log.seek(0, io.SEEK_END) - 65536))
            output = log.read().decode(errors="replace")
        if problem:
            raise ProviderError(f"ssh to {host} failed, {problem}: {last_lines(output)}")
        return output

    def _command(self) -> list[str]:
        auth = self._auth
        # The first value of an option wins, so the user's come first.
        options = [*auth.options, "BatchMode=yes", "StrictHostKeyChecking=accept-new", "ConnectTimeout=20"]
        options += ["ServerAliveInterval=15", "LogLevel=ERROR"]
        if auth.proxy_command:
            options.append(f"ProxyCommand={auth.proxy_command}")
        command = ["ssh", "-T", *(part for option in options for part in ("-o", option))]
        if auth.private_key:
            command += ["-i", os.path.expanduser(auth.private_key), "-o", "IdentitiesOnly=yes"]
        return (
            command + (["-l", auth.user] if auth.user else []) + (["-p", str(auth.port)] if auth.port else [])
        )


def remote_path(path: str) -> str:
    """Quoted for the remote shell, with a leading `~` still meaning its home."""
    if path == "~" or path.startswith("~/"):
        return f'"$HOME"{shlex.quote(path[1:]) if path[1:] else ""}'
    return shlex.quote(path)


def home_on(config: ClusterConfig, host: str) -> str:
    """A node's `OBSRAY_HOME`. It is the node's alone, also where machines share their home folders."""
    return f"{config.provider.home.rstrip('/') or '~/.obsray'}/{config.name}/{host}"


def prelude(home: str) -> str:
    return f'export OBSRAY_HOME={remote_path(home)}\n(umask 077; mkdir -p "$OBSRAY_HOME")'


def write_files(files: Mapping[str, bytes]) -> str:
    """Private files in `OBSRAY_HOME`, each replaced in one step."""
    encoded = {name: base64.b64encode(content).decode() for name, content in files.items()}
    return "\n".join(
        f'(umask 077; cd "$OBSRAY_HOME"; printf %s {text} | base64 -d >.{name}; mv .{name} {name})'
        for name, text in encoded.items()
    )


def if_running(command: str) -> str:
    """The link is to the `obsray` that started the node, so the setup commands need not run again."""
    return f'if "$OBSRAY_HOME/obsray" status >/dev/null 2>&1; then {command}; fi'


def start(setup_commands: Sequence[str], token: str, options: str) -> str:
    """Setup commands share the node's shell, so they can activate an environment or export a variable."""
    lines = [
        *(
            _or_say(f"eval {shlex.quote(each)}", f"This setup command failed: {each}")
            for each in setup_commands
        ),
        _or_say("found=$(command -v obsray)", "obsray is not on the PATH. Install it in setup_commands."),
        'ln -sf "$found" "$OBSRAY_HOME/obsray"',
        stop(),
        f"OBSRAY_TOKEN={shlex.quote(token)} obsray start {options}",
    ]
    return "\n".join(lines)


def _or_say(command: str, complaint: str) -> str:
    return f"{command} || {{ echo {shlex.quote(complaint)}; exit 1; }}"


def stop() -> str:
    return 'if [ -x "$OBSRAY_HOME/obsray" ]; then "$OBSRAY_HOME/obsray" stop; fi'

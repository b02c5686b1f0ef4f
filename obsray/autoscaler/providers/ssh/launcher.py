"""`up` and `down` for a list of machines."""

import secrets
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from obsray.autoscaler.config import ClusterConfig
from obsray.autoscaler.machines import ProviderError, head_options
from obsray.autoscaler.providers.ssh import shell
from obsray.autoscaler.providers.ssh.provider import KEY_FILE
from obsray.base import settings

_RUNNING = "obsray-head-is-running"


def preview(config: ClusterConfig) -> str:
    script = f"{_prelude(config, config.provider.head_ip)}\n{_start_head(config, '(a new secret)')}"
    return f"# On {config.provider.external_head_ip}:\n{script}\n"


def up(config: ClusterConfig, say: Callable[[str], None], wait: bool) -> str:
    host, prelude = config.provider.external_head_ip, _prelude(config, config.provider.head_ip)
    remote = shell.Shell(config.auth, config.launch_timeout)
    files = {"cluster.yaml": config.text.encode()}
    if key := config.auth.private_key:
        try:
            files[KEY_FILE] = Path(key).expanduser().read_bytes()
        except OSError as error:
            raise ProviderError(f"auth.ssh_private_key: cannot read {key}: {error.strerror}") from None
    for target, local in config.file_mounts.items():
        say(f"Copying {local} to {host}:{target}")
        remote.copy(host, local, target, config.mount_excludes)
    check = shell.if_running(f"echo {_RUNNING}")
    if _RUNNING in remote.run(host, f"{prelude}\n{shell.write_files(files)}\n{check}"):
        return f"Cluster {config.name} is already running on {host}. Its autoscaler now follows this file."
    say(f"Starting the head on {host}")
    token = settings.TOKEN.get() or secrets.token_hex(32)
    output = remote.run(
        host, f"{prelude}\n{shell.write_files({'token': token.encode()})}\n{_start_head(config, token)}"
    )
    home = shell.home_on(config, config.provider.head_ip)
    return (
        f"{output.strip()}\n\nOn {host}, OBSRAY_HOME is {home}, and the cluster's token is in {home}/token."
    )


def down(config: ClusterConfig, say: Callable[[str], None]) -> str:
    """The head stops its workers. They are asked too, in case the head has been lost."""
    remote = shell.Shell(config.auth, 120)

    def stop(host: str, via: str | None = None) -> str | None:
        try:
            remote.run(
                via or host,
                f'{_prelude(config, host)}\n{shell.stop()}\nrm -f "$OBSRAY_HOME/"{{{KEY_FILE},token}}',
            )
        except ProviderError as error:
            return str(error)
        return None

    say(f"Stopping the head on {config.provider.external_head_ip}")
    failure = stop(config.provider.head_ip, config.provider.external_head_ip)
    with ThreadPoolExecutor(32) as threads:
        for problem in filter(
            None, threads.map(stop, {ip for kind in config.workers.values() for ip in kind.ips})
        ):
            say(f"A worker was not reached: {problem}")
    if failure:
        raise ProviderError(failure)
    home = shell.home_on(config, config.provider.head_ip)
    return f"Cluster {config.name} is down. Its history stays on the head, in {home}."


def _prelude(config: ClusterConfig, host: str) -> str:
    return shell.prelude(shell.home_on(config, host))


def _start_head(config: ClusterConfig, token: str) -> str:
    # The file's path is the last option, and is left for the remote shell to finish.
    options = shlex.join([f"--host={config.provider.head_ip}", *head_options(config, "")])
    return shell.start(config.head.setup_commands, token, f'{options}"$OBSRAY_HOME/cluster.yaml"')

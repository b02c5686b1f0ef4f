"""`obsray serve`: run, deploy, inspect, roll back and shut down Serve applications."""

import contextlib
import signal
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

import obsray
from obsray import serve
from obsray.base import settings
from obsray.base.terminal import safe
from obsray.cli import environments
from obsray.cli.errors import Failure, Misuse
from obsray.cli.options import Format, FormatOption
from obsray.cli.output import note, print_object, print_rows
from obsray.serve.config import HTTPOptions
from obsray.serve.exceptions import RayServeException

if TYPE_CHECKING:
    from obsray.serve.config_file import ServeConfig

app = typer.Typer(help="Serve models over HTTP.", no_args_is_help=True)

Target = Annotated[str, typer.Argument(metavar="CONFIG_OR_IMPORT_PATH", help="A YAML file, or `module:app`.")]
Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="For a builder function.")
]
Application = Annotated[str, typer.Argument(metavar="APP", help="The application's name.")]
Address = Annotated[
    str | None,
    typer.Option("--address", "-a", help="The cluster, as host:port, or each head's with commas between."),
]
Name = Annotated[str | None, typer.Option("--name", "-n", help="The application's name.")]
RoutePrefix = Annotated[str | None, typer.Option(help="Where the application is served.")]
AppDir = Annotated[str, typer.Option("--app-dir", "-d", help="The folder that import paths start from.")]
WorkingDir = Annotated[str | None, typer.Option(help="A folder to ship to the replicas.")]
EnvFile = Annotated[
    Path | None, typer.Option("--runtime-env", help="A YAML file with a runtime environment.")
]
EnvJson = Annotated[str | None, typer.Option("--runtime-env-json", help="A runtime environment, as JSON.")]
Host = Annotated[
    str | None, typer.Option("--host", "--http-host", help="The proxies' address. Default: loopback.")
]
Port = Annotated[int | None, typer.Option("--port", "--http-port", min=0, max=65535, help="Default: 8000.")]


def _config(
    target: str, arguments: list[str] | None, env: dict[str, Any], http: dict[str, Any], **fields: str | None
) -> tuple["ServeConfig", bool]:
    """The config, and whether it came from a file."""

    from obsray.serve import config_file

    given = {name: value for name, value in fields.items() if value is not None}
    is_file = target.endswith((".yaml", ".yml", ".json")) or (
        Path(target).exists() and not Path(target).is_dir()
    )
    if target.endswith(".py"):
        raise Misuse(f"Name the application in that file, such as {Path(target).stem}:app.")
    if is_file and (arguments or given):
        raise Misuse("With a config file, put args, name and route_prefix in the file.")
    if any("=" not in argument for argument in arguments or ()):
        raise Misuse("An application's arguments are written KEY=VALUE.")
    if is_file and not Path(target).exists():
        raise Misuse(f"There is no file {target}.")
    try:
        if is_file:
            config = config_file.read(Path(target))
        else:
            args = dict(argument.split("=", 1) for argument in arguments or ())
            config = config_file.parse({"applications": [{"import_path": target, "args": args, **given}]})
    except ValueError as error:
        raise Misuse(str(error)) from None
    for entry in config.applications:
        entry.runtime_env = env | (entry.runtime_env or {})
    if http := {name: value for name, value in http.items() if value is not None}:
        config.http = msgspec.structs.replace(config.http or HTTPOptions(), **http)
    return config, is_file


@contextlib.contextmanager
def _connected(address: str | None, may_start: bool = False) -> Iterator[None]:

    if address and "://" in address:
        raise Misuse(
            "--address is the cluster's host:port, which `obsray status` shows, not the dashboard's URL."
        )
    try:
        address = address or settings.ADDRESS.get() or (None if may_start else "auto")
        obsray.init(address=address, namespace="serve")
        yield
    except (RayServeException, RuntimeError, ConnectionError, ValueError) as error:
        raise Failure(str(error).splitlines()[0]) from None
    finally:
        obsray.shutdown()


def _wait(config: "ServeConfig", numbers: dict[str, int]) -> None:
    from obsray.serve import client

    for entry in config.applications:
        try:
            client.wait_until_running(entry.name, numbers[entry.name])
        except RuntimeError as error:
            raise Failure(f"{str(error).splitlines()[0]} See `obsray why {entry.name}`.") from None
        url = next(iter(serve.proxy_urls().values()), None)
        where = f" at {url}{entry.route_prefix}" if url and entry.route_prefix else ""
        print(safe(f"Application {entry.name} is running{where}"), flush=True)


@app.command()
def run(
    target: Target,
    arguments: Arguments = None,
    address: Address = None,
    name: Name = None,
    route_prefix: RoutePrefix = None,
    app_dir: AppDir = ".",
    working_dir: WorkingDir = None,
    runtime_env: EnvFile = None,
    runtime_env_json: EnvJson = None,
    host: Host = None,
    port: Port = None,
    blocking: Annotated[bool, typer.Option("--blocking/--non-blocking", help="Stay until Ctrl-C.")] = True,
) -> None:
    """Run applications until Ctrl-C, on the running cluster or on one of their own."""
    from obsray.serve import config_file

    env = environments.runtime_env(runtime_env, runtime_env_json, working_dir)
    config, is_file = _config(
        target, arguments, env, {"host": host, "port": port}, name=name, route_prefix=route_prefix
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _connected(address, may_start=blocking):
        try:
            _wait(config, config_file.apply(config, app_dir, exclusive=is_file))
            while blocking:
                time.sleep(3600)
        except KeyboardInterrupt:
            note("Finishing the requests in progress.")
            ours, running = {entry.name for entry in config.applications}, set(serve.status().applications)
            if running <= ours:
                serve.shutdown()
            else:
                for application in running & ours:
                    serve.delete(application)


@app.command()
def deploy(
    target: Target,
    arguments: Arguments = None,
    address: Address = None,
    name: Name = None,
    route_prefix: RoutePrefix = None,
    app_dir: AppDir = ".",
    working_dir: WorkingDir = None,
    runtime_env: EnvFile = None,
    runtime_env_json: EnvJson = None,
    host: Host = None,
    port: Port = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return once they run; exit 1 if one fails.")] = False,
) -> None:
    """Make a running cluster's applications match a config. Those that it no longer lists are deleted."""
    from obsray.serve import config_file

    env = environments.runtime_env(runtime_env, runtime_env_json, working_dir)
    config, _ = _config(
        target, arguments, env, {"host": host, "port": port}, name=name, route_prefix=route_prefix
    )
    with _connected(address):
        numbers = config_file.apply(config, app_dir, exclusive=True)
        if wait:
            _wait(config, numbers)
        else:
            note("Accepted. `obsray serve status` shows the rollout.")


@app.command()
def status(address: Address = None, name: Name = None, format: FormatOption = Format.table) -> None:
    """Show each application's deployments, and why any is not healthy."""

    with _connected(address):
        found = serve.status()
        urls = serve.proxy_urls() if found.proxies else {}
    if name is not None:
        if name not in found.applications:
            raise Failure(
                f"There is no application {name!r}. There are: {', '.join(found.applications) or 'none'}."
            )
        found.applications = {name: found.applications[name]}
    if format is Format.json:
        return print_object({**msgspec.to_builtins(found), "proxy_urls": urls}, format)
    rows = [
        {
            "application": application, "route": overview.route_prefix, "state": overview.status.value,
            "version": overview.version,
            "deployment": deployment, "status": details.status.value, "target": details.target_num_replicas,
            "replicas": ", ".join(f"{count} {state}" for state, count in details.replica_states.items()),
            "message": details.message.partition("\n")[0] if format is Format.table else details.message,
        }
        for application, overview in found.applications.items()
        for deployment, details in overview.deployments.items()
    ]  # fmt: skip
    if rows:
        print_rows(rows, format)
    else:
        note("No application is deployed.")
    for application, overview in found.applications.items():
        if overview.message and format is Format.table:
            note(safe(f"Application {application}: {overview.message.splitlines()[0]}"))
    for node_id, state in found.proxies.items():
        note(f"Proxy on node {node_id[:8]}: {state} {urls.get(node_id, '')}".rstrip())


@app.command()
def versions(application: Application, address: Address = None, format: FormatOption = Format.table) -> None:
    """List an application's recent versions, with what each one changed."""
    with _connected(address):
        found = serve.versions(application)
    in_table = format is Format.table
    rows = [
        {
            "version": each.version, "state": each.state.value,
            "deployed": datetime.fromtimestamp(each.deployed_time_s).astimezone().isoformat(timespec="seconds"),
            "share": f"{each.share:.0%}" if in_table else each.share,
            "changes": each.changes if format is Format.json else "; ".join(each.changes),
            "message": each.message.partition("\n")[0] if in_table else each.message,
        }
        for each in found
    ]  # fmt: skip
    print_rows(rows, format)


@app.command()
def rollback(
    application: Application,
    to: Annotated[int | None, typer.Option(help="The version to restore. Default: the one before.")] = None,
    address: Address = None,
    wait: Annotated[bool, typer.Option(help="Return once it runs; exit 1 if it fails.")] = True,
) -> None:
    """Deploy an earlier version of an application again. During a deploy, go back to the current one."""
    with _connected(address):
        number = serve.rollback(application, to, _blocking=wait)
        restores = "".join(each.message for each in serve.versions(application) if each.version == number)
    print(
        safe(f"Version {number} of {application} {'is running' if wait else 'is being deployed'}. {restores}")
    )


@app.command()
def shutdown(
    address: Address = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete every application, and stop the proxies and the controller."""

    if not yes and not typer.confirm("Delete every Serve application on the cluster?"):
        raise Failure("Nothing was shut down.")
    with _connected(address):
        serve.shutdown()

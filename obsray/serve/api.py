"""Running applications, and finding them again."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

import obsray
from obsray.serve import client, config, context, local
from obsray.serve.build import Plan, build
from obsray.serve.config import AutoscalingPolicy, Canary, HTTPOptions, ProxyLocation
from obsray.serve.context import DEFAULT_APP, DeploymentID
from obsray.serve.deployments import Application
from obsray.serve.exceptions import RayServeException
from obsray.serve.handle import DeploymentHandle
from obsray.serve.schema import ServeStatus, VersionOverview


def _refuse(**lacking: object) -> None:
    for name, value in lacking.items():
        if value:
            raise ValueError(f"{name} is not supported by obsray's Serve.")


def start(
    proxy_location: ProxyLocation | str | None = None,
    http_options: HTTPOptions | Mapping[str, Any] | None = None,
    grpc_options: object = None,
    logging_config: object = None,
    *,
    detached: bool = True,
    tracing_config: object = None,
    controller_options: object = None,
) -> None:
    """Start the controller and the proxies. `run` does so too, with the default options."""
    _refuse(grpc_options=grpc_options, tracing_config=tracing_config, controller_options=controller_options)
    if logging_config is not None:
        config.parse(config.LoggingConfig, logging_config, "logging_config")
    http = None
    if http_options is not None or proxy_location is not None:
        http = config.parse(HTTPOptions, http_options or {}, "http_options")
        if proxy_location is not None:
            http.location = ProxyLocation(proxy_location).value
    client.start(http)


@dataclasses.dataclass(frozen=True)
class RunTarget:
    target: Application
    name: str = DEFAULT_APP
    route_prefix: str | None = "/"
    logging_config: Any = None
    external_scaler_enabled: bool = False
    autoscaling_policy: AutoscalingPolicy | Mapping[str, Any] | None = None
    canary: Canary | Mapping[str, Any] | None = None


def run_many(
    targets: Sequence[RunTarget],
    blocking: bool = False,
    wait_for_ingress_deployment_creation: bool = True,
    wait_for_applications_running: bool = True,
    _local_testing_mode: bool = False,
) -> list[DeploymentHandle[Any]]:
    """Deploy several applications at once."""
    if len({target.name for target in targets}) < len(targets):
        raise ValueError("Each application needs a name of its own.")
    if _local_testing_mode:
        return [local.run(target.target, target.name) for target in targets]
    client.connect()
    for target in targets:
        local.delete(target.name)
    env, builds = dict(obsray.get_runtime_context().runtime_env), []
    for target in targets:
        given = target.autoscaling_policy
        policy = None if given is None else config.parse(AutoscalingPolicy, given, "autoscaling_policy")
        external = target.external_scaler_enabled
        plan = Plan(
            target.name, target.route_prefix, target.logging_config, external, policy, runtime_env=env
        )
        plan.canary = None if target.canary is None else config.parse(Canary, target.canary, "canary")
        builds.append(build(target.target, plan))
    client.start(None)
    numbers = client.deploy(builds)
    for target in targets if wait_for_applications_running else ():
        client.wait_until_running(target.name, numbers[target.name])
    with contextlib.suppress(KeyboardInterrupt):
        while blocking:
            time.sleep(3600)
    return [DeploymentHandle(built.spec.ingress, built.spec.name, _is_ingress=True) for built in builds]


def run(
    target: Application,
    blocking: bool = False,
    name: str = DEFAULT_APP,
    route_prefix: str | None = "/",
    logging_config: Any = None,
    _local_testing_mode: bool = False,
    external_scaler_enabled: bool = False,
    autoscaling_policy: AutoscalingPolicy | Mapping[str, Any] | None = None,
    canary: Canary | Mapping[str, Any] | None = None,
) -> DeploymentHandle[Any]:
    """Deploy an application, or a new version of it, and return its ingress's handle once it runs.

    Raises `RuntimeError` if it fails to come up, or if its `canary` is rolled back. The application is then
    as it was before. With `_local_testing_mode`, it runs in this process, without a cluster or HTTP.
    """
    wanted = RunTarget(
        target, name, route_prefix, logging_config, external_scaler_enabled, autoscaling_policy, canary
    )
    return run_many([wanted], blocking, _local_testing_mode=_local_testing_mode)[0]


def _run(target: Application, *, _blocking: bool = True, **options: Any) -> DeploymentHandle[Any]:
    return run_many([RunTarget(target, **options)], wait_for_applications_running=_blocking)[0]


def rollback(name: str = DEFAULT_APP, to: int | None = None, _blocking: bool = True) -> int:
    """Deploy an earlier version of an application again, and return the number of the version that this makes.

    By default that is the version before the current one. During a deploy it is the current one.
    """
    number = client.roll_back(name, to)
    if _blocking:
        client.wait_until_running(name, number)
    return number


def versions(name: str = DEFAULT_APP) -> list[VersionOverview]:
    """An application's recent versions, oldest first, each with what it changed."""
    return client.versions(name)


def delete(name: str, _blocking: bool = True) -> None:
    """Remove an application, once its requests have finished."""
    if local.delete(name):
        return
    client.ask("delete", name)
    if _blocking:
        client.wait_until_deleted(name)


def shutdown() -> None:
    """Remove every application, the proxies and the controller."""
    local.shutdown()
    client.shutdown()


async def shutdown_async() -> None:
    await asyncio.to_thread(shutdown)


def status() -> ServeStatus:
    try:
        return client.ask("status")  # type: ignore[no-any-return]
    except client.NotRunning:
        return ServeStatus()


def proxy_urls() -> dict[str, str]:
    """The base URL of each node's proxy, by node id. The head's comes first."""
    return client.ask("proxy_urls")  # type: ignore[no-any-return]


def get_app_handle(name: str) -> DeploymentHandle[Any]:
    if (found := local.handle(name)) is not None:
        return found
    if (ingress := client.ask("ingress", name)) is None:
        raise RayServeException(f"Application {name!r} does not exist.")
    return DeploymentHandle(ingress, name, _is_ingress=True)


def get_deployment_handle(
    deployment_name: str, app_name: str | None = None, _check_exists: bool = True
) -> DeploymentHandle[Any]:
    """Inside a replica, `app_name` defaults to its own application."""
    if app_name is None:
        if (context.local_replica.get() or context.replica) is None:
            raise RayServeException("Outside a replica, get_deployment_handle needs an app_name.")
        app_name = context.get_replica_context().app_name
    if (found := local.handle(app_name, deployment_name)) is not None:
        return found
    key = DeploymentID(deployment_name, app_name)
    if not deployment_name or (_check_exists and not client.ask("exists", key)):
        raise KeyError(f"There is no {key}.")
    return DeploymentHandle(deployment_name, app_name)

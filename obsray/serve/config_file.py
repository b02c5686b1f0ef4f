"""Ray Serve's YAML config: reading it, and deploying what it describes."""

import contextlib
import os
import sys
import traceback
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

import obsray
from obsray.base import signatures, yaml_files
from obsray.serve import client, config
from obsray.serve.build import Plan, build, import_attribute
from obsray.serve.config import AutoscalingPolicy, Canary, HTTPOptions, LoggingConfig, ProxyLocation
from obsray.serve.context import DEFAULT_APP
from obsray.serve.deployments import Application, Deployment
from obsray.serve.exceptions import RayServeException
from obsray.serve.spec import Build, digest

_DEPLOYMENT = "applications/*/deployments/*"
_TEXTS = (
    "applications/*/name", f"{_DEPLOYMENT}/name", f"{_DEPLOYMENT}/version", "http_options/ssl_keyfile_password",
    f"{_DEPLOYMENT}/ray_actor_options/label_selector/*", f"{_DEPLOYMENT}/ray_actor_options/accelerator_type",
    *(
        f"{owner}/runtime_env/{place}"
        for owner in ("applications/*", f"{_DEPLOYMENT}/ray_actor_options")
        for place in yaml_files.RUNTIME_ENV_TEXTS
    ),
)  # fmt: skip


class ApplicationConfig(Struct, kw_only=True):
    import_path: str
    name: str = DEFAULT_APP
    route_prefix: str | None = "/"
    runtime_env: dict[str, Any] | None = None
    args: dict[str, Any] | None = None
    deployments: list[dict[str, Any]] | None = None
    logging_config: LoggingConfig | None = None
    autoscaling_policy: AutoscalingPolicy | None = None
    external_scaler_enabled: bool = False
    canary: Canary | None = None

    def __post_init__(self) -> None:
        config.check_name(self.name, "an application")
        config.check_route_prefix(self.route_prefix)
        for name, changes in self.overrides().items():
            config.deployment_options(changes, f"deployment {name!r}")

    def overrides(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for entry in self.deployments or ():
            name = entry.get("name")
            if not isinstance(name, str) or name in found:
                raise ValueError(f"each of deployments needs a name of its own; got {name!r}")
            # Ray's `serve build` writes out its default router.
            found[name] = {
                key: value for key, value in entry.items() if key != "name" and not _is_stock(key, value)
            }
            if isinstance(options := found[name].get("ray_actor_options"), dict):
                found[name]["ray_actor_options"] = _with_amounts(options)
            scaling = found[name].get("autoscaling_config")
            if isinstance(scaling, dict) and _is_stock("policy", scaling.get("policy")):
                found[name]["autoscaling_config"] = {**scaling, "policy": None}
        return found


def _with_amounts(options: dict[str, Any]) -> dict[str, Any]:
    """Templates quote what they fill in: `num_cpus: "2"`. Other text is left for the check to name."""

    def amount(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: amount(item) for name, item in value.items()}
        with contextlib.suppress(ValueError):
            return float(value) if isinstance(value, str) else value
        return value

    amounts = ("num_cpus", "num_gpus", "memory", "resources")
    return {name: amount(value) if name in amounts else value for name, value in options.items()}


def _is_stock(key: str, value: Any) -> bool:
    field = {"request_router_config": "request_router_class", "policy": "policy_function"}.get(key)
    return field is not None and isinstance(value, dict) and str(value.get(field)).startswith("ray.serve.")


class ServeConfig(Struct, kw_only=True):
    applications: list[ApplicationConfig]
    http: HTTPOptions | None = None


def read(path: Path) -> ServeConfig:
    """Raises `ValueError`, with the file's name and the cause."""
    document = yaml_files.read("Serve config", path, _TEXTS)
    try:
        return parse(document)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def parse(document: Any) -> ServeConfig:
    if not isinstance(document, Mapping) or not isinstance(document.get("applications"), list):
        raise ValueError("a Serve config needs a list of `applications`, each with an `import_path`")
    known = (
        "applications",
        "proxy_location",
        "http_options",
        "grpc_options",
        "logging_config",
        "target_capacity",
    )
    config.check_names(document, known, "A Serve config")
    grpc = document.get("grpc_options") or {}
    if not isinstance(grpc, Mapping) or grpc.get("grpc_servicer_functions"):
        raise ValueError("grpc_options is not supported by obsray's Serve")
    if document.get("target_capacity") not in (None, 100, "100"):
        raise ValueError("target_capacity is not supported by obsray's Serve")
    http = None
    if document.get("http_options") or "proxy_location" in document:
        http = config.parse(HTTPOptions, document.get("http_options") or {}, "http_options")
        if "proxy_location" in document:
            http.location = ProxyLocation(document["proxy_location"] or "Disabled").value
    applications = []
    for number, entry in enumerate(document["applications"], 1):
        what = f"application {entry.get('name', number) if isinstance(entry, Mapping) else number!r}"
        if isinstance(entry, Mapping):
            entry = {"logging_config": document.get("logging_config"), **entry}
            if entry.get("canary") is not None:
                entry["canary"] = config.parse(Canary, entry["canary"], f"{what}: canary")
        applications.append(config.parse(ApplicationConfig, entry, what))
    for field in ("name", "route_prefix"):
        config.check_distinct(
            [getattr(app, field) for app in applications], f"two applications have the {field}"
        )
    return ServeConfig(applications=applications, http=http)


def _application(entry: ApplicationConfig) -> Application:
    found = import_attribute(entry.import_path)
    if isinstance(found, Application | Deployment) or not callable(found):
        if entry.args:
            raise ValueError(
                f"{entry.import_path} is already built, so it takes no args. Name a function instead."
            )
        return typing.cast(Application, found)
    parameters = list(signatures.resolved_signature(found).parameters.values())
    if len(parameters) != 1:
        raise TypeError(f"{entry.import_path} must take one parameter, the application's args.")
    args, model = entry.args or {}, getattr(parameters[0].annotation, "model_validate", None)
    return typing.cast(Application, found(model(args) if model else args))


def _as_written(entry: ApplicationConfig) -> dict[str, Any]:
    fields = msgspec.to_builtins(entry, str_keys=True, enc_hook=str)
    return {name: value for name, value in fields.items() if value is not None or name == "route_prefix"}


def _build_in_its_environment(
    entry: ApplicationConfig, app_dir: str | None, version: str | None
) -> Build | str:
    if app_dir is not None:
        sys.path.insert(0, app_dir)
    try:
        plan = Plan(
            entry.name, entry.route_prefix, entry.logging_config, entry.external_scaler_enabled,
            entry.autoscaling_policy, entry.overrides(), dict(obsray.get_runtime_context().runtime_env),
            entry.import_path, version, entry.canary, _as_written(entry),
        )  # fmt: skip
        return build(_application(entry), plan)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        return f"{type(error).__name__}: {error}{where}"


def apply(serve_config: ServeConfig, app_dir: str | None, exclusive: bool) -> dict[str, int]:
    """Build every application in its own runtime environment, then deploy them all, or none. Returns their versions.

    With `exclusive` this is the whole target: other applications of config files are deleted, and an
    application's replicas restart only if its import path, args or environment have changed.
    """
    client.connect()
    task = obsray.remote(num_cpus=0, max_calls=1, max_retries=0)(_build_in_its_environment)
    refs = []
    for entry in serve_config.applications:
        env = entry.runtime_env or {}
        folder = None if "working_dir" in env or app_dir is None else os.path.abspath(app_dir)
        version = (
            digest(entry.import_path, msgspec.to_builtins(entry.args, str_keys=True)) if exclusive else None
        )
        refs.append(task.options(name=f"build {entry.name}", runtime_env=env).remote(entry, folder, version))
    builds = []
    for entry, ref in zip(serve_config.applications, refs, strict=True):
        try:
            built = obsray.get(ref)
        except obsray.exceptions.RayError as error:
            built = str(error)
        if isinstance(built, str):
            raise RayServeException(
                f"Application {entry.name!r} cannot be built from {entry.import_path}: {built}"
            )
        builds.append(built)
    client.start(serve_config.http)
    return client.deploy(builds, exclusive)

"""From an `Application` and its overrides to the plain data that the controller is given."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import inspect
import io
import json
import os
import pickle
import re
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import cloudpickle
import msgspec

from obsray.base import pickling
from obsray.serve import config
from obsray.serve.config import AutoscalingPolicy, Canary
from obsray.serve.deployments import Application, Deployment
from obsray.serve.exceptions import RayServeException
from obsray.serve.handle import DeploymentHandle
from obsray.serve.spec import ApplicationSpec, Build, DeploymentSpec, Policy, digest

MAX_CODE_BYTES = 64 << 20

_LOCK = type(threading.Lock())
_CLASS_ID = re.compile("[0-9a-f]{32}").fullmatch
_IN_PLACE = (
    "max_ongoing_requests",
    "graceful_shutdown_wait_loop_s",
    "graceful_shutdown_timeout_s",
    "health_check_period_s",
    "health_check_timeout_s",
    "logging_config",
)
_RESTARTING = (
    "ray_actor_options",
    "placement_group_bundles",
    "placement_group_strategy",
    "max_replicas_per_node",
)


@dataclasses.dataclass
class Plan:
    """All that is said about an application from outside its code."""

    name: str
    route_prefix: str | None = "/"
    logging_config: Any = None
    external_scaler_enabled: bool = False
    autoscaling_policy: AutoscalingPolicy | None = None
    overrides: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    runtime_env: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    source: str | None = None
    code_version: str | None = None
    """Without one, a deployment's code is new unless its fingerprint shows that it is the same."""
    canary: Canary | None = None
    config: dict[str, Any] | None = None


def import_attribute(path: str) -> Any:
    """`package.module:name` or `package.module.name`."""
    module, _, name = path.partition(":") if ":" in path else path.rpartition(".")
    if not module or not name:
        raise ValueError(f"{path!r} is not an import path such as `my_module:app`.")
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def unused_name(base: str, taken: Collection[str]) -> str:
    return next(
        name for name in (base, *(f"{base}_{n}" for n in range(1, len(taken) + 1))) if name not in taken
    )


class _Pickler(pickling.Pickler):
    """Turns the applications that it meets, however deep in an argument, into handles."""

    def __init__(self, file: io.BytesIO, builder: "_Builder") -> None:
        super().__init__(file)
        self._builder = builder
        self.bound: set[str] = set()
        self.class_ids: list[bytes] = []
        """cloudpickle gives each class that it pickles by value a random id."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Application):
            self.bound.add(name := self._builder.add(value))
            return DeploymentHandle, (name, self._builder.plan.name)
        if type(value) is _LOCK and not value.locked():  # FastAPI's routers hold some.
            return threading.Lock, ()
        if (type(value).__module__, type(value).__name__) == ("starlette.datastructures", "State"):
            return type(value), (value._state,)  # Its __getattr__ recurses for ever on a blank instance.
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple):
            self.class_ids += [arg.encode() for arg in reduced[1] if isinstance(arg, str) and _CLASS_ID(arg)]
        return reduced


class _Builder:
    """Collects the deployments of one application, each with its name and its pickled code."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.specs: list[DeploymentSpec] = []
        self.code: dict[str, bytes] = {}
        self._names: dict[int, str] = {}
        self._sys_path = _own_folders()

    @functools.cached_property
    def _modules(self) -> str:
        return digest(sorted(file for folder in self._sys_path for file in _module_files(folder)))

    def add(self, app: Application) -> str:
        if id(app) in self._names:
            return self._names[id(app)]
        name = self._names[id(app)] = unused_name(app.deployment.name, self._names.values())
        file = io.BytesIO()
        pickler = _Pickler(file, self)
        self._pickle(app, name, pickler, file)
        pickled = content = file.getvalue()
        code = hashlib.blake2b(pickled, digest_size=16).hexdigest()
        self.code[code] = pickled
        for class_id in pickler.class_ids:
            content = content.replace(class_id, b"")
        fingerprint = hashlib.blake2b(content, digest_size=16).hexdigest()
        self.specs.append(self._spec(app.deployment, name, code, fingerprint, sorted(pickler.bound)))
        return name

    def _pickle(self, app: Application, name: str, pickler: _Pickler, file: io.BytesIO) -> None:
        try:
            pickler.dump((app.deployment.func_or_class, app.args, app.kwargs))
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise TypeError(
                f"Deployment {name!r} or its arguments cannot be pickled: {error}. Make that in __init__."
            ) from error
        if file.tell() > MAX_CODE_BYTES:
            raise ValueError(
                f"Deployment {name!r} with its arguments is {file.tell() >> 20} MiB; the limit is "
                f"{MAX_CODE_BYTES >> 20}. Load large objects in __init__, or pass an ObjectRef."
            )

    def _spec(
        self, deployment: Deployment, name: str, code: str, fingerprint: str, bound: list[str]
    ) -> DeploymentSpec:
        """`bound` names the deployments that it is given handles to."""
        plan, what = self.plan, f"Deployment {name!r}"
        given = config.override(deployment.given, plan.overrides.get(name, {}))
        options = config.deployment_options({"logging_config": plan.logging_config, **given}, what)
        actor = {key: value for key, value in options.ray_actor_options.items() if value is not None}
        if env := _merge_env(plan.runtime_env, actor.pop("runtime_env", {})):
            actor["runtime_env"] = env
        user_config, scaling = options.user_config, options.autoscaling_config
        if user_config is not None and not hasattr(deployment.func_or_class, "reconfigure"):
            raise ValueError(f"{what} has a user_config, but no reconfigure method to give it to.")
        if scaling is not None and plan.external_scaler_enabled:
            raise RayServeException(
                f"{what} has an autoscaling_config, which external_scaler_enabled rules out."
            )
        options = msgspec.structs.replace(
            options,
            user_config=None,
            ray_actor_options=json.loads(json.dumps(actor, default=os.fspath)),
            autoscaling_config=scaling and msgspec.structs.replace(scaling, policy=None),
        )
        code_version = options.version or plan.code_version or os.urandom(8).hex()
        reporting = scaling and (scaling.metrics_interval_s, scaling.look_back_period_s)
        restarting = (*(getattr(options, field) for field in _RESTARTING), *bound)
        version = digest(code_version, *restarting)
        return DeploymentSpec(
            name=name,
            code=code,
            version=version,
            fingerprints=[]
            if options.version
            else [version, digest(fingerprint, self._modules, *restarting)],
            user_config_digest="" if user_config is None else digest(json.dumps(user_config)),
            config=digest(
                json.dumps(user_config), reporting, *(getattr(options, field) for field in _IN_PLACE)
            ),
            options=options,
            user_config=None if user_config is None else pickling.dumps(user_config),
            policy=_policy(scaling.policy if scaling else None, self._sys_path),
            sys_path=self._sys_path,
        )


def _own_folders() -> list[str]:
    """Where the deploying script's own modules are. Replicas belong to the controller's job, not to it."""
    prefixes = (sys.prefix, sys.base_prefix)
    folders = (os.path.abspath(path) for path in sys.path)
    return [
        path
        for path in folders
        if os.path.isdir(path) and not path.startswith(tuple(p + "/lib" for p in prefixes))
    ]


def _module_files(folder: str, is_top: bool = True) -> Iterator[tuple[str, int, int]]:
    """The user's own modules, which a pickle names but does not hold. The running script is pickled whole."""
    if os.path.basename(folder) in ("site-packages", "dist-packages"):
        return
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if (
                entry.name.endswith((".py", ".so"))
                and entry.is_file()
                and entry.path != os.path.abspath(script)
            ):
                yield entry.path, entry.stat().st_size, entry.stat().st_mtime_ns
            elif entry.name.isidentifier() and entry.is_dir(follow_symlinks=is_top):
                is_package = entry.name in sys.modules or os.path.exists(f"{entry.path}/__init__.py")
                if is_package or not is_top:
                    yield from _module_files(entry.path, is_top=False)


def _merge_env(parent: Mapping[str, Any], child: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**parent, **child}
    if variables := {**(parent.get("env_vars") or {}), **(child.get("env_vars") or {})}:
        merged["env_vars"] = variables
    return merged


@contextlib.contextmanager
def _by_value(function: Any) -> Iterator[None]:
    """The controller runs a policy, and does not have its application's runtime environment."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    foreign = module is not None and not module.__name__.startswith(("obsray.", "__main__"))
    register = foreign and module.__name__ not in cloudpickle.list_registry_pickle_by_value()  # type: ignore[union-attr]
    if register:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        if register:
            cloudpickle.unregister_pickle_by_value(module)


def _policy(policy: AutoscalingPolicy | None, sys_path: list[str]) -> Policy | None:
    if policy is None or (function := policy.policy_function) is None:
        return None
    if isinstance(function, str):
        function = import_attribute(function)
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"An autoscaling policy must be a plain function or a class; got {function!r}.")
    with _by_value(function):
        pickled = pickling.dumps((function, policy.policy_kwargs))
    return Policy(getattr(function, "__name__", type(function).__name__), pickled, sys_path)


def check_application(app: object, name: object) -> None:
    if not isinstance(app, Application):
        hint = " Call .bind() on it." if isinstance(app, Deployment) else ""
        raise TypeError(f"Expected an application, which Deployment.bind() makes; got {app!r}.{hint}")
    config.check_name(name, "an application")


def build(app: Application, plan: Plan) -> Build:
    check_application(app, plan.name)
    config.check_route_prefix(plan.route_prefix)
    builder = _Builder(plan)
    ingress = builder.add(app)
    names = [spec.name for spec in builder.specs]
    for name in plan.overrides:
        if name not in names:
            raise ValueError(
                f"Application {plan.name!r} has no deployment {name!r}. It has: {', '.join(names)}."
            )
    if plan.autoscaling_policy is not None and plan.external_scaler_enabled:
        raise RayServeException(
            "An application cannot have both an autoscaling_policy and external_scaler_enabled."
        )
    spec = ApplicationSpec(
        name=plan.name,
        route_prefix=plan.route_prefix,
        ingress=ingress,
        deployments=builder.specs,
        external_scaler_enabled=plan.external_scaler_enabled,
        policy=_policy(plan.autoscaling_policy, _own_folders()),
        source=plan.source,
        id=os.urandom(8).hex(),
        canary=plan.canary,
        restart_if_unchanged=plan.code_version is None,
        config=plan.config,
    )
    return Build(spec, builder.code)

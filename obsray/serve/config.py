"""What users can set. Each structure checks itself, whether it came from Python or from YAML."""

import collections
import difflib
import enum
import json
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from obsray.serve.autoscaling_policy import AutoscalingContext

__all__ = [
    "AggregationFunction", "AutoscalingConfig", "AutoscalingContext", "AutoscalingPolicy",
    "BackpressureConfig", "Canary", "HTTPOptions", "LoggingConfig", "ProxyLocation",
]  # fmt: skip

MAX_REPLICAS = 10_000

Count = Annotated[int, Meta(ge=0, le=MAX_REPLICAS)]
AtLeastOne = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]

S = TypeVar("S", bound=Struct)

_ACTOR_OPTIONS = (
    "num_cpus", "num_gpus", "memory", "resources", "accelerator_type", "runtime_env", "label_selector",
    "fallback_strategy",
)  # fmt: skip


def check_names(given: Collection[Any], known: Collection[str], what: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), list(known), 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(known)}."
            raise ValueError(f"{what} has no option {name!r}. {hint}")


def parse(kind: type[S], value: object, what: str) -> S:
    """`kind` from a mapping or an instance, with every field checked. `"8000"` and `8e3` are numbers."""
    if isinstance(value, kind):
        value = msgspec.structs.asdict(value)
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a mapping of options, not {type(value).__name__}.")
    check_names(value, kind.__struct_fields__, what)
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{what}: {str(error).replace('`$.', '`')}") from None


class ProxyLocation(enum.StrEnum):
    Disabled = "Disabled"
    HeadOnly = "HeadOnly"
    EveryNode = "EveryNode"


class AggregationFunction(enum.StrEnum):
    MEAN = "mean"
    MAX = "max"
    MIN = "min"


class AutoscalingPolicy(Struct, kw_only=True):
    policy_function: Any = None
    """A callable, or its import path. A class is instantiated once, with `policy_kwargs`."""
    policy_kwargs: dict[str, Any] = {}


class AutoscalingConfig(Struct, kw_only=True):
    min_replicas: Count = 1
    initial_replicas: Count | None = None
    max_replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1
    target_ongoing_requests: Positive = 2.0
    metrics_interval_s: Positive = 10.0
    look_back_period_s: Positive = 30.0
    smoothing_factor: Positive = 1.0
    upscale_smoothing_factor: Positive | None = None
    downscale_smoothing_factor: Positive | None = None
    upscaling_factor: Positive | None = None
    downscaling_factor: Positive | None = None
    upscale_delay_s: Seconds = 30.0
    downscale_delay_s: Seconds = 600.0
    downscale_to_zero_delay_s: Seconds | None = None
    aggregation_function: AggregationFunction = AggregationFunction.MEAN
    policy: AutoscalingPolicy | None = None

    def __post_init__(self) -> None:
        if self.max_replicas < self.min_replicas:
            raise ValueError(
                f"max_replicas ({self.max_replicas}) is below min_replicas ({self.min_replicas})"
            )
        if self.initial_replicas is not None and self.initial_replicas != self.clamp(self.initial_replicas):
            raise ValueError(
                f"initial_replicas ({self.initial_replicas}) is not between min_replicas "
                f"({self.min_replicas}) and max_replicas ({self.max_replicas})"
            )

    def clamp(self, replicas: int) -> int:
        return max(self.min_replicas, min(self.max_replicas, replicas))

    def get_upscaling_factor(self) -> float:
        return self.upscaling_factor or self.upscale_smoothing_factor or self.smoothing_factor

    def get_downscaling_factor(self) -> float:
        return self.downscaling_factor or self.downscale_smoothing_factor or self.smoothing_factor

    def get_target_ongoing_requests(self) -> float:
        return self.target_ongoing_requests


class BackpressureConfig(Struct, kw_only=True):
    status_code: Literal[429, 503] = 503
    retry_after_s: Seconds | None = None


class Canary(Struct):
    """A trial of a new version on a share of the requests, after which it is promoted or rolled back."""

    share: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    seconds: Positive = 60.0
    max_error_rate: Annotated[float, Meta(ge=0, le=1)] = 0.02
    """How far the share of its requests that fail may exceed the old version's."""
    max_latency_ratio: Positive = 2.0
    """How many times the old version's median and 95th percentile its own may be."""
    min_requests: AtLeastOne = 10
    """With fewer for either version, it cannot be judged, and is rolled back."""


class LoggingConfig(Struct, kw_only=True):
    log_level: str | int = "INFO"
    enable_access_log: bool = False
    encoding: Literal["TEXT", "JSON"] = "TEXT"
    logs_dir: str | None = None
    additional_log_standard_attrs: list[str] = []

    def __post_init__(self) -> None:
        if isinstance(self.log_level, str) and self.log_level.upper() not in logging.getLevelNamesMapping():
            raise ValueError(
                f"log_level {self.log_level!r} is not one of DEBUG, INFO, WARNING, ERROR, CRITICAL"
            )
        if self.logs_dir is not None:
            raise ValueError("logs_dir is not supported: logs go to the cluster's history (`obsray logs`)")


class HTTPOptions(Struct, kw_only=True):
    """Where the proxies listen, and the limits that they put on requests."""

    host: str | None = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    """0 takes a free port on each node; `serve.proxy_urls()` tells which."""
    location: Literal["EveryNode", "HeadOnly", "Disabled", "NoServer"] | None = "EveryNode"
    root_path: str = ""
    root_url: str = ""
    num_cpus: Seconds = 0
    request_timeout_s: Seconds | None = None
    keep_alive_timeout_s: Seconds = 90
    max_request_body_bytes: AtLeastOne = 100 << 20
    max_buffered_bytes: AtLeastOne = 200 << 20
    """What a proxy may hold of requests that are not yet answered. There is always room for one."""
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile_password: str | None = None
    ssl_ca_certs: str | None = None

    def __post_init__(self) -> None:
        if (self.ssl_keyfile is None) != (self.ssl_certfile is None):
            raise ValueError("ssl_keyfile and ssl_certfile must be given together")
        if self.host is None or self.location in (None, "NoServer"):
            self.location = "Disabled"


class DeploymentOptions(Struct, kw_only=True):
    """The options of `@serve.deployment`, with their defaults filled in."""

    version: str | None = None
    num_replicas: Count = 1
    autoscaling_config: AutoscalingConfig | None = None
    ray_actor_options: dict[str, Any] = {}
    placement_group_bundles: list[dict[str, Seconds]] | None = None
    placement_group_strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"] | None = None
    max_replicas_per_node: AtLeastOne | None = None
    user_config: Any = None
    max_ongoing_requests: AtLeastOne = 5
    max_queued_requests: Annotated[int, Meta(ge=-1)] = -1
    backpressure_config: BackpressureConfig | None = None
    graceful_shutdown_wait_loop_s: Seconds = 2.0
    graceful_shutdown_timeout_s: Seconds = 20.0
    health_check_period_s: Positive = 10.0
    health_check_timeout_s: Positive = 30.0
    logging_config: LoggingConfig | None = None
    max_constructor_retry_count: AtLeastOne = 20
    rolling_update_percentage: Annotated[float, Meta(gt=0, le=1)] = 0.2
    max_surge_percent: Annotated[float, Meta(ge=0, le=100)] = 0

    def __post_init__(self) -> None:
        check_names(self.ray_actor_options, _ACTOR_OPTIONS, "ray_actor_options")
        needs = self.resources()
        if self.max_queued_requests == 0:
            raise ValueError("max_queued_requests must be positive, or -1 for no limit")
        if self.placement_group_bundles is None:
            if self.placement_group_strategy is not None:
                raise ValueError("placement_group_strategy needs placement_group_bundles")
        elif self.max_replicas_per_node is not None:
            raise ValueError("max_replicas_per_node cannot be combined with placement_group_bundles")
        elif not self.placement_group_bundles or any(
            self.placement_group_bundles[0].get(name, 0) < amount for name, amount in needs.items()
        ):
            raise ValueError(f"the first of placement_group_bundles must hold the replica itself: {needs}")
        try:
            json.dumps(self.user_config)
        except (TypeError, ValueError) as error:
            raise ValueError(f"user_config must be JSON-serializable: {error}") from None

    def resources(self) -> dict[str, float]:
        """What one replica holds."""
        options = self.ray_actor_options
        cpus = options.get("num_cpus")
        needs = {"CPU": 1 if cpus is None else cpus, "GPU": options.get("num_gpus")}
        needs |= {"memory": options.get("memory"), **(options.get("resources") or {})}
        for name, amount in needs.items():
            if amount is not None and not (isinstance(amount, int | float) and 0 <= amount < math.inf):
                raise ValueError(f"ray_actor_options asks for {amount!r} of {name}; give a number, 0 or more")
        return {name: amount for name, amount in needs.items() if amount}


_LACKING = (
    "request_router_config", "gang_scheduling_config", "deployment_actors",
    "placement_group_bundle_label_selector",
)  # fmt: skip
_NESTED: dict[str, type[Struct]] = {
    "autoscaling_config": AutoscalingConfig,
    "backpressure_config": BackpressureConfig,
    "logging_config": LoggingConfig,
}


def deployment_options(given: Mapping[str, Any], what: str) -> DeploymentOptions:
    """Check the options that a user gave. `None` stands for the default."""
    values = {name: value for name, value in given.items() if value is not None}
    for name in _LACKING:
        if name in values:
            raise ValueError(f"{what}: {name} is not supported by obsray.")
    scaling = values.get("autoscaling_config")
    if values.get("num_replicas") == "auto":
        del values["num_replicas"]
        if scaling is None or isinstance(scaling, Mapping):
            values["autoscaling_config"] = {"max_replicas": 100, **(scaling or {})}
    elif "num_replicas" in values and scaling is not None:
        raise ValueError(f"{what}: give num_replicas or autoscaling_config, not both.")
    for name, kind in _NESTED.items():
        if name in values:
            values[name] = parse(kind, values[name], f"{what}: {name}")
    return parse(DeploymentOptions, values, what)


def override(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A later fixed count replaces autoscaling, and the other way round."""
    merged = {**base, **changes}
    if changes.get("num_replicas") not in (None, "auto") and "autoscaling_config" not in changes:
        merged.pop("autoscaling_config", None)
    counted = merged.get("num_replicas") != "auto" and "num_replicas" not in changes
    if changes.get("autoscaling_config") is not None and counted:
        merged.pop("num_replicas", None)
    return merged


def check_route_prefix(prefix: object) -> None:
    if prefix is None:
        return
    if not isinstance(prefix, str) or not prefix.startswith("/"):
        raise ValueError(f"route_prefix must start with '/', or be None; got {prefix!r}.")
    if prefix != "/" and prefix.endswith("/"):
        raise ValueError(f"route_prefix must not end with '/'; got {prefix!r}.")
    if "{" in prefix or "}" in prefix:
        raise ValueError(
            f"route_prefix cannot have wildcards; got {prefix!r}. Use FastAPI's routes for those."
        )


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"The name of {what} must be a string, not {type(name).__name__}.")
    if not 0 < len(name) <= 200 or not name.isprintable():
        raise ValueError(f"The name of {what} must be 1 to 200 printable characters; got {name[:220]!r}.")
    return name


def check_distinct(values: Sequence[str | None], complaint: str) -> None:
    for value, count in collections.Counter(values).items():
        if value is not None and count > 1:
            raise ValueError(f"{complaint} {value!r}")

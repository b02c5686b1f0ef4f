"""The config file and the REST API's answers as pydantic models, for programs that write or read them.

The checks are those of `obsray.serve.config`, so a model accepts what a deploy accepts.
"""

import enum
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_serializer, model_validator

from obsray.serve import config
from obsray.serve.schema.statuses import (
    ApplicationStatus,
    DeploymentStatus,
    DeploymentStatusTrigger,
    ProxyStatus,
    ReplicaState,
)


def _as_mapping(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=str) if isinstance(value, msgspec.Struct) else value


Options = Annotated[dict[str, Any] | None, BeforeValidator(_as_mapping)]
"""A mapping, or one of the classes in `obsray.serve.config`."""


def _check(kind: type[msgspec.Struct], given: dict[str, Any] | None, what: str) -> None:
    if given is not None:
        config.parse(kind, given, what)


class EncodingType(enum.StrEnum):
    TEXT = "TEXT"
    JSON = "JSON"


class APIType(enum.StrEnum):
    """Whether an application was deployed from Python (imperative) or from a config (declarative)."""

    UNKNOWN = "unknown"
    IMPERATIVE = "imperative"
    DECLARATIVE = "declarative"


class _Config(BaseModel):
    """Further options are kept, so that the checks can accept them or name them."""

    model_config = ConfigDict(extra="allow")


class _Overrides(_Config):
    """What is not set is not written, since in a config file `null` puts an option back to its default."""

    @model_serializer(mode="wrap")
    def _only_what_is_set(self, serialize: Any) -> Any:
        return {name: value for name, value in serialize(self).items() if name in self.model_fields_set}


class RayActorOptionsSchema(_Overrides):
    """What each replica needs."""

    runtime_env: dict[str, Any] | None = None
    num_cpus: float | None = Field(default=None, ge=0)
    num_gpus: float | None = Field(default=None, ge=0)
    memory: float | None = Field(default=None, ge=0)
    resources: dict[str, float] | None = None
    accelerator_type: str | None = None
    label_selector: dict[str, str] | None = None


class DeploymentSchema(_Overrides):
    """Overrides of one deployment's options. One that is not set stays as the code has it."""

    name: str
    num_replicas: int | Literal["auto"] | None = None
    max_ongoing_requests: int | None = None
    max_queued_requests: int | None = None
    backpressure_config: Options = None
    user_config: Any = None
    autoscaling_config: Options = None
    graceful_shutdown_wait_loop_s: float | None = None
    graceful_shutdown_timeout_s: float | None = None
    health_check_period_s: float | None = None
    health_check_timeout_s: float | None = None
    ray_actor_options: RayActorOptionsSchema | None = None
    placement_group_bundles: list[dict[str, float]] | None = None
    placement_group_strategy: str | None = None
    max_replicas_per_node: int | None = None
    logging_config: Options = None
    rolling_update_percentage: float | None = None
    max_surge_percent: float | None = None

    @model_validator(mode="after")
    def _valid(self) -> Self:
        config.deployment_options(self.model_dump(exclude={"name"}), f"deployment {self.name!r}")
        return self

    def is_autoscaling_configured(self) -> bool:
        return self.num_replicas == "auto" or self.autoscaling_config is not None


class ServeApplicationSchema(BaseModel):
    """One application of a config."""

    model_config = ConfigDict(extra="forbid")

    name: str = "default"
    route_prefix: str | None = "/"
    import_path: str = Field(pattern=r"^[^.:].*[.:].*[^.:]$|^[^.:]+[.:][^.:]+$")
    runtime_env: dict[str, Any] = {}
    deployments: list[DeploymentSchema] = []
    args: dict[str, Any] = {}
    autoscaling_policy: Options = None
    logging_config: Options = None
    external_scaler_enabled: bool = False
    canary: Options = None

    @model_validator(mode="after")
    def _valid(self) -> Self:
        config.check_name(self.name, "an application")
        config.check_route_prefix(self.route_prefix)
        config.check_distinct(self.deployment_names, "two deployments have the name")
        _check(config.AutoscalingPolicy, self.autoscaling_policy, "autoscaling_policy")
        _check(config.LoggingConfig, self.logging_config, "logging_config")
        _check(config.Canary, self.canary, "canary")
        return self

    @property
    def deployment_names(self) -> list[str]:
        return [deployment.name for deployment in self.deployments]


class HTTPOptionsSchema(_Config):
    """Where and how the proxies listen."""

    host: str | None = "127.0.0.1"
    port: int = 8000
    root_path: str = ""
    request_timeout_s: float | None = None
    keep_alive_timeout_s: float = 90

    @model_validator(mode="after")
    def _valid(self) -> Self:
        _check(config.HTTPOptions, self.model_dump(), "http_options")
        return self


class gRPCOptionsSchema(BaseModel):
    """Accepted only without servicer functions, since Serve has no gRPC proxy."""

    model_config = ConfigDict(extra="forbid")

    port: int = 9000
    grpc_servicer_functions: list[str] = Field(default=[], max_length=0)


class ServeDeploySchema(BaseModel):
    """A whole config: the body of `PUT /api/serve/applications/`."""

    model_config = ConfigDict(extra="forbid")

    applications: list[ServeApplicationSchema]
    proxy_location: config.ProxyLocation = config.ProxyLocation.EveryNode
    http_options: HTTPOptionsSchema = HTTPOptionsSchema()
    grpc_options: gRPCOptionsSchema = gRPCOptionsSchema()
    logging_config: Options = None
    target_capacity: Literal[100] | None = None

    @model_validator(mode="after")
    def _valid(self) -> Self:
        for field in ("name", "route_prefix"):
            values = [getattr(app, field) for app in self.applications]
            config.check_distinct(values, f"two applications have the {field}")
        _check(config.LoggingConfig, self.logging_config, "logging_config")
        return self

    @staticmethod
    def get_empty_schema_dict() -> dict[str, Any]:
        return {"applications": []}


class ScaleDeploymentRequest(BaseModel):
    """The body of the scale route."""

    target_num_replicas: int = Field(ge=0, le=config.MAX_REPLICAS)


class ServeActorDetails(BaseModel):
    """Where one of Serve's actors runs."""

    node_id: str | None = None
    node_ip: str | None = None
    actor_id: str | None = None


class ReplicaDetails(ServeActorDetails):
    """One replica, as the REST API gives it."""

    replica_id: str
    state: ReplicaState
    pid: int | None = None
    start_time_s: float
    version: str | None = None


class ProxyDetails(ServeActorDetails):
    """One node's proxy, as the REST API gives it."""

    status: ProxyStatus
    url: str | None = None


class DeploymentDetails(BaseModel):
    """One deployment, as the REST API gives it."""

    name: str
    status: DeploymentStatus
    status_trigger: DeploymentStatusTrigger
    message: str
    deployment_config: DeploymentSchema
    target_num_replicas: int
    target_version: str | None = None
    required_resources: dict[str, float]
    replicas: list[ReplicaDetails]


class ApplicationDetails(BaseModel):
    """One application, as the REST API gives it."""

    name: str
    route_prefix: str | None
    status: ApplicationStatus
    message: str
    last_deployed_time_s: float
    version: int | None = None
    deployed_app_config: ServeApplicationSchema | None = None
    source: APIType
    deployments: dict[str, DeploymentDetails]
    external_scaler_enabled: bool = False


class ServeInstanceDetails(BaseModel):
    """The answer to `GET /api/serve/applications/`."""

    proxy_location: config.ProxyLocation | None = None
    http_options: HTTPOptionsSchema | None = None
    proxies: dict[str, ProxyDetails]
    applications: dict[str, ApplicationDetails]
    target_capacity: float | None = None

    @staticmethod
    def get_empty_schema_dict() -> dict[str, Any]:
        return {"proxies": {}, "applications": {}, "target_capacity": None}

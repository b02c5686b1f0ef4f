from obsray.serve.config import LoggingConfig as LoggingConfig
from obsray.serve.context import ReplicaRank as ReplicaRank
from obsray.serve.schema.models import (
    APIType as APIType,
    ApplicationDetails as ApplicationDetails,
    DeploymentDetails as DeploymentDetails,
    DeploymentSchema as DeploymentSchema,
    EncodingType as EncodingType,
    HTTPOptionsSchema as HTTPOptionsSchema,
    ProxyDetails as ProxyDetails,
    RayActorOptionsSchema as RayActorOptionsSchema,
    ReplicaDetails as ReplicaDetails,
    ScaleDeploymentRequest as ScaleDeploymentRequest,
    ServeActorDetails as ServeActorDetails,
    ServeApplicationSchema as ServeApplicationSchema,
    ServeDeploySchema as ServeDeploySchema,
    ServeInstanceDetails as ServeInstanceDetails,
    gRPCOptionsSchema as gRPCOptionsSchema,
)
from obsray.serve.schema.statuses import (
    ApplicationStatus as ApplicationStatus,
    ApplicationStatusOverview as ApplicationStatusOverview,
    DeploymentStatus as DeploymentStatus,
    DeploymentStatusOverview as DeploymentStatusOverview,
    DeploymentStatusTrigger as DeploymentStatusTrigger,
    ProxyStatus as ProxyStatus,
    ReplicaState as ReplicaState,
    ServeStatus as ServeStatus,
    VersionOverview as VersionOverview,
    VersionState as VersionState,
)

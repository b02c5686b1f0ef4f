"""What an autoscaling policy is given, and the default one."""

import dataclasses
from typing import TYPE_CHECKING, Any

from obsray.serve.context import DeploymentID, ReplicaID

if TYPE_CHECKING:
    from obsray.serve.config import AutoscalingConfig


@dataclasses.dataclass(frozen=True)
class TimeStampedValue:
    timestamp: float
    value: float


@dataclasses.dataclass
class AutoscalingContext:
    deployment_id: DeploymentID
    deployment_name: str
    app_name: str
    current_num_replicas: int
    target_num_replicas: int
    running_replicas: list[ReplicaID]
    total_num_requests: float
    """Running and queued, aggregated over the look-back period."""
    total_queued_requests: float
    aggregated_metrics: dict[str, dict[ReplicaID, float]]
    """What the replicas' `record_autoscaling_stats` returned."""
    raw_metrics: dict[str, dict[ReplicaID, list[TimeStampedValue]]]
    capacity_adjusted_min_replicas: int
    capacity_adjusted_max_replicas: int
    policy_state: dict[str, Any]
    last_scale_up_time: float | None
    last_scale_down_time: float | None
    current_time: float
    config: "AutoscalingConfig"

    @property
    def total_running_requests(self) -> float:
        return max(0.0, self.total_num_requests - self.total_queued_requests)


def replica_queue_length_autoscaling_policy(ctx: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """As many replicas as give each `target_ongoing_requests`."""
    return ctx.total_num_requests / ctx.config.target_ongoing_requests, ctx.policy_state


default_autoscaling_policy = replica_queue_length_autoscaling_policy

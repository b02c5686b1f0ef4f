"""The status of a deployment or an application, in words that say why."""

import collections
from collections.abc import Mapping, Sequence

from obsray.serve.control.records import SERVING, Application, Deployment
from obsray.serve.control.scheduling import Demand, Node, covers
from obsray.serve.schema import (
    ApplicationStatus,
    DeploymentStatus,
    DeploymentStatusOverview,
    DeploymentStatusTrigger as Trigger,
    ReplicaState,
)

SLOW_PLACEMENT_S = 3.0
SLOW_START_S = 30.0

_COMPLETED = {
    DeploymentStatus.UPSCALING: Trigger.UPSCALE_COMPLETED,
    DeploymentStatus.DOWNSCALING: Trigger.DOWNSCALE_COMPLETED,
    DeploymentStatus.UPDATING: Trigger.CONFIG_UPDATE_COMPLETED,
}


def out_of_tries(stored: Deployment) -> bool:
    limit = min(stored.spec.options.max_constructor_retry_count, 3 * max(1, stored.wanted))
    return stored.failures.get(stored.spec.variant, 0) >= limit


def at_target(stored: Deployment) -> bool:
    wanted = (ReplicaState.RUNNING, stored.spec.variant, stored.spec.config)
    return len(stored.replicas) == stored.wanted and all(
        (replica.state, replica.ready_as, replica.spec.config) == wanted
        for replica in stored.replicas.values()
    )


def of_deployment(
    stored: Deployment, demand: Demand, now: float, nodes: Mapping[str, Node]
) -> tuple[DeploymentStatus, Trigger, str]:
    version = stored.spec.version
    if stored.rejected:
        return DeploymentStatus.DEPLOY_FAILED, Trigger.REPLICA_STARTUP_FAILED, stored.rejected
    if at_target(stored):
        kept = stored.trigger if stored.status is DeploymentStatus.HEALTHY else Trigger.UNSPECIFIED
        return DeploymentStatus.HEALTHY, _COMPLETED.get(stored.status, kept), ""
    wait = _wait(stored, demand, now, nodes)
    if stored.rolling and out_of_tries(stored):
        message = f"Some replicas of version {version} keep failing to start, and are retried. {stored.fault}"
        return DeploymentStatus.DEPLOY_FAILED, Trigger.REPLICA_STARTUP_FAILED, message
    if stored.rolling:
        message = wait or (f"Retrying. {stored.fault}" if stored.fault else f"Rolling out version {version}.")
        return DeploymentStatus.UPDATING, Trigger.CONFIG_UPDATE_STARTED, message
    if stored.fault:
        up = sum(replica.state in SERVING for replica in stored.replicas.values())
        trigger = Trigger.REPLICA_STARTUP_FAILED if stored.failures else Trigger.HEALTH_CHECK_FAILED
        message = f"{up} of {stored.wanted} replicas are up. {wait + ' ' if wait else ''}{stored.fault}"
        return DeploymentStatus.UNHEALTHY, trigger, message
    return stored.status, stored.trigger, wait or stored.message


def _wait(stored: Deployment, demand: Demand, now: float, nodes: Mapping[str, Node]) -> str:
    starting = [replica for replica in stored.replicas.values() if replica.state is ReplicaState.STARTING]
    unplaced = [r for r in starting if r.node_id is None and now - r.created >= SLOW_PLACEMENT_S]
    if unplaced:
        obstacle = _obstacle(stored, demand, nodes)
        return f"{len(unplaced)} of {stored.wanted} replicas wait for a node: {obstacle}."
    if slow := sum(now - replica.created >= SLOW_START_S for replica in starting):
        return (
            f"{slow} of {stored.wanted} replicas are still in their constructor after {SLOW_START_S:.0f} s."
        )
    return ""


def _obstacle(stored: Deployment, demand: Demand, nodes: Mapping[str, Node]) -> str:
    needs = ", ".join(f"{name}: {amount:g}" for name, amount in demand.resources.items())
    suited = [node for node in nodes.values() if demand.suits(node)]
    if not suited:
        labels = [f"the label {key}={rule}" for key, rule in demand.selector.items()]
        return f"none that takes work has {' and '.join(filter(None, [needs, *labels]))}"
    if not any(covers(node.free, demand.resources) for node in suited):
        return f"each needs {needs}, and no node has that free"
    if any(not replica.launched for replica in stored.replicas.values()):
        return f"every node with room already has max_replicas_per_node ({demand.max_per_node})"
    if bundles := stored.spec.options.placement_group_bundles:
        return f"each needs a placement group of {bundles}"
    return "their processes or runtime environments are starting"


def of_application(
    stored: Application, deployments: Sequence[Deployment], leftovers: int
) -> tuple[ApplicationStatus, str, Deployment | None]:
    """Also the deployment that is the cause. `leftovers` counts what is left of earlier versions."""
    for state, outcome in (
        (DeploymentStatus.DEPLOY_FAILED, ApplicationStatus.DEPLOY_FAILED),
        (DeploymentStatus.UPDATING, ApplicationStatus.DEPLOYING),
        (DeploymentStatus.UNHEALTHY, ApplicationStatus.UNHEALTHY),
    ):
        for deployment in deployments:
            if deployment.status is state:
                return outcome, f"{deployment.spec.name}: {deployment.message}", deployment
    if stored.status is ApplicationStatus.DEPLOYING:
        for deployment in deployments:
            if deployment.trigger is Trigger.CONFIG_UPDATE_STARTED:
                return stored.status, f"{deployment.spec.name}: {deployment.message}", deployment
        if leftovers:
            return stored.status, "The version before it finishes its requests.", None
    return ApplicationStatus.RUNNING, "", None


def overview(stored: Deployment) -> DeploymentStatusOverview:
    states = dict(collections.Counter(replica.state for replica in stored.replicas.values()))
    return DeploymentStatusOverview(stored.status, stored.trigger, states, stored.message, stored.wanted)

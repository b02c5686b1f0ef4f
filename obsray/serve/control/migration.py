"""Reads format 1, in which each deployment was a record of its own and applications had no versions."""

from collections.abc import Iterable
from typing import Any

import msgspec

from obsray.serve.control.records import FORMAT, SERVING, Application, Deployment, Failure, Version
from obsray.serve.schema import ApplicationStatus, VersionState
from obsray.serve.spec import ApplicationSpec, DeploymentSpec

Old = dict[str, Any]

_UNSTORED = 100
"""Its controller may have written events and not stored their changes. Ours must outrank those."""


def _spec(old: Old) -> Old:
    return {**old, "user_config_digest": old["config"] if old.get("user_config") else ""}


def _deployment(old: Old) -> Deployment:
    replicas = {key: {**replica, "spec": _spec(replica["spec"])} for key, replica in old["replicas"].items()}
    fields = {**old, "spec": _spec(old["spec"]), "replicas": replicas, "failures": {}, "retry_at": {}}
    new = msgspec.convert(fields, Deployment)
    new.changes += _UNSTORED
    for key, replica in new.replicas.items():
        replica.changes += _UNSTORED
        known = replica.state in SERVING and replica.state != "UPDATING" and not replicas[key].get("tainted")
        replica.ready_as = replica.spec.variant if known else ""
    if old["given_up"]:
        new.rejected = new.message
    return new


def _version(number: int, old: Old, specs: Iterable[Old], ingress: str) -> Version:
    spec = msgspec.convert({**old["spec"], "ingress": ingress, "deployments": []}, ApplicationSpec)
    spec.deployments = [msgspec.convert(_spec(each), DeploymentSpec) for each in specs]
    return Version(number=number, spec=spec, deployed=old["deployed"])


def application(old: Old, deployments: Iterable[Old]) -> Application:
    """What had been rolled out becomes version 1. A deploy that was under way, or had failed, follows it."""
    members = [each for each in deployments if each["app_id"] == old["id"]]
    app = Application(
        id=old["id"], name=old["spec"]["name"], status=ApplicationStatus(old["status"]),
        message=old["message"], changes=old["changes"] + _UNSTORED, format=FORMAT,
        deployments={each["spec"]["name"]: _deployment(each) for each in members},
    )  # fmt: skip
    wanted = old["spec"]["deployments"]
    settled = app.status in (
        ApplicationStatus.RUNNING,
        ApplicationStatus.UNHEALTHY,
        ApplicationStatus.DELETING,
    )
    # A deployment that was scaled to zero never had a `good` spec.
    good = [
        each["good"] or each["spec"]
        for each in members
        if not each["deleting"] and (each["good"] or not each["rolling"])
    ]
    if settled or any(spec["name"] == old["serving"] for spec in good):
        current = _version(1, old, wanted if settled else good, old["serving"])
        current.state, current.share, current.opened = VersionState.CURRENT, 1.0, True
        app.versions, app.current = [current], 1
    if not settled:
        latest = _version(len(app.versions) + 1, old, wanted, old["spec"]["ingress"])
        latest.previous = app.current
        app.versions.append(latest)
        if cause := next((each for each in app.deployments.values() if each.rejected), None):
            latest.state, latest.active, latest.message = VersionState.FAILED, False, app.message
            app.failure = Failure(
                version=latest.number, reason="REPLICA_STARTUP_FAILED", message=app.message,
                time=latest.deployed, deployment=cause.id,
            )  # fmt: skip
        else:
            app.candidate = latest.number
    return app


def without_application(old: Old) -> Old:
    """A record for the application of a deployment that has outlived it, so that both are deleted."""
    name = old["spec"]["name"]
    spec = {"name": old["app"], "route_prefix": None, "ingress": name, "deployments": []}
    return {
        "id": old["app_id"], "spec": spec, "deployed": 0.0, "serving": name, "status": "DELETING",
        "message": "", "changes": 0,
    }  # fmt: skip

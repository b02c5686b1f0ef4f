"""Serve's state as the REST API gives it: the JSON of `schema.ServeInstanceDetails`."""

from typing import Any

import msgspec

from obsray.serve.control import status
from obsray.serve.control.application import ApplicationState
from obsray.serve.control.proxies import Proxies
from obsray.serve.control.reconciler import Reconciler
from obsray.serve.control.records import Deployment, Settings


def of_instance(settings: Settings, reconciler: Reconciler, proxies: Proxies) -> dict[str, Any]:
    http = msgspec.structs.asdict(settings.http)
    del http["ssl_keyfile_password"]
    return {
        "proxy_location": http.pop("location"),
        "http_options": http,
        "proxies": {
            node_id: {
                "status": proxy.status,
                "node_id": node_id,
                "node_ip": proxy.node.host,
                "url": proxy.url,
            }
            for node_id, proxy in proxies.running.items()
        },
        "applications": {name: _of_application(app) for name, app in reconciler.applications.items()},
        "target_capacity": None,
    }


def _without_secrets(value: Any) -> Any:
    """A browser's cookie may read this, so the values of environment variables are left out."""
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: dict.fromkeys(item, "<redacted>")
        if key == "env_vars" and isinstance(item, dict)
        else _without_secrets(item)
        for key, item in value.items()
    }


def _of_application(app: ApplicationState) -> dict[str, Any]:
    stored = app.stored
    return {
        **vars(app.overview()),
        "name": stored.name,
        "source": "declarative" if app.spec.source else "imperative",
        "deployed_app_config": _without_secrets(stored.versions[-1].spec.config),
        "external_scaler_enabled": app.spec.external_scaler_enabled,
        "deployments": {name: _of_deployment(record) for name, record in stored.deployments.items()},
    }


def _of_deployment(stored: Deployment) -> dict[str, Any]:
    options = msgspec.structs.asdict(stored.spec.options)
    del options["user_config"]
    if options["autoscaling_config"] is not None:
        del options["num_replicas"]
    replicas = [
        {
            "replica_id": replica.id, "state": replica.state, "pid": replica.pid, "node_id": replica.node_id,
            "actor_id": replica.actor_id, "start_time_s": replica.created, "version": replica.spec.version,
        }
        for replica in stored.replicas.values()
    ]  # fmt: skip
    return {
        **vars(status.overview(stored)),
        "name": stored.spec.name,
        "deployment_config": {"name": stored.spec.name, **_without_secrets(options)},
        "required_resources": stored.spec.options.resources(),
        "target_version": stored.spec.version,
        "replicas": replicas,
    }

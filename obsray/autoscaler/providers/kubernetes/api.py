"""The few calls to the Kubernetes API that obsray makes, on plain dicts."""

import json
import os
import random
import time
from typing import Any

from obsray.autoscaler.machines import ProviderError
from obsray.base.backoff import Backoff

Object = dict[str, Any]

_GROUPS = {
    "Role": "rbac.authorization.k8s.io",
    "RoleBinding": "rbac.authorization.k8s.io",
    "ReplicaSet": "apps",
}
_TIMEOUT = 20
_RETRY, _RETRIES = Backoff(0.075, 5.0, jitter=2 / 3), 7
_PASSING = ("Conflict", "TooManyRequests", "ServerTimeout")
"""Refusals after which nothing was done. A `Conflict` is a 409 too: pods that race for a quota get it."""


class Api:
    """Credentials come from `KUBECONFIG`, else from the pod that this runs in, else from ~/.kube/config."""

    def __init__(self, namespace: str, context: str = "") -> None:
        try:
            from kubernetes import client, config, dynamic
        except ImportError:
            raise ProviderError(
                "the kubernetes provider needs its client: pip install 'obsray[kubernetes]'"
            ) from None
        self._namespace = namespace
        settings = client.Configuration()
        settings.retries = 1
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ and not context:
                config.load_incluster_config(client_configuration=settings)
            else:
                config.load_kube_config(os.environ.get("KUBECONFIG"), context or None, settings)
        except config.ConfigException as error:
            raise ProviderError(f"no Kubernetes credentials: {error} Set KUBECONFIG.") from None
        self._host = settings.host
        # Every path is known, so nothing needs discovering.
        self._client = dynamic.DynamicClient(client.ApiClient(settings), discoverer=lambda *_: None)

    def get(self, kind: str, name: str) -> Object | None:
        return self._request("get", kind, name, tolerated="NotFound")

    def find(self, kind: str, selector: str) -> list[Object]:
        return list((self._request("get", kind, label_selector=selector) or {})["items"])

    def create(self, body: Object) -> Object | None:
        """`None` if it exists already."""
        return self._request("post", body["kind"], body=body, tolerated="AlreadyExists")

    def apply(self, body: Object) -> None:
        if self.create(body) is None:
            merge = "application/merge-patch+json"
            self._request("patch", body["kind"], body["metadata"]["name"], body=body, content_type=merge)

    def delete(self, kind: str, name: str) -> bool:
        return self._request("delete", kind, name, tolerated="NotFound") is not None

    def _request(
        self, method: str, kind: str, name: str = "", tolerated: str = "", **options: Any
    ) -> Object | None:
        import urllib3
        from kubernetes.client.exceptions import ApiException

        group = f"/apis/{_GROUPS[kind]}/v1" if kind in _GROUPS else "/api/v1"
        path = f"{group}/namespaces/{self._namespace}/{kind.lower()}s/{name}".rstrip("/")
        failures = 0
        while True:
            try:
                response = self._client.request(
                    method, path, serialize=False, _request_timeout=_TIMEOUT, **options
                )
                return dict(json.loads(response.data))
            except ApiException as error:
                reason, message = _refusal(error)
                if tolerated and reason == tolerated:
                    return None
                if reason not in _PASSING or (failures := failures + 1) > _RETRIES:
                    raise ProviderError(f"Kubernetes refused to {method} {kind}: {message}") from None
            except (urllib3.exceptions.HTTPError, OSError) as error:
                cause = getattr(error, "reason", None) or error
                raise ProviderError(f"cannot reach Kubernetes at {self._host}: {cause}") from None
            time.sleep(_RETRY.delay(failures, random.random()))


def _refusal(error: Any) -> tuple[str, str]:
    """The `reason` and `message` of the API's Status. A proxy's answer has only its code."""
    try:
        status = json.loads(error.body)
        return str(status.get("reason", "")), str(status["message"])
    except (TypeError, ValueError, KeyError, AttributeError):
        reasons = {404: "NotFound", 409: "Conflict", 429: "TooManyRequests"}
        return reasons.get(error.status, ""), f"{error.status} {error.reason}"

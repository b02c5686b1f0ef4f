"""An application as the controller is given it: plain data, with the user's objects as opaque bytes."""

import hashlib
from typing import Any

import msgspec
from msgspec import Struct

from obsray.serve.config import Canary, DeploymentOptions


def digest(*values: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(values, order="sorted"), digest_size=6).hexdigest()


class Policy(Struct):
    """A user's autoscaling policy."""

    name: str
    pickled: bytes
    """The callable and its keyword arguments."""
    sys_path: list[str] = []


class DeploymentSpec(Struct, kw_only=True):
    """One deployment: its code, its options, and digests that show what has changed."""

    name: str
    code: str
    """Names the pickled class and its arguments, which are stored apart."""
    version: str
    """Replicas of another version are replaced."""
    config: str
    """Replicas of this version and another config are reconfigured in place."""
    options: DeploymentOptions
    """Without `user_config` and the autoscaling policy, which follow."""
    user_config: bytes | None = None
    policy: Policy | None = None
    sys_path: list[str] = []
    user_config_digest: str = ""
    fingerprints: list[str] = []
    """Two specs that share one of these have the same code, although their `version` differs."""

    @property
    def variant(self) -> str:
        """Names its code and its `user_config`. Replicas of one variant give the same answers."""
        return f"{self.name}/{self.version}/{self.user_config_digest}"


class ApplicationSpec(Struct, kw_only=True):
    """An application's route and deployments."""

    name: str
    route_prefix: str | None
    ingress: str
    deployments: list[DeploymentSpec]
    external_scaler_enabled: bool = False
    policy: Policy | None = None
    source: str | None = None
    """The import path, if it came from a config file."""
    id: str = ""
    """New for each build, so that a deploy which is sent again makes no second version."""
    canary: Canary | None = None
    restart_if_unchanged: bool = False
    """Deploying it again with no change at all restarts the deployments that have no `version` option."""
    config: dict[str, Any] | None = None
    """Its entry in the config file."""

    def deployment(self, name: str) -> DeploymentSpec | None:
        return next((spec for spec in self.deployments if spec.name == name), None)


class Build(Struct):
    """An application, with the pickled code that its deployments name."""

    spec: ApplicationSpec
    code: dict[str, bytes]

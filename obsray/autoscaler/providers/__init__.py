"""Where nodes come from. Each provider's package has the autoscaler's side, and that of `up` and `down`."""

import importlib
from collections.abc import Callable
from typing import Protocol, cast

from obsray.autoscaler.config import ClusterConfig
from obsray.autoscaler.machines import Provider
from obsray.base.daemon import DaemonConfig


class Launcher(Protocol):
    """Runs where the user is. `say` tells of progress; each method returns its last words."""

    def preview(self, config: ClusterConfig) -> str: ...
    def up(self, config: ClusterConfig, say: Callable[[str], None], wait: bool) -> str: ...
    def down(self, config: ClusterConfig, say: Callable[[str], None]) -> str: ...


def create(config: ClusterConfig, daemon: DaemonConfig) -> Provider:
    module = importlib.import_module(f"{__name__}.{config.provider.type}.provider")
    return cast(Provider, module.create(config, daemon))


def launcher(config: ClusterConfig) -> Launcher:
    return cast(Launcher, importlib.import_module(f"{__name__}.{config.provider.type}.launcher"))

"""Settings are `OBSRAY_<NAME>` variables, read when used. Each area declares its own in the catalogue."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_BYTES = {
    "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40,
    "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "b": 1,
}  # fmt: skip


class SettingError(ValueError):
    """A setting has a value that cannot be used."""


def _scaled(text: str, units: dict[str, float] | dict[str, int], expected: str) -> float:
    number, scale = text.strip().lower(), 1.0
    for unit, factor in units.items():
        if number.endswith(unit):
            number, scale = number.removesuffix(unit), factor
            break
    try:
        value = float(number) * scale
    except ValueError:
        value = -1
    if not 0 <= value < float("inf"):
        raise ValueError(f"{text!r} is not {expected}")
    return value


def duration(text: str) -> float:
    """Seconds, from `250ms`, `90s`, `10m`, `2h`, `1d` or a bare number of seconds."""
    return _scaled(text, _SECONDS, "a duration such as 90s, 10m, 2h or 1d")


def size(text: str) -> int:
    """Bytes, from `512MiB`, `2GB` or a bare number."""
    return int(_scaled(text, _BYTES, "a size such as 512MiB or 2GB"))


def flag(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{text!r} is neither true nor false")
    return word in ("1", "true", "yes", "on")


class Setting(Generic[T]):
    """One variable. The default is text, as a user would write it; an empty variable counts as unset."""

    def __init__(self, name: str, default: str, parse: Callable[[str], T], doc: str) -> None:
        self.variable = f"OBSRAY_{name}"
        self.default = default
        self.doc = doc
        self._parse = parse

    def is_set(self) -> bool:
        return bool(os.environ.get(self.variable))

    def get(self) -> T:
        try:
            return self._parse(os.environ.get(self.variable) or self.default)
        except ValueError as error:
            raise SettingError(f"{self.variable}: {error}") from None


HOME = Setting(
    "HOME", "", str, "Where history is kept, one folder a cluster. Default: the user's state folder."
)
ADDRESS = Setting(
    "ADDRESS",
    "",
    str,
    "The cluster to join: `host:port`, several with commas, or `auto` for the one on this machine.",
)
TOKEN = Setting("TOKEN", "", str, "The cluster's secret. On the head's machine it is found in `OBSRAY_HOME`.")
USER = Setting("USER", "", str, "Whose share of the cluster a job counts against. Default: the login name.")
TLS_CA = Setting("TLS_CA", "", str, "PEM file of the authority that signs the nodes' certificates.")
TLS_CERT = Setting("TLS_CERT", "", str, "PEM file of this node's certificate. Turns on mutual TLS.")
TLS_KEY = Setting("TLS_KEY", "", str, "PEM file of this node's private key.")
MAX_FRAME = Setting("MAX_FRAME", "256MiB", size, "The largest message between two processes.")
NODE_TIMEOUT = Setting("NODE_TIMEOUT", "8s", duration, "Silence after which a node is declared dead.")
GCS_TIMEOUT = Setting(
    "GCS_TIMEOUT",
    "10m",
    duration,
    "How long a node waits for a head. It is 60s if `init` started the cluster.",
)
STATE = Setting("STATE", "", str, "For `obsray start --head`: the URL that `--state` takes.")
HEAD_LEASE = Setting(
    "HEAD_LEASE",
    "5s",
    duration,
    "With `--state`: the silence after which a standby replaces the active head.",
)
DRAIN_DEADLINE = Setting("DRAIN_DEADLINE", "30s", duration, "How long a drain waits for remaining work.")
WORKER_IDLE = Setting("WORKER_IDLE", "2s", duration, "Idle time after which workers beyond the CPUs exit.")
WORKER_START_TIMEOUT = Setting(
    "WORKER_START_TIMEOUT", "60s", duration, "How long a worker may take to start."
)
EXIT_DEADLINE = Setting(
    "EXIT_DEADLINE",
    "30s",
    duration,
    "How long a worker or actor that ends normally may take over its threads and `atexit` functions.",
)
TIMEOUT_GRACE = Setting(
    "TIMEOUT_GRACE",
    "2s",
    duration,
    "How long a call may go on after `timeout_s` has interrupted it, before its worker is killed.",
)
MEMORY_THRESHOLD = Setting(
    "MEMORY_THRESHOLD", "0.95", float, "Share of memory at which a worker is killed; 1 turns this off."
)
CGROUP_ROOT = Setting(
    "CGROUP_ROOT", "", str, "The cgroup folder to read limits from. Default: the node's own."
)
SHM_DIR = Setting("SHM_DIR", "/dev/shm", str, "The memory file system that holds the object store.")
LOCAL_DIR = Setting(
    "LOCAL_DIR",
    "",
    str,
    "Where a node keeps journals and spilled objects. Default: `OBSRAY_HOME`, or `/var/tmp` if that is on a network.",
)
SPILL_DIR = Setting("SPILL_DIR", "", str, "The folder that objects spill to. Default: `OBSRAY_LOCAL_DIR`.")
LINEAGE_LIMIT = Setting(
    "LINEAGE_LIMIT", "1GiB", size, "Memory that an owner spends on rebuilding lost objects."
)

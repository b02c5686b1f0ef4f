"""Where a cluster's files are.

    OBSRAY_HOME/
      <cluster id>/                 history: can be copied and shared
        cluster.json                `ClusterInfo`
        journals/<node id>/         what has not been stored yet
      .private/<cluster id>/        never shared
        token
        head.json                   `HeadInfo`
        gcs.sqlite, options.json    what `start --head --resume` carries on from
        nodes/<node id>/            `node.json` (`NodeInfo`, while it runs), daemons' stderr, spilled objects
          head.json                 the newest `HeadInfo` that the node has heard of
          alive                     locked by the node's supervisor while it runs
          local                     if the home is on a network: a link to a folder on the node's own disk,
                                    which then has its `journals` and its spilled objects

A machine that runs only other nodes has the same folders, without `cluster.json`.
"""

import os
import zlib
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from obsray.base import hosts, ids, procfs, settings

T = TypeVar("T")


class ClusterInfo(msgspec.Struct):
    """What `cluster.json` says about a cluster."""

    cluster_id: str
    started: int
    obsray_version: str
    format: int = 1
    origin: tuple[str, int] | None = None
    """The `identity` of the folder that the cluster wrote to. Missing from the files of earlier releases."""


class HeadInfo(msgspec.Struct):
    """Addresses are `host:port`, and stay the same when a daemon is restarted."""

    cluster_id: str
    node_id: str
    address: str
    aggregator_address: str
    dashboard_url: str | None = None
    metrics_url: str | None = None
    sinks: str = ""
    """A digest of the head's sink settings, to tell a driver that its own differ."""
    worker_ports: tuple[int, int] = (0, 0)
    """The head's range of ports, which is also that of each node that is given none."""
    epoch: int = 1
    """Rises by one each time that another head carries the cluster on."""
    resumable: bool = False
    """The cluster can outlive this head, which `obsray start` began."""
    shared: bool = False
    """The cluster's state is in a database server, so other heads can stand by."""
    others: list[str] = []
    """Further addresses at which the active head may be found later."""
    tls: bool | None = None
    """Whether the cluster has mutual TLS. Missing from the files of earlier releases."""

    def tls_mismatch(self, tls: bool | None) -> str | None:
        """Why a head with or without TLS cannot carry this one's cluster on."""
        if self.tls in (None, tls):
            return None
        has, change = ("has", "Set") if self.tls else ("has no", "Unset")
        return (
            f"cluster {self.cluster_id} {has} TLS, so its nodes could not reach this head. "
            f"{change} OBSRAY_TLS_CA, OBSRAY_TLS_CERT and OBSRAY_TLS_KEY"
        )

    @property
    def addresses(self) -> str:
        """As `--address` takes them."""
        return ",".join([self.address, *self.others])


class Process(msgspec.Struct):
    role: str
    pid: int
    node_id: str


class NodeInfo(msgspec.Struct):
    """What `node.json` says about a node while it runs."""

    node_id: str
    head: HeadInfo
    raylet_address: str
    supervisor_pid: int
    supervisor_birth: int
    processes: list[Process]
    detached: bool
    """Started by `obsray start`, rather than by a driver that it ends with."""
    host: hosts.Host | None = None
    """Where its process ids are valid. Missing from the files of earlier releases."""
    spill_folder: str = ""
    raylet_id: str = ""
    """The node that its raylet is in the cluster. That is `node_id`, until a head gets a fresh raylet."""
    replacing_raylet: bool = False
    """A head's raylet has died, and the next does not take work yet."""
    ending: Literal["", "head", "cluster"] = ""
    """Once a head has begun to stop: whether the cluster ends with it."""
    standby: str = ""
    """Its own address, while it is a head that stands by. `head` is then the active one."""

    def is_running(self) -> bool:
        """Whether it runs here, where it can be signalled and joined."""
        return (
            self.host in (None, hosts.here())
            and procfs.birth_of(self.supervisor_pid) == self.supervisor_birth
        )


def home() -> Path:
    if chosen := settings.HOME.get():
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_state_path("obsray")


def write_json(path: Path, value: object) -> None:
    write_bytes(path, msgspec.json.encode(value))


def write_bytes(path: Path, content: bytes) -> None:
    """Replace a file in one step, readable by its user alone."""
    draft = path.with_name(f".{path.name}.{ids.random_id()}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
    draft.replace(path)


def read_json(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None


def make_private(path: Path) -> Path:
    """Create a folder and its missing parents, each with mode 0700."""
    if not path.is_dir():
        make_private(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


class ClusterFolder:
    """The paths of one cluster's files. It caches nothing, so any thread may use it."""

    def __init__(self, history: Path) -> None:
        self.history = history
        self.private = history.parent / ".private" / history.name

    @property
    def name(self) -> str:
        """The cluster's id, unless the folder has been renamed."""
        return self.history.name

    def info(self) -> ClusterInfo | None:
        return read_json(self.history / "cluster.json", ClusterInfo)

    def identity(self) -> tuple[str, int]:
        """A hash of the folder's path, and its inode. Moving or mounting it keeps one, and copying it neither."""
        return f"{zlib.crc32(os.fsencode(self.history.resolve())):08x}", self.history.stat().st_ino

    def is_copy(self) -> bool:
        info = self.info()
        return bool(info and info.origin and not set(info.origin) & set(self.identity()))

    def head(self) -> HeadInfo | None:
        return read_json(self.private / "head.json", HeadInfo)

    def token(self) -> str | None:
        try:
            return (self.private / "token").read_text().strip()
        except OSError:
            return None

    def journals(self, node_id: str) -> Path:
        local = self.local(node_id)
        return local / "journals" if os.path.isdir(local) else self.history / "journals" / node_id

    def local(self, node_id: str) -> Path:
        return self.node(node_id) / "local"

    def node(self, node_id: str) -> Path:
        return self.private / "nodes" / node_id

    def node_info(self, node_id: str) -> NodeInfo | None:
        return read_json(self.node(node_id) / "node.json", NodeInfo)

    def head_known_to(self, node_id: str) -> HeadInfo | None:
        """`None` while that is still the head that the node started with."""
        return read_json(self.node(node_id) / "head.json", HeadInfo)

    def running_nodes(self) -> list[NodeInfo]:
        """Those that run here."""
        return [node for node in self._nodes() if node.is_running()]

    def live_nodes(self) -> list[NodeInfo]:
        """Also those in other containers, or on other machines that have this home."""
        return [node for node in self._nodes() if self._is_alive(node)]

    def has_died_here(self, node: NodeInfo) -> bool:
        """Whether it is certain that the node has ended. Not every network file system shares its locks."""
        if node.host is None or self._is_alive(node):
            return False
        on_this_disk = os.path.isdir(self.local(node.node_id)) and not hosts.is_shared(
            self.local(node.node_id)
        )
        return node.host.boot == hosts.here().boot or on_this_disk or not hosts.is_shared(self.private)

    def nodes_that_died_here(self) -> list[str]:
        return [node.raylet_id or node.node_id for node in self._nodes() if self.has_died_here(node)]

    def _nodes(self) -> list[NodeInfo]:
        found = (read_json(path, NodeInfo) for path in self.private.glob("nodes/*/node.json"))
        return [
            msgspec.structs.replace(node, head=self.head_known_to(node.node_id) or node.head)
            for node in found
            if node is not None
        ]

    def _is_alive(self, node: NodeInfo) -> bool:
        if node.host in (None, hosts.here()):
            return node.is_running()
        return hosts.is_held(self.node(node.node_id) / "alive")


def clusters(root: Path | None = None) -> list[ClusterFolder]:
    """Every cluster that has history here, oldest first."""
    folders = (ClusterFolder(path.parent) for path in (root or home()).glob("*/cluster.json"))
    dated = [(info.started, folder) for folder in folders if (info := folder.info()) is not None]
    return [folder for _, folder in sorted(dated, key=lambda pair: pair[0])]


def running_nodes(root: Path | None = None) -> list[NodeInfo]:
    """Every node that was started from this home and still runs here, oldest first."""
    root = root or home()
    folders = (ClusterFolder(root / path.name) for path in root.glob(".private/*"))
    nodes = [node for folder in folders for node in folder.running_nodes()]
    return sorted(nodes, key=lambda node: node.supervisor_birth)

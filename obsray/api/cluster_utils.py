"""A cluster of several nodes on one machine, for tests."""

import atexit
import contextlib
import os
import signal
import time
from collections.abc import Mapping
from typing import Any

from obsray.api import lifecycle
from obsray.api.cluster_info import nodes
from obsray.base import current, layout
from obsray.base.layout import NodeInfo
from obsray.runtime.node import launch
from obsray.runtime.node.options import NodeOptions

_STORE_BYTES = 150 << 20
_IGNORED = ("_system_config", "node_name", "redis_max_memory")


class Node:
    """A node that a `Cluster` has started."""

    def __init__(self, info: NodeInfo) -> None:
        self.info = info
        self.node_id = self.unique_id = info.node_id
        self.address = self.gcs_address = info.head.address
        self.folder = launch.folder_of(info)

    def pid_of(self, role: str) -> int:
        """Of `supervisor`, `raylet`, `gcs`, `aggregator` or `relay`, as it is now."""
        now = layout.read_json(self.folder.node(self.node_id) / "node.json", NodeInfo) or self.info
        return next(process.pid for process in now.processes if process.role == role)


class Cluster:
    """The first node added is the head. Nodes end with this process, if `shutdown` has not ended them."""

    def __init__(
        self,
        initialize_head: bool = False,
        connect: bool = False,
        head_node_args: Mapping[str, Any] | None = None,
        shutdown_at_exit: bool = True,
    ) -> None:
        if connect and not initialize_head:
            raise RuntimeError("connect=True needs initialize_head=True")
        self.head_node: Node | None = None
        self.worker_nodes: set[Node] = set()
        self._pid = os.getpid()
        if shutdown_at_exit:
            atexit.register(self.shutdown)
        if initialize_head:
            self.add_node(**(head_node_args or {}))
        if connect:
            self.connect()

    @property
    def address(self) -> str | None:
        return self.head_node.address if self.head_node else None

    gcs_address = address

    def connect(self, namespace: str | None = None) -> None:
        lifecycle.init(self.address, namespace=namespace, ignore_reinit_error=True)

    def add_node(self, wait: bool = True, **options: Any) -> Node:
        """Takes `num_cpus` (1 by default), `num_gpus`, `resources`, `labels`, `object_store_memory`, `memory`..."""
        chosen: dict[str, Any] = {
            "num_cpus": 1,
            "num_gpus": 0,
            "object_store_memory": _STORE_BYTES,
            **options,
        }
        chosen = {name: value for name, value in chosen.items() if value is not None and name not in _IGNORED}
        for name in {"memory", "object_store_memory"} & chosen.keys():
            chosen[name] = int(chosen[name])
        node = Node(launch.start_node(NodeOptions(address=self.address, parent_pid=os.getpid(), **chosen)))
        if self.head_node is None:
            self.head_node = node
        else:
            self.worker_nodes.add(node)
        return node

    def remove_node(self, node: Node, allow_graceful: bool = True) -> None:
        """Stop a node now, without a drain; or with `allow_graceful=False`, kill its raylet."""
        if not allow_graceful and node.info.is_running():
            with contextlib.suppress(StopIteration, ProcessLookupError):
                os.kill(node.pid_of("raylet"), signal.SIGKILL)
        launch.stop_node(node.info, node.folder)
        self.worker_nodes.discard(node)
        if node is self.head_node:
            self.head_node = None

    def list_all_nodes(self) -> list[Node]:
        return [*filter(None, [self.head_node]), *self.worker_nodes]

    def wait_for_nodes(self, timeout: float = 30) -> None:
        """Until the connected driver sees exactly this cluster's nodes alive. Unconnected, they already are."""
        deadline = time.monotonic() + timeout
        wanted = {node.node_id for node in self.list_all_nodes() if node.info.is_running()}
        while lifecycle.is_initialized() and {node["NodeID"] for node in nodes() if node["Alive"]} != wanted:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"the cluster did not have exactly its {len(wanted)} nodes within {timeout:g} s"
                )
            time.sleep(0.05)

    def shutdown(self) -> None:
        if os.getpid() != self._pid:
            return
        if current.session is not None and current.session.head.address == self.address:
            lifecycle.shutdown()
        for node in self.worker_nodes:
            launch.signal_node(node.info, signal.SIGINT)
        for node in reversed(self.list_all_nodes()):
            self.remove_node(node)
        atexit.unregister(self.shutdown)

"""Connections to the other nodes' raylets."""

from obsray.runtime.objects.bulk import Download
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.wire.connection import Connection
from obsray.wire.endpoint import BULK, Endpoint


class OtherRaylets:
    """Connections to each other live node, opened when they are needed. Only the raylet's loop touches it."""

    def __init__(self, node_id: str, endpoint: Endpoint, nodes: ClusterResourceManager) -> None:
        self.node_id = node_id
        self._endpoint = endpoint
        self._nodes = nodes
        self._links: dict[str, Connection] = {}
        self._downloads: dict[str, Download] = {}

    def others(self) -> list[str]:
        return [node_id for node_id in self._nodes.live if node_id != self.node_id]

    def link(self, node_id: str) -> Connection | None:
        if node_id not in self._nodes.live:
            return None
        link = self._links.get(node_id)
        if link is None or link.closed:
            link = self._links[node_id] = self._endpoint.connect(self._nodes.live[node_id].address)
        return link

    def download(self, node_id: str) -> Download | None:
        if node_id not in self._nodes.live:
            return None
        download = self._downloads.get(node_id)
        if download is None or download.closed:
            connection = self._endpoint.connect(self._nodes.live[node_id].address, BULK)
            download = self._downloads[node_id] = Download(connection)
        return download

    def is_dead(self, node_id: str) -> bool:
        return node_id in self._nodes.dead

    def forget(self, node_id: str) -> None:
        self._downloads.pop(node_id, None)
        self._links.pop(node_id, None)
        self._endpoint.disconnect_node(node_id)

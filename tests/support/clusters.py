"""Tools for tests with several nodes."""

import obsray
from obsray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from obsray.wire.gcs_client import GcsClient
from obsray.wire.messages.control import DrainNode
from tests.support.runtime import events


def here():
    return obsray.get_runtime_context().get_node_id()


def on(node, soft=False):
    return NodeAffinitySchedulingStrategy(node.node_id, soft=soft)


def drain(node, deadline=None, reason=""):
    with GcsClient(node.address, node.folder.token(), 60) as gcs:
        gcs.call(DrainNode(node.node_id, reason, deadline))


def life_of(node):
    names = ("node.alive", "node.draining", "node.dead")
    return [event for event in events("node.*") if event.entity_id == node.node_id and event.name in names]

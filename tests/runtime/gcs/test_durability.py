from obsray.runtime.gcs.actor_records import Life
from obsray.runtime.gcs.durability import Durability
from obsray.runtime.gcs.groups import Group
from obsray.wire.messages.base import Demand, JobConfig, NodeView
from obsray.wire.messages.control import ActorSpec, GroupSpec


def synced(durability, *saved, nodes=1):
    for value in saved:
        durability.saved(value)
    return durability.must_sync(nodes)


def actor(name, detached):
    return ActorSpec(name, "Class", JobConfig("job", "space", "node"), "a@b@c", Demand({}), detached=detached)


def group(detached):
    return Group(GroupSpec("group", "job", [], detached=detached), [], [], 0)


def test_only_what_would_end_with_the_power_goes_unsynced():
    durability = Durability()
    assert not synced(durability, actor("passing", False), Life("passing"), group(False))
    assert synced(durability, Life("passing", "ALIVE"), nodes=2), "another node outlives the head's power"
    assert not synced(durability, Life("passing", "DEAD"), Life("passing", "DEAD"))
    for lasting in (actor("kept", True), Life("kept", "DEAD"), group(True), NodeView("node", {}, {})):
        assert synced(durability, lasting)
        assert not synced(durability)

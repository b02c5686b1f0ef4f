"""Many nodes want one object. The stores are real, and each node can send one object in a round."""

import math
import os

import pytest

from obsray.runtime.objects.lending import INLINE_BYTES
from obsray.runtime.objects.service import StoreService
from obsray.runtime.objects.store import Copy
from obsray.wire.messages import objects
from tests.simulation.full_world import FullNode, FullWorld
from tests.simulation.world import NODE_TIMEOUT

NAME, SIZE, ROUND = "0" * 40, INLINE_BYTES + 1000, 0.5


class Download:
    """The bytes are read when they arrive, as the kernel's are."""

    def __init__(self, reader, sender):
        self._reader, self._sender = reader, sender

    def read(self, wanted, arena_fd, extent, done):
        reader, sender, world = self._reader, self._sender, self._reader.world

        def arrive():
            if not sender.running and sender.node_id in reader.core.nodes.live and sender.falls_silent:
                reader.later(0.5, arrive)
                return
            lent = sender.objects.lender.extent_of(wanted.loan) if sender.running else None
            if lent is not None:
                data = os.pread(sender.arena_fd, wanted.end - wanted.start, lent.offset + wanted.start)
                os.pwrite(arena_fd, data, extent.offset + wanted.start)
                sender.sent += 1
            done(lent is not None, None)

        sender.busy_until = max(sender.busy_until, world.time) + ROUND * (wanted.end - wanted.start) / SIZE
        reader.later(sender.busy_until - world.time, arrive)


class Node(FullNode):
    busy_until = sent = 0
    falls_silent = False

    def __init__(self, world, *args):
        super().__init__(world, *args)
        self._peers.download = lambda node_id: (
            Download(self, world.nodes[node_id]) if node_id in self.core.nodes.live else None
        )


class Reader:
    closed = True


class Broadcast(FullWorld):
    """The head only owns the object. The first other node makes it, and all the rest ask for it at once."""

    def __init__(self, seed, readers):
        super().__init__(seed, faulty=False)
        self.head, self.maker, *self.readers = (self.add_node({"CPU": 1}) for _ in range(readers + 2))
        self.run(1)
        self.content, self.got, self.began = self.rng.randbytes(SIZE), {}, self.time
        store = self.maker.objects.store

        def write(extent):
            os.pwrite(self.maker.arena_fd, self.content, extent.offset)
            store.seal("writer", extent.handle)

        store.create("writer", Copy(NAME, SIZE, "owner@node0@host:1", None, None), write)
        for node in self.readers:
            self.read_at(node)

    def make_node(self, *args):
        return Node(self, *args)

    def read_at(self, node):
        def opened(answer):
            (extent,) = answer.extents
            assert extent is None or os.pread(node.arena_fd, extent.size, extent.offset) == self.content
            self.got[node] = extent and (self.time - self.began) / ROUND

        node.objects.ask(Reader(), None, objects.OpenObjects([(NAME, self.maker.node_id)]), opened)

    def holders(self):
        return [node for node in self.nodes.values() if node.running and NAME in node.objects.store.copies]

    def free(self):
        self.head.objects.tell(None, objects.FreeObjects([(NAME, self.maker.node_id)]))

    def assert_nothing_is_left(self):
        self.run(4 * NODE_TIMEOUT)
        assert not any(node.objects.store.allocator.used for node in self.nodes.values() if node.running)


@pytest.fixture
def broadcast(monkeypatch):
    monkeypatch.setattr(StoreService, "_record", lambda *_: None)
    made = []
    yield lambda *args: made.append(Broadcast(*args)) or made[-1]
    made[0].close()


@pytest.mark.parametrize("readers", [1, 7, 63])
def test_the_copies_double_with_each_round(broadcast, readers):
    world, rounds = broadcast(0, readers), math.log2(readers + 1)
    world.run(ROUND * (rounds + 0.5))
    assert len(world.holders()) == readers + 1
    assert world.maker.sent == rounds
    world.free()
    world.assert_nothing_is_left()


@pytest.mark.parametrize("seed", range(10))
def test_it_reaches_every_node_though_senders_and_readers_die(broadcast, seed):
    world = broadcast(seed, 31)
    rng = world.rng
    world.run(ROUND * 2.2)
    for _ in range(4):
        holders = world.holders()
        victim = world.maker if seed % 2 and world.maker.running else rng.choice(holders[1:] or holders)
        if len(holders) > 1:
            victim.falls_silent = rng.random() < 0.5
            victim.exit()
        if (reader := rng.choice(world.readers)) not in holders:
            reader.exit()
        world.network.break_one()
        world.run(ROUND * rng.random())
    world.run(3 * NODE_TIMEOUT)
    living = [node for node in world.readers if node.running]
    assert all(world.got.get(node) for node in living)
    assert max(node.sent for node in world.nodes.values()) <= 10
    world.free()
    world.assert_nothing_is_left()


@pytest.mark.parametrize("seed", range(10))
def test_an_object_that_is_freed_midway_is_read_whole_or_not_at_all(broadcast, seed):
    world = broadcast(seed, 12)
    world.run(ROUND * world.rng.choice([0.002, 1.005, 3]) * world.rng.uniform(0.99, 1.01) ** seed)
    if dropped := world.holders()[1:2]:  # As a store that needs the room does.
        dropped[0].objects.store.free(NAME)
    world.free()
    world.assert_nothing_is_left()
    assert len(world.got) == 12 and None in world.got.values()


def test_a_reader_that_stalls_holds_up_the_others_only_for_a_while(broadcast):
    world = broadcast(0, 7)
    world.run(ROUND / 2)
    (stalled,) = (node for node in world.readers if node.objects.store.allocator.used)
    stalled.running = False
    world.run(NODE_TIMEOUT - 2)
    assert stalled.node_id in world.gcs.nodes.views.live
    assert len(world.holders()) == 7

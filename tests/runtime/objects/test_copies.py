"""Three stores whose messages keep their order on each connection, and no order between connections."""

import collections
import contextlib
import random
from types import SimpleNamespace

import pytest

from obsray.runtime.objects.service import StoreService
from obsray.runtime.objects.store import Copy
from obsray.wire.loop import Loop
from obsray.wire.messages import objects

CAPACITY = 4096
NODES = ("a", "b", "c")


class Network:
    def __init__(self, rng):
        self.rng, self.services = rng, {}
        self._wires = collections.defaultdict(collections.deque)

    def peers(self, here):
        return SimpleNamespace(
            node_id=here,
            others=lambda: [node for node in NODES if node != here],
            link=lambda there: SimpleNamespace(ask=lambda *asked: self._ask(here, there, *asked)),
        )

    def deliver(self, most):
        for _ in range(most):
            if busy := [wire for wire in self._wires.values() if wire]:
                self.rng.choice(busy).popleft()()

    def _ask(self, here, there, request, on_answer):
        def answer(message):
            self._wires[here, there, "answers"].append(lambda: on_answer(message))

        self._wires[here, there, "requests"].append(
            lambda: self.services[there].ask(Raylet(), None, request, answer)
        )


@pytest.fixture
def network(tmp_path, monkeypatch):
    monkeypatch.setattr(StoreService, "_record", lambda *_: None)
    network = Network(random.Random(0))
    with contextlib.closing(Loop()) as loop, contextlib.ExitStack() as stack:
        for node in NODES:
            file = stack.enter_context(open(tmp_path / node, "w+b"))
            file.truncate(CAPACITY)
            arena = SimpleNamespace(fd=file.fileno())
            network.services[node] = StoreService(loop, arena, CAPACITY, network.peers(node))
        yield network


class Raylet:
    closed = False


class Reader:
    """It leaves as soon as it has its answer."""

    closed = True


def test_no_copy_outlives_its_object_whatever_overtakes_what(network):
    rng, maker = network.rng, network.services["a"]
    for number in range(1000):
        name, answers, readers = f"{number:040x}", [], rng.choices(NODES, k=rng.randint(0, 2))
        maker.store.create(
            "writer",
            Copy(name, 100, "owner", None, None),
            lambda it: maker.store.seal("writer", it.handle),
        )
        for node in readers:
            network.services[node].ask(Reader(), None, objects.OpenObjects([(name, "a")]), answers.append)
            network.deliver(rng.randint(0, 2))
        if rng.random() < 0.5:
            maker.hand_over([rng.choice("bc")])
        network.deliver(rng.randint(0, 4))
        network.services[rng.choice(NODES)].tell(None, objects.FreeObjects([(name, "a")]))
        network.deliver(100)
        assert len(answers) == len(readers), number
        used = {node: service.store.allocator.used for node, service in network.services.items()}
        assert used == dict.fromkeys(NODES, 0), number

"""Connections between simulated processes. Messages are really encoded, and keep their order.

Between nodes they are delayed, held up while a node is cut off, and lost when a connection breaks.
"""

import collections

from obsray.wire import messages
from obsray.wire.endpoint import node_of
from obsray.wire.messages.base import Answer, Ask
from obsray.wire.requests import Requests, answer_to, ignore


class Network:
    def __init__(self, world):
        self.world = world
        self.listeners = {}
        self.ends = {}
        """The open ends of each process, by its address."""

    def listen(self, address, accept):
        self.listeners[address] = accept
        self.ends[address] = {}

    def connect(self, here, there, kind=0):
        near = End(self, here, there)
        if there in self.listeners:
            near.far = End(self, there, here)
            near.far.far = near
            self.listeners[there](near.far, kind)
            near.far.peer = ""
        else:
            self.world.later(0.01, lambda: near.close("ECONNREFUSED"))
        return near

    def end_process(self, address, with_its_machine=False):
        """A process's last words reach its peers. A machine's may not, and its peers may never notice."""
        del self.listeners[address]
        for end in list(self.ends.pop(address)):
            end.on_close, end.requests = ignore, Requests(ignore)
            if with_its_machine and end.far is not None:
                end.far.inbound.clear()
                if self.world.rng.random() < 0.5:
                    end.far = None
            end.close()

    def disconnect_node(self, here, node_id):
        for end in list(self.ends.get(here, ())):
            if node_of(end.there) == node_id:
                end.close("its node died")

    def break_one(self):
        """Whatever is on its way is lost."""
        remote = [end for ends in self.ends.values() for end in ends if end.is_remote and end.far]
        if remote:
            end = self.world.rng.choice(remote)
            end.far.inbound.clear()
            end.close("ECONNRESET")


class End:
    refused = False
    backlog = 0

    def __init__(self, network, here, there):
        self.here, self.there, self.peer = here, there, there
        self.is_remote = node_of(here) != node_of(there)
        self.closed, self.error, self.far = False, None, None
        self.on_message = self.on_ask = self.on_close = ignore
        self.inbound = collections.deque()
        self.requests = Requests(self.send)
        self._network, self._world = network, network.world
        self._clear_at = 0.0
        network.ends[here][self] = None

    def send(self, message):
        if not self.closed and self.far is not None:
            self.far.expect(messages.encode(message))

    post = send

    def flush(self):
        pass

    def ask(self, message, on_answer=ignore):
        if self.closed:
            self._world.later(0, lambda: on_answer(None))
        else:
            self.requests.ask(message, on_answer)

    def read_pending(self):
        """Within a node, all that was sent is in the reader's socket already."""
        while self.inbound and not self.is_remote and not self.closed:
            self._receive(self.inbound.popleft())

    def close(self, error=None):
        if not self.closed:
            self.closed, self.error = True, error
            self.inbound.clear()
            self._network.ends.get(self.here, {}).pop(self, None)
            if self.far is not None:
                self.far.expect(None)
            self._world.later(0, self._closed)

    def expect(self, data):
        world = self._world
        slow = world.faulty and world.rng.random() < (0.05 if self.is_remote else 0.01)
        delay = world.rng.uniform(0, 0.4) if slow else world.rng.uniform(0.0001, 0.002)
        self._clear_at = max(self._clear_at, world.time + delay)
        if not self.closed:
            self.inbound.append(data)
            world.later(self._clear_at - world.time, self._arrive)

    def _arrive(self):
        nodes = self._world.nodes
        if not self.inbound:
            return
        if self.is_remote and (nodes[node_of(self.here)].cut_off or nodes[node_of(self.there)].cut_off):
            self._world.later(0.5, self._arrive)
        else:
            self._receive(self.inbound.popleft())

    def _receive(self, data):
        if data is None:
            self.close()
        elif isinstance(message := messages.decode(data), Answer):
            self.requests.answered(message.number, messages.decode(message.body))
        elif isinstance(message, Ask):
            number = message.number
            self.on_ask(messages.decode(message.body), lambda answer: self.send(answer_to(number, answer)))
        else:
            self.on_message(message)

    def _closed(self):
        self.on_close()
        self.requests.fail_all()
        self.on_message = self.on_ask = self.on_close = ignore

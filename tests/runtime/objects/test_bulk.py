"""Two stores with real arenas and sockets, on one loop that the test steps: a transfer gives a whole object or none."""

import contextlib
import os
import random
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from obsray.runtime.objects import bulk
from obsray.runtime.objects.arena import Arena
from obsray.runtime.objects.service import StoreService
from obsray.runtime.objects.store import Copy
from obsray.runtime.objects.transfer import RANGE_BYTES
from obsray.runtime.raylet.other_raylets import OtherRaylets
from obsray.runtime.scheduling.resource_manager import ClusterResourceManager
from obsray.wire.endpoint import BULK, Endpoint
from obsray.wire.loop import Loop
from obsray.wire.messages import objects
from obsray.wire.messages.base import NodeView
from tests.clusters.test_security import certify

SIZE = 3 * RANGE_BYTES + 12345
CONTENT = random.Random(0).randbytes(SIZE)
NAME, OTHER = "0" * 40, "1" * 40


class Node:
    def __init__(self, pair, name, capacity, folder):
        self.pair, self.accepted = pair, {}
        self.endpoint = Endpoint(pair.loop, "token", f"{name}{os.getpid()}", name)
        self.endpoint.listen("127.0.0.1", self._accept)
        pair.nodes.update(NodeView(name, {}, {}, address=self.endpoint.address))
        self.arena = Arena(pair.loop, capacity, folder, folder / name)
        self.service = StoreService(
            pair.loop, self.arena, capacity, OtherRaylets(name, self.endpoint, pair.nodes)
        )
        self.store = self.service.store

    def _accept(self, connection, channel):
        self.accepted[channel] = connection
        if channel == BULK:
            bulk.Upload(self.pair.loop, connection, self.service.lender)
        else:
            connection.on_ask = lambda *asked: self.service.ask(connection, None, *asked)
            connection.on_message = lambda message: self.service.tell(connection, message)
            connection.on_close = lambda: self.store.drop_client(connection)

    def put(self, name, content):
        made = []
        self.store.create("writer", Copy(name, len(content), "owner@a@h:1", None, None), made.append)
        self.pair.run_until(lambda: made)
        bulk.write_into(self.arena.fd, made[0], 0, content)
        self.store.seal("writer", made[0].handle)

    def get(self, name):
        """Returns a function that waits for the bytes."""
        got = []

        def opened(answer):
            (extent,) = answer.extents
            with bulk.opened(self.arena.fd, extent) if extent else contextlib.nullcontext() as fd:
                got.append(extent and os.pread(fd, extent.size, extent.offset))

        reader = type("Reader", (), {"closed": True})()
        self.service.ask(reader, None, objects.OpenObjects([(name, "a")]), opened)
        return lambda: self.pair.run_until(lambda: got)[0]

    def has_written(self, offset):
        return os.pread(self.arena.fd, 64, offset) == CONTENT[offset : offset + 64]


class Pair:
    def __init__(self, folder, room_at_reader):
        self.loop, self.nodes = Loop(), ClusterResourceManager()
        self.loop.on_error = lambda: pytest.fail("a handler raised")
        self.loop.every(0.05, int)
        self.sender, self.reader = (
            Node(self, "a", SIZE + 4096, folder),
            Node(self, "b", room_at_reader, folder),
        )
        self.sender.put(NAME, CONTENT)

    def run_until(self, condition):
        deadline = time.monotonic() + 60
        while not (value := condition()):
            assert time.monotonic() < deadline
            self.loop.step()
        return value

    def begin(self):
        result = self.reader.get(NAME)
        self.run_until(lambda: self.reader.has_written(0))
        assert not self.reader.has_written(SIZE - 64)
        return result


@pytest.fixture(params=["plain", "tls"])
def pair(request, tmp_path, monkeypatch):
    monkeypatch.setattr(StoreService, "_record", lambda *_: None)
    for variable, path in certify(tmp_path / "tls").items() if request.param == "tls" else ():
        monkeypatch.setenv(variable, path)
    made = SimpleNamespace()
    yield lambda room=2 * SIZE: vars(made).setdefault("pair", Pair(tmp_path, room))
    for node in (made.pair.sender, made.pair.reader):
        node.endpoint.close()
        node.arena._threads.shutdown()
        node.arena._file.close()
    made.pair.loop.close()


def test_without_tls_python_sees_none_of_the_bytes(pair, monkeypatch, request):
    pair, copied, write_at, pread = pair(), [], bulk.write_at, os.pread
    monkeypatch.setattr(bulk, "write_at", lambda *args: (copied.append(len(args[2])), write_at(*args)))
    monkeypatch.setattr(os, "pread", lambda *args: (copied.append(args[1]), pread(*args))[1])
    assert pair.reader.get(NAME)() == CONTENT
    by_the_transfer = sum(copied) - SIZE
    assert by_the_transfer == 2 * SIZE if "tls]" in request.node.name else by_the_transfer < 1000


@pytest.mark.parametrize("channel", [0, BULK])
def test_one_that_is_cut_is_made_again(pair, channel):
    pair = pair()
    result = pair.begin()
    with socket.socket(fileno=os.dup(pair.sender.accepted[channel].fd)) as cut:
        cut.shutdown(socket.SHUT_RDWR)
    assert result() == CONTENT
    assert pair.reader.store.allocator.used < SIZE + 64


def test_one_that_is_freed_midway_leaves_nothing(pair):
    pair = pair()
    result = pair.begin()
    pair.sender.service.tell(None, objects.FreeObjects([(NAME, "a")]))
    pair.sender.put(OTHER, bytes(SIZE))
    assert result() is None
    pair.run_until(lambda: not pair.sender.store.allocator.used and not pair.reader.store.allocator.used)


def test_bytes_that_arrive_after_their_loan_has_ended_are_not_believed(pair):
    """All of them are in the socket when the sender lets go, and it then gives their pages to another object."""
    pair = pair()
    sender, reader, size = pair.sender, pair.reader, 300 << 10
    assert reader.get(NAME)() == CONTENT
    sender.service.tell(None, objects.FreeObjects([(NAME, "a")]))
    sender.put(OTHER, CONTENT[:size])
    pair.run_until(lambda: not reader.store.copies)
    upload, control = sender.accepted[BULK], sender.accepted[0]

    def asked(wanted, serve=upload.on_message):
        serve(wanted)
        control.close()
        sender.store.drop_client(control)
        sender.store.free(OTHER)
        os.pwrite(sender.arena.fd, bytes(size), 0)

    upload.on_message = asked
    assert reader.get(OTHER)() is None


def test_one_that_is_on_its_way_is_not_moved_and_one_on_disk_is_sent_from_there(pair):
    pair = pair()
    result = pair.begin()
    pair.sender.put(OTHER, CONTENT[::-1])
    assert pair.sender.store.copies[OTHER].offset is None
    other = pair.reader.get(OTHER)
    assert (result(), other()) == (CONTENT, CONTENT[::-1])


def test_a_spilled_object_goes_from_disk_to_disk_and_a_short_file_gives_none(pair):
    pair = pair(room=4096)
    pair.sender.put(OTHER, bytes(SIZE))
    assert pair.reader.get(NAME)() == CONTENT
    pair.reader.store.free(NAME)
    os.truncate(pair.sender.store.copies[NAME].path, SIZE // 2)
    assert pair.reader.get(NAME)() is None
    assert pair.reader.get(OTHER)() == bytes(SIZE)


def test_one_that_cannot_be_written_does_not_disturb_the_next(pair, tmp_path):
    pair = pair(room=RANGE_BYTES)
    Path(tmp_path / "b").touch()  # It is to be the folder for objects that do not fit.
    pair.sender.put(OTHER, CONTENT[: 1 << 20])
    too_large, small = pair.reader.get(NAME), pair.reader.get(OTHER)
    assert (too_large(), small()) == (None, CONTENT[: 1 << 20])


def test_one_that_stalls_ends_when_its_sender_is_declared_dead(pair):
    pair = pair()
    result = pair.begin()
    for connection in pair.sender.accepted.values():
        pair.loop.unwatch(connection.fd)
    pair.sender.accepted[BULK].when_sent = lambda then: None
    pair.nodes.update(NodeView("a", {}, {}, state="DEAD"))
    pair.reader.service._peers.forget("a")
    assert result() is None
    assert not pair.reader.store.allocator.used

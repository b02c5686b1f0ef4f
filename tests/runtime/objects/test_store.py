"""The allocator and the store's decisions, on an arena and a disk that are only bytes in this process."""

import itertools

import pytest
from hypothesis import given, strategies as st

from obsray.runtime.objects.allocator import Allocator
from obsray.runtime.objects.store import Copy, ObjectStore

CAPACITY = 1024


@given(st.lists(st.one_of(st.integers(0, 600), st.integers(-8, -1))))
def test_ranges_never_overlap_and_all_come_back(steps):
    allocator, held = Allocator(CAPACITY * 2), []
    for step in steps:
        if step < 0 and held:
            allocator.free(*held.pop(step % len(held)))
        elif step >= 0 and (start := allocator.allocate(step)) is not None:
            held.append((start, step))
        ranges = [*sorted(held), (allocator.top, 0)]
        assert all(start + max(size, 1) <= after for (start, size), (after, _) in itertools.pairwise(ranges))
    for each in held:
        allocator.free(*each)
    assert (allocator.used, allocator.allocate(CAPACITY * 2)) == (0, 0)


class Node:
    """Disk work finishes only when `work` is called."""

    def __init__(self):
        self.arena, self.files, self.jobs = bytearray(CAPACITY), {}, []
        self.disk_is_full = False
        self._paths = itertools.count()
        self.store = ObjectStore(CAPACITY, self, lambda *_: None)

    def new_path(self):
        return f"file{next(self._paths)}"

    def spill(self, offset, size, path, done):
        def job():
            if not self.disk_is_full:
                self.files[path] = bytes(self.arena[offset : offset + size])
            done("no space" if self.disk_is_full else None)

        self.jobs.append(job)

    def restore(self, path, offset, size, done):
        def job():
            self.arena[offset : offset + size] = self.files[path]
            done(None)

        self.jobs.append(job)

    def delete(self, path):
        self.files.pop(path, None)

    def work(self):
        while self.jobs:
            self.jobs.pop(0)()

    def create(self, client, name, size):
        given = []
        self.store.create(client, Copy(name, size, "owner@node@h:1", None, None), given.append)
        self.work()
        return given[0]

    def write(self, extent, byte):
        if extent.path:
            self.files[extent.path] = bytes([byte]) * extent.size
        else:
            self.arena[extent.offset : extent.offset + extent.size] = bytes([byte]) * extent.size

    def put(self, name, size, byte):
        self.write(extent := self.create("writer", name, size), byte)
        self.store.seal("writer", extent.handle)

    def open(self, name):
        given = []
        self.store.open("reader", name, given.append)
        self.work()
        return given[0]

    def read(self, extent):
        return set(self.files[extent.path] if extent.path else self.arena[extent.offset :][: extent.size])

    def assert_empty(self):
        self.work()
        assert (self.store.allocator.used, self.store.spilled_bytes, self.files) == (0, 0, {})


@pytest.mark.parametrize("size", [100, 2 * CAPACITY])
@pytest.mark.parametrize("freed_before", ["write", "seal", "open", "read", "release"])
def test_an_object_freed_at_any_step_is_whole_or_absent(freed_before, size):
    def step(name):
        if name == freed_before:
            node.store.free("x")
            node.put("next", size, 9)
            node.store.free("next")

    node = Node()
    extent = node.create("writer", "x", size)
    step("write")
    node.write(extent, 7)
    step("seal")
    node.store.seal("writer", extent.handle)
    step("open")
    opened = node.open("x")
    assert (opened is None) == (freed_before in ("write", "seal", "open"))
    if opened:
        step("read")
        assert node.read(opened) == {7}
        step("release")
        node.store.close("reader", [opened.handle])
    node.assert_empty()


@pytest.mark.parametrize("first", ["dies", "wakes"])
def test_a_stalled_writer_neither_holds_up_nor_replaces_the_next(first):
    node = Node()
    stalled = node.create("first", "x", 600)
    node.put("x", 600, 2)
    assert node.read(node.open("x")) == {2}
    if first == "wakes":
        node.write(stalled, 1)
        node.store.seal("first", stalled.handle)
    node.store.drop_client("first")
    assert node.read(node.open("x")) == {2}
    node.store.free("x")
    node.store.drop_client("reader")
    node.assert_empty()


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["put", "put", "open", "close", "free", "disk"]),
            st.integers(0, 5),
            st.integers(1, 700),
        ),
        max_size=60,
    )
)
def test_open_objects_keep_their_bytes_through_spills_frees_and_a_full_disk(steps):
    node, live, opened = Node(), {}, []
    for serial, (action, number, size) in enumerate(steps):
        name = f"o{number}"
        if action == "put" and name not in live:
            node.put(name, size, live.setdefault(name, serial))
        elif action == "open":
            extent = node.open(name)
            assert (extent is not None) == (name in live)
            opened += [(extent, live[name])] if extent else []
        elif action == "close" and opened:
            node.store.close("reader", [opened.pop(number % len(opened))[0].handle])
        elif action == "free":
            node.store.free(name)
            live.pop(name, None)
        elif action == "disk":
            node.disk_is_full = not node.disk_is_full
        assert all(node.read(extent) == {byte} for extent, byte in opened)
    node.store.drop_client("reader")
    node.store.owner_gone(worker_id="owner")
    node.assert_empty()

"""Tensors between actors by gloo and shm: what arrives, what is freed, and what is refused."""

import os
import random

import numpy as np
import pytest

import obsray
from obsray.exceptions import RayTaskError
from obsray.experimental import collective, set_target_for_ref
from tests.api.tensors.support import Async, Plain, grouped, made, total
from tests.support.leaks import is_gone
from tests.support.metrics import Scrape
from tests.support.programs import run_cli
from tests.support.runtime import events, stored_objects
from tests.support.waiting import wait_until

import torch  # isort: skip

both = pytest.mark.parametrize("transport", ["gloo", "shm"])


@pytest.fixture(scope="module")
def three(runtime):
    return grouped(Plain.remote(), Plain.options(max_concurrency=4).remote(), Async.remote())


@pytest.fixture
def actors(three):
    yield three
    wait_until(lambda: not stored_objects())


def varied():
    twice = torch.arange(6.0)
    return {
        "large": torch.arange(360_000.0).view(600, 600).t(),
        "kinds": [torch.ones(3, dtype=kind) for kind in (torch.bfloat16, torch.bool, torch.complex64)],
        "odd": (torch.tensor(7), torch.empty(0, 4), torch.arange(10)[::3], torch.ones(1).expand(3)),
        "twice": [twice, twice],
        "layer": torch.nn.LayerNorm(2).state_dict(keep_vars=True),
        "graph": torch.ones(2, requires_grad=True) * 2,
        "sparse": torch.eye(3).to_sparse(),
    }


def check_varied(value):
    torch.testing.assert_close(value, varied(), rtol=0, atol=0)
    assert value["twice"][0] is value["twice"][1]
    assert type(value["layer"]["weight"]) is torch.nn.Parameter
    assert value["graph"].requires_grad
    value["large"].add_(1)


@both
def test_every_kind_of_tensor_reaches_every_kind_of_actor_and_skips_the_store(actors, transport):
    plain, threaded, asynchronous = actors
    for source, readers in ((plain, [threaded, threaded, asynchronous]), (asynchronous, [plain])):
        ref = made(source, transport, varied)
        obsray.get([reader.use.remote(check_varied, ref) for reader in readers])
    assert all(event.attributes.get("transport") for event in events("object.created")[-2:])
    check_varied(obsray.get(ref, _use_object_store=True))


@both
def test_every_way_of_passing_a_reference(actors, transport):
    source, reader, asynchronous = actors
    ref = made(source, transport, torch.ones, 5)
    before = Scrape().total("obsray_tensor_transferred_bytes_total", transport=transport) or 0
    assert obsray.get(reader.use.remote(total, ref, ref, named=ref)) == 15
    assert Scrape().total("obsray_tensor_transferred_bytes_total", transport=transport) == before + 20
    assert obsray.get(source.is_last.remote(ref))
    assert obsray.get(reader.use.remote(lambda refs: total(*obsray.get(refs)), [ref])) == 5
    assert obsray.get(asynchronous.awaited.remote(total, [ref, ref])) == [5, 5]
    assert obsray.get(made(source, transport, lambda: {"no tensors": 1})) == {"no tensors": 1}

    inner = obsray.put("inner")
    nested = made(source, transport, lambda refs: (torch.ones(2), refs, bytes(200_000)), [inner])
    del inner
    assert obsray.get(reader.use.remote(lambda v: (total(v[0]), obsray.get(v[1])), nested)) == (2, ["inner"])


@both
def test_tensors_arrive_in_the_targets_given(actors, transport):
    def receive(refs, size):
        target = torch.zeros(size)
        set_target_for_ref(refs[0], [target])
        return obsray.get(refs[0]) is target, total(target)

    source, reader, _ = actors
    ref = made(source, transport, torch.ones, 5)
    assert obsray.get(reader.use.remote(receive, [ref], 5)) == (True, 5)
    with pytest.raises(ValueError, match="shapes and dtypes"):
        obsray.get(reader.use.remote(receive, [ref], 4))


def test_shm_carries_arrays_to_tasks_and_the_driver_and_a_reader_keeps_what_it_read(actors):
    source = actors[0]
    dates = np.array([["2020-01-01", "2021-01-01"]], "datetime64[D]").T
    arrays = [dates, np.array(3.0), np.zeros(2, [("a", "i4"), ("b", "U2")]), np.array([None])]
    for got, sent in zip(obsray.get(source.shared.remote(arrays)), arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
    assert obsray.get(obsray.remote(total).remote(obsray.put(np.ones(4), _tensor_transport="shm"))) == 4

    kept = []
    for number in range(4):  # Each is freed before the next is made, so its memory is up for reuse.
        kept.append(obsray.get(made(source, "shm", np.full, 1 << 18, number)))
        obsray.get(source.await_free.remote(30))
    assert [set(array) for array in kept] == [{0}, {1}, {2}, {3}]


def test_held_tensors_are_listed_and_explained_until_the_last_reference_goes(actors):
    source = actors[0]
    ref = made(source, "gloo", torch.ones, 250)
    with pytest.raises(TimeoutError, match="still held"):
        obsray.get(source.await_free.remote(0.05))
    assert "1000 bytes of tensors, held for gloo" in run_cli("list", "objects").stdout
    assert "holds for gloo" in obsray.why(ref.hex()).summary
    assert Scrape().total("obsray_tensor_held_bytes", transport="gloo") == 1000
    del ref
    obsray.get(source.await_free.remote(30))


@pytest.mark.parametrize("by_a_task", [False, True])
def test_a_result_keeps_its_source_alive_and_then_lets_it_go(runtime, by_a_task):
    source, bystander = Plain.remote(), Plain.remote()
    pid, other_pid = obsray.get([each.use.remote(os.getpid) for each in (source, bystander)])
    if by_a_task:
        (ref,) = obsray.get(obsray.remote(lambda actor: [made(actor, "shm", np.ones, 9)]).remote(source))
    else:
        ref = made(source, "shm", np.ones, 9)
    obsray.wait([ref])
    del source, bystander
    wait_until(lambda: is_gone(other_pid))
    assert obsray.get(obsray.remote(lambda ones: ones.sum()).remote(ref)) == 9 and not is_gone(pid)
    del ref
    wait_until(lambda: is_gone(pid))


def test_a_thousand_transfers_with_errors_and_dropped_references_leave_nothing_held(actors):
    def fail(*_):
        raise KeyError("mine")

    rng, expected = random.Random(0), []
    before = Scrape().total("obsray_tensor_transfers_total", outcome="ok") or 0
    transfers = 0
    while transfers < 1000:
        source, reader = rng.sample(actors, 2)
        transport, size, fate = rng.choice(["gloo", "shm"]), rng.choice([1, 1000, 300_000]), rng.random()
        ref = made(source, transport, fail if fate < 0.1 else torch.ones, size)
        if fate < 0.9:
            result = reader.use.remote(fail if 0.1 <= fate < 0.2 else total, ref)
            expected.append((result, size if fate >= 0.2 else None))
            transfers += fate >= 0.1
    del ref
    for result, size in expected:
        if size is None:
            with pytest.raises(KeyError, match="mine"):
                obsray.get(result)
        else:
            assert obsray.get(result) == size
    assert Scrape().total("obsray_tensor_transfers_total", outcome="ok") == before + 1000
    wait_until(lambda: obsray.get([actor.held.remote() for actor in actors]) == [0, 0, 0])
    assert not Scrape().total("obsray_tensor_held_bytes")


def test_misuse_is_a_value_error(actors):
    source, reader, _ = actors
    outsider, ref = Plain.remote(), made(source, "gloo", torch.ones, 1)
    for text, misuse in {
        "no tensor transport named 'pigeon'": lambda: made(source, "pigeon", torch.ones, 1),
        "in no GLOO group": lambda: made(outsider, "gloo", torch.ones, 1),
        "not in one GLOO group": lambda: obsray.get(outsider.use.remote(total, ref)),
        "_use_object_store=True": lambda: obsray.get(ref),
        "one-sided": lambda: obsray.put(torch.ones(1), _tensor_transport="gloo"),
        "one value": lambda: source.shared.options(num_returns=2).remote(1),
        "not an option": lambda: obsray.remote(tensor_transport="shm")(total),
        r"on one of \['cuda'\]": lambda: obsray.get(made(source, "cuda_ipc", torch.ones, 1)),
        "already in the GLOO group": lambda: grouped(source, outsider),
        "must differ": lambda: grouped(outsider, outsider),
        "'gloo' or 'nccl'": lambda: grouped(outsider, backend="mpi"),
    }.items():
        with pytest.raises(ValueError, match=text) as caught:
            misuse()
        assert not isinstance(caught.value, RayTaskError) or isinstance(caught.value.cause, ValueError)
    assert obsray.get(reader.use.remote(total, ref)) == 1
    ref = caught = None


def test_groups_are_found_and_destroyed(actors):
    pair = [Plain.remote(), Plain.remote()]
    group = collective.create_collective_group(pair, "gloo", name="pair")
    assert collective.get_collective_groups(pair[:1], "gloo") == [group]
    assert (group.get_rank(pair[1]), group.get_rank(actors[0])) == (1, -1)
    collective.destroy_collective_group("pair")
    assert collective.get_collective_groups(pair) == []
    collective.create_collective_group(pair, "gloo", name="pair")

"""Frames and the handshake, on bytes that are cut, damaged or a stranger's."""

import struct

import pytest
from hypothesis import given, strategies as st

from obsray.wire.auth import AuthError, Handshake
from obsray.wire.frames import FrameError, FrameReader, frame
from obsray.wire.messages.base import Refused
from tests.wire import fuzz


@given(st.lists(st.text(max_size=300), max_size=5), st.integers(1, 400), st.integers(0, 400))
def test_a_stream_in_any_pieces_gives_its_whole_messages(texts, step, cut):
    frames = [frame(Refused(text)) for text in texts]
    data = b"".join(frames)
    data = data[: max(0, len(data) - cut)]
    reader = FrameReader(2000)
    found = [each for start in range(0, len(data), step) for each in reader.feed(data[start : start + step])]
    whole = sum(len(b"".join(frames[: count + 1])) <= len(data) for count in range(len(frames)))
    assert found == [Refused(text) for text in texts[:whole]]


def test_a_frame_over_the_limit_is_refused_on_its_length_alone():
    with pytest.raises(FrameError, match="OBSRAY_MAX_FRAME"):
        FrameReader(100).feed(struct.pack("<I", 101))


@pytest.mark.parametrize("target", fuzz.TARGETS)
@given(st.integers(0, 99), st.integers(0, 2000), st.binary(min_size=1, max_size=4))
def test_damaged_bytes_break_no_reader(target, seed, offset, damage):
    seeds = fuzz.seeds(target)
    data = seeds[seed % len(seeds)]
    offset %= len(data)
    fuzz.TARGETS[target](data[:offset] + damage + data[offset + len(damage) :])


def test_awkward_inputs_stay_harmless():
    for path in fuzz.AWKWARD.iterdir():
        fuzz.TARGETS[path.name.partition("-")[0]](path.read_bytes())


def converse(client, server):
    data = sent = client.opening()
    for end in (server, client, server):
        data = b"".join(end.feed(bytes([byte])) for byte in data)
        sent += data
    return sent


def test_both_ends_prove_the_token_without_sending_it():
    client, server = Handshake("secret", "worker", 2), Handshake("secret", "worker")
    assert b"secret" not in converse(client, server)
    assert (client.done, server.done, server.channel) == (True, True, 2)


@pytest.mark.parametrize("other", [("guess", "worker"), ("secret", "another worker")])
def test_another_token_or_process_is_refused(other):
    server = Handshake("secret", "worker")
    with pytest.raises(AuthError):
        converse(Handshake(*other, 0), server)
    assert not server.done


def test_a_recorded_proof_opens_no_second_connection():
    client, first, second = Handshake("secret", "w", 0), Handshake("secret", "w"), Handshake("secret", "w")
    proof = client.feed(first.feed(client.opening()))
    with pytest.raises(AuthError):
        second.feed(client.opening() + proof)

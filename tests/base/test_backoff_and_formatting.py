import pytest

from obsray.base import formatting
from obsray.base.backoff import Backoff


def test_a_wait_doubles_up_to_its_limit_however_many_the_failures():
    backoff = Backoff(0.5, 3.0)
    assert [backoff.delay(failures) for failures in (0, 1, 2, 3, 4, 10**9)] == [0.5, 0.5, 1, 2, 3, 3]


def test_chance_only_shortens_a_wait():
    backoff = Backoff(1.0, 8.0, jitter=0.25)
    assert [backoff.delay(9, chance) for chance in (0, 0.5, 1)] == [8, 7, 6]


@pytest.mark.parametrize(
    ("seconds", "text"), [(-1, "0 s"), (0.00002, "20 µs"), (0.25, "250 ms"), (42, "42 s"), (600, "10 min")]
)
def test_durations(seconds, text):
    assert formatting.seconds(seconds) == formatting.duration(seconds * 1e9) == text


def test_sizes():
    assert list(map(formatting.size, (5, 1536, 300 << 20, 1 << 41))) == [
        "5 B",
        "1.5 KiB",
        "300 MiB",
        "2.0 TiB",
    ]

"""Looking at coroutines that the program is still using."""

import gc
import subprocess
import sys
import types

import pytest

from obsray.telemetry.profiling import capture

# Python 3.11 takes some values of a call's inline counter for an `await`, so the same call is made many times.
LOOKS_AT_ITSELF = """
import contextlib, functools
from obsray.telemetry.profiling import capture

{define} busy():
    look = functools.partial(capture.awaiting, running)
    for _ in range(5000):
        with contextlib.suppress(AttributeError):
            look()
    print("survived")
    {end}

running = busy()
with contextlib.suppress(StopIteration):
    {step}.send(None)
"""


@pytest.mark.parametrize(
    ("define", "end", "step"),
    [
        ("async def", "return", "running"),
        ("def", "yield", "running"),
        ("async def", "yield", "anext(running)"),
    ],
)
def test_a_look_at_a_running_coroutine_does_not_crash_the_process(define, end, step):
    program = LOOKS_AT_ITSELF.format(define=define, end=end, step=step)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "survived\n"), done.stderr


def test_a_suspended_coroutine_is_followed_through_generators_until_it_ends():
    @types.coroutine
    def pause():
        yield

    async def items():
        yield await pause()

    async def reader():
        async for _ in items():
            pass

    coroutine = reader()
    coroutine.send(None)
    assert [frame[0] for frame in capture.awaiting(coroutine)[0]] == ["pause", "items", "reader"]
    with pytest.raises(StopIteration):
        coroutine.send(None)
    with pytest.raises(AttributeError):
        capture.awaiting(coroutine)
    assert gc.isenabled()

"""`breakpoint()`, post-mortems and `obsray debug`, on one cluster."""

import asyncio
import socket
import sys

import pytest

import obsray
from obsray.explain.evidence import Evidence
from obsray.wire import debugging
from obsray.wire.endpoint import split_host
from tests.support.programs import cli_json, run_cli
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("runtime")


def stops():
    return Evidence(obsray.events.open_history()).breakpoints()


def stop_of(label):
    return wait_until(lambda: [each for each in stops() if (each.label, each.state) == (label, "WAITING")])[0]


def connect(stop, token):
    host, port = split_host(stop.attributes["address"])
    return debugging.authenticated(socket.create_connection((host, port)), token, stop.entity_id, host)


def converse(label, *lines):
    """Type these, and return what came back until the task hung up."""
    with connect(stop_of(label), obsray.events.open_history().folder.token()) as sock:
        sock.sendall("".join(f"{line}\n" for line in lines).encode())
        return sock.makefile().read()


def test_a_task_waits_says_so_and_goes_on_with_what_was_typed():
    @obsray.remote
    def total(rows):
        factor = 2
        breakpoint()
        return sum(rows) * factor

    ref = total.remote([1, 2])
    stop = stop_of("total")
    assert stop.attributes["address"].startswith("127.0.0.1:")
    answer = obsray.why(ref)
    assert answer.reason == "BREAKPOINT" and f"obsray debug {stop.entity_id[:8]}" in answer.advice
    assert [problem.root.label for problem in obsray.why().problems if problem.reason == "BREAKPOINT"] == [
        "total"
    ]
    with pytest.raises(ValueError):
        connect(stop, "not the token")
    (row,) = cli_json("debug")
    assert (row["label"], row["task_id"], row["state"]) == ("total", answer.entity_id, "WAITING")
    left = run_cli("debug", "total", input="p rows\nprint('\\x1b[2J')\n")
    assert "[1, 2]" in left.stdout and "\x1b" not in left.stdout and "still waits" in left.stderr
    assert "executor.py" not in converse("total", "where", "!factor = 10", "c")
    assert obsray.get(ref) == 30
    assert stops() == []


def test_stepping_ends_with_the_call_in_an_async_actor_and_in_a_task():
    @obsray.remote
    class Counter:
        async def add(self, amount):
            breakpoint()
            await asyncio.sleep(0)
            return amount + 1

    @obsray.remote
    def step():
        breakpoint()
        return 1

    counter = Counter.remote()
    refs = [counter.add.remote(4), step.remote()]
    assert "40" in converse("Counter.add", "p amount * 10", "c")
    assert "--Return--" in converse("step", "n", "n")
    assert obsray.get(refs) == [5, 1]
    assert obsray.get(counter.__ray_call__.remote(lambda _: sys.gettrace())) is None


def test_a_post_mortem_is_held_on_request_and_the_task_then_fails():
    @obsray.remote
    def divide(by):
        return 1 / by

    with pytest.raises(ZeroDivisionError):
        obsray.get(divide.remote(0))
    ref = divide.options(runtime_env={"env_vars": {"OBSRAY_POST_MORTEM": "1"}}).remote(0)
    stop_of("divide")
    assert "post-mortem: it raised ZeroDivisionError" in obsray.why(ref).summary
    assert "by is 0" in converse("divide", "p f'by is {by}'", "q")
    with pytest.raises(ZeroDivisionError):
        obsray.get(ref)


def test_a_waiting_task_can_be_cancelled_and_a_dead_one_is_not_listed():
    def hang():
        obsray.util.pdb.set_trace()
        return 1

    gentle, forced = (obsray.remote(hang).options(name=name).remote() for name in ("gentle", "forced"))
    stop_of("gentle"), stop_of("forced")
    obsray.cancel(gentle)
    obsray.cancel(forced, force=True)
    with pytest.raises(obsray.exceptions.TaskCancelledError):
        obsray.get(gentle)
    wait_until(lambda: not stops())


def test_pythonbreakpoint_turns_it_off():
    off = {"env_vars": {"PYTHONBREAKPOINT": "0"}}
    assert obsray.get(obsray.remote(lambda: breakpoint() or 1).options(runtime_env=off).remote()) == 1


def test_after_the_end_why_still_says_where_it_waited():
    ref = obsray.remote(lambda: breakpoint() or 1).options(name="forgotten").remote()
    stop_of("forgotten")
    obsray.shutdown()
    assert obsray.why(ref).root.reason == "BREAKPOINT"
    assert [each.root.label for each in obsray.why().problems if each.reason == "BREAKPOINT"] == ["forgotten"]

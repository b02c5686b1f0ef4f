"""One party that stops, or runs out of something, must not stop the others or strand a call."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys

import pytest

import obsray
from obsray import exceptions
from obsray.wire.loop import INTERNAL_ERROR
from tests.support.programs import run_script, start_script
from tests.support.runtime import Gate, events
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", autouse=True)
def runtime(module_home):
    with obsray.init(num_cpus=2) as context:
        yield context


class Pages:
    def page(self, gate, number):
        gate.wait()
        return number, bytes(90_000)

    def stream(self, gate, count):
        gate.wait()
        for number in range(count):
            yield number, bytes(90_000)

    def keep(self, box):
        self.box = box

    def open_box(self):
        return obsray.get(self.box[0])

    def ping(self):
        return "pong"


class AsyncPages(Pages):
    async def idle(self):
        await asyncio.sleep(0)


KINDS = {
    "serial": lambda: obsray.remote(Pages),
    "threaded": lambda: obsray.remote(max_concurrency=2)(Pages),
    "async": lambda: obsray.remote(AsyncPages),
}


@obsray.remote
class Reader:
    def ask(self, server, gate, streamed):
        if streamed:
            self.refs = server.stream.remote(gate, 20)
        else:
            self.refs = [server.page.remote(gate, number) for number in range(20)]
        return os.getpid()

    def numbers(self):
        return [obsray.get(ref)[0] for ref in self.refs]


@pytest.mark.parametrize("streamed", [False, True], ids=["replies", "items"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_paused_caller_holds_up_no_other_and_loses_nothing(tmp_path, kind, streamed):
    gate, server, reader = Gate(tmp_path), KINDS[kind]().remote(), Reader.remote()
    pid = obsray.get(reader.ask.remote(server, gate, streamed))
    gate.reached()
    os.kill(pid, signal.SIGSTOP)
    try:
        gate.open()
        for _ in range(30):
            assert obsray.get(server.ping.remote(), timeout=60) == "pong"
    finally:
        os.kill(pid, signal.SIGCONT)
    assert obsray.get(reader.numbers.remote()) == list(range(20))


@pytest.mark.parametrize("kind", KINDS)
def test_a_busy_owner_holds_up_no_actor_that_is_given_its_reference(tmp_path, kind):
    fifo, gate = str(tmp_path / "fifo"), Gate(tmp_path)
    os.mkfifo(fifo)

    @obsray.remote
    class Owner:
        def make(self):
            return [obsray.put(5)]

        def hold_the_gil(self):
            gate.arrive()
            ctypes.PyDLL(None).open(fifo.encode(), os.O_RDONLY)

    class Built(Pages):
        def __init__(self, box):
            self.box = box

    owner, server = Owner.remote(), KINDS[kind]().remote()
    box = obsray.get(owner.make.remote())
    busy = owner.hold_the_gil.remote()
    gate.reached()
    try:
        built = obsray.remote(Built).remote(box)
        obsray.get(server.keep.remote(box), timeout=60)
        assert obsray.get([server.ping.remote(), built.ping.remote()], timeout=60) == ["pong", "pong"]
        del box
    finally:
        os.close(os.open(fifo, os.O_WRONLY))
    obsray.get(busy)
    assert obsray.get([server.open_box.remote(), built.open_box.remote()]) == [5, 5]


def test_a_call_that_is_retried_does_not_wait_behind_one_that_needs_its_result(tmp_path):
    gate = Gate(tmp_path)

    @obsray.remote
    class Flaky:
        @obsray.method(max_task_retries=1, retry_exceptions=True)
        def make(self):
            gate.wait()
            return 1 / (len(gate.arrivals()) - 1)

        def use(self, value):
            return value

    actor = Flaky.remote()
    used = actor.use.remote(actor.make.remote())
    gate.open()
    assert obsray.get(used, timeout=60) == 1


def test_a_wait_for_a_paused_owner_names_it():
    owner = KINDS["serial"]().remote()
    make = lambda _: ([obsray.put(1)], os.getpid(), obsray.get_runtime_context().get_worker_id()[:8])  # noqa: E731
    box, pid, name = obsray.get(owner.__ray_call__.remote(make))
    os.kill(pid, signal.SIGSTOP)
    try:
        refs = [
            obsray.remote(lambda value: value).remote(box[0]),
            obsray.remote(lambda box: obsray.get(box[0])).remote(box),
        ]
        wait_until(lambda: all(f"process {name} owns" in obsray.why(ref).summary for ref in refs))
        with pytest.raises(exceptions.GetTimeoutError, match=f"its owner, process {name}"):
            obsray.get(box[0], timeout=0.1)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert obsray.get(refs) == [1, 1]


def test_a_driver_whose_output_nobody_reads_goes_on_and_exits(runtime, tmp_path):
    script = f"""
        import select, sys, time, obsray

        obsray.init({runtime["address"]!r})
        obsray.get(obsray.remote(lambda: [print("x" * 100) for _ in range(3000)]).remote())
        while select.select([], [sys.stdout], [], 0)[1]:
            time.sleep(0.01)
        assert obsray.get(obsray.remote(lambda: 1).remote(), timeout=60) == 1
    """
    with start_script(script, tmp_path, stderr=subprocess.PIPE) as driver:
        assert driver.wait(120) == 0
        assert "lines were not shown" in driver.stderr.read()


def test_workers_output_reaches_the_driver_without_its_escape_codes(runtime, tmp_path):
    script = f"""
        import obsray

        obsray.init({runtime["address"]!r})
        obsray.get(obsray.remote(name="\\x1b[2J")(lambda: print("\\x1b]0;title\\x07\\tend")).remote())
    """
    shown = run_script(script, tmp_path).stdout
    assert "\x1b" not in shown and "\\x1b]0;title\\x07\tend" in shown


def test_a_driver_goes_past_the_soft_limit_of_descriptors_and_is_told_of_the_hard_one(runtime, tmp_path):
    script = f"""
        import os, resource, obsray

        resource.setrlimit(resource.RLIMIT_NOFILE, (50, 300))
        obsray.init({runtime["address"]!r})
        actor, task = obsray.remote(type("Far", (), {{}})).remote(), obsray.remote(lambda: 1)
        files = obsray.get(obsray.put([]))
        try:
            while True:
                files.append(os.dup(0))
        except OSError:
            assert len(files) > 200
        # Another thread may have had a file open just now, and closing it must make no room.
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 300))
        for call in (actor.__ray_ready__.remote, task.remote):
            try:
                obsray.get(call(), timeout=60)
            except obsray.exceptions.RayError as error:
                print(error)
        resource.setrlimit(resource.RLIMIT_NOFILE, (300, 300))
        for fd in files:
            os.close(fd)
        assert obsray.get([actor.__ray_ready__.remote(), task.remote()], timeout=60) == [True, 1]
    """
    lines = run_script(script, tmp_path).stdout.splitlines()
    assert len(lines) == 2 and all("ulimit -Hn" in line for line in lines)


def test_an_actor_with_no_descriptor_left_turns_a_new_caller_away_with_the_cause():
    @obsray.remote
    class Hoarder:
        def hoard(self):
            import resource

            resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
            self.files = []
            with pytest.raises(OSError):
                while True:
                    self.files.append(os.dup(0))

    @obsray.remote(num_cpus=0)
    class Caller:
        def call(self):
            self.hoarder = obsray.get_actor("hoarder")
            obsray.get(self.hoarder.__ray_ready__.remote())

    hoarder = Hoarder.options(name="hoarder").remote()
    obsray.get(hoarder.hoard.remote())
    callers = []
    with pytest.raises(exceptions.ActorUnavailableError, match="hard limit"):
        # Another of its threads may have closed a file since. A caller that gets that place keeps it.
        while len(callers) < 10:
            callers.append(Caller.remote())
            obsray.get(callers[-1].call.remote(), timeout=60)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_in_a_workers_own_code_ends_the_worker(kind):
    def sabotage(_):
        sys.modules["obsray.base.current"].session.executor.replies.reply = lambda *_: 1 / 0

    actor = KINDS[kind]().remote()
    with pytest.raises(exceptions.ActorDiedError, match=f"code {INTERNAL_ERROR}"):
        obsray.get(actor.__ray_call__.remote(sabotage), timeout=60)


def test_a_fault_in_a_handler_fails_the_request_that_it_served():
    def sabotage(_):
        sys.modules["obsray.base.current"].session.owner.references.serve = lambda *_: 1 / 0
        return [obsray.put(1)]

    actor = KINDS["serial"]().remote()
    with pytest.raises(exceptions.ObjectLostError, match="ZeroDivisionError"):
        obsray.get(obsray.get(actor.__ray_call__.remote(sabotage))[0], timeout=60)


def test_a_fault_in_a_drivers_own_code_ends_its_session_and_its_job(runtime, tmp_path):
    script = f"""
        import obsray
        from obsray.base import current

        obsray.init({runtime["address"]!r})
        current.session.owner.tasks.finish = lambda *_: 1 / 0
        obsray.get(obsray.remote(lambda: 1).remote())
    """
    done = run_script(script, tmp_path, check=False)
    assert "RaySystemError: obsray had an internal error" in done.stderr
    wait_until(lambda: [each for each in events("job.failed") if "ZeroDivisionError" in each.message])

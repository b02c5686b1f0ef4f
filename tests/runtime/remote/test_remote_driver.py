"""What only a remote driver has: joining, breaks in its connection, and its end. `test_core_api` covers the API."""

import contextlib
import ctypes
import errno
import os
import pickle
import signal
import socket
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import obsray
from obsray import exceptions
from obsray.base import current, versions
from obsray.cluster_utils import Cluster
from obsray.job_config import JobConfig
from obsray.runtime.remote.link import is_direct
from obsray.wire import head_port
from obsray.wire.endpoint import split_host
from obsray.wire.frames import frame
from obsray.wire.messages.control import Blob
from obsray.wire.messages.remote import Route
from tests.clusters.test_security import certify
from tests.support.clusters import on
from tests.support.metrics import Scrape
from tests.support.ports import free_port
from tests.support.programs import cli_json, run_cli, run_script
from tests.support.relay import Relay
from tests.support.runtime import Gate, events, stored_objects
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def shared(module_home):
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2})
    yield cluster
    cluster.shutdown()


@pytest.fixture
def relay(shared, tmp_path, monkeypatch):
    """This process is the laptop: it has the token, an empty home and one port."""
    monkeypatch.setenv("OBSRAY_TOKEN", shared.head_node.folder.token())
    monkeypatch.setenv("OBSRAY_HOME", str(tmp_path / "laptop"))
    with contextlib.closing(Relay(shared.address)) as made:
        made.url = f"ray://{made.address}"
        yield made
        made.set("open")
        obsray.shutdown()
    assert not (tmp_path / "laptop").exists()


@obsray.remote
class Tally:
    def __init__(self):
        self.seen = []

    def add(self, number):
        self.seen.append(number)
        return number

    def all(self):
        return self.seen


def job_id():
    return obsray.get_runtime_context().get_job_id()


def on_the_head(shared, name, job):
    return list(obsray.events.query(cluster=shared.head_node.folder.history, name=name, job=job))


def proxies(shared):
    everyone = psutil.Process(shared.head_node.info.supervisor_pid).children(recursive=True)
    with contextlib.suppress(psutil.NoSuchProcess):
        return [each for each in everyone if each.name() == "obsray-proxy"]


def test_it_starts_no_process_and_listens_on_no_port(relay, shared, monkeypatch):
    def footprint():
        listening = [
            each.laddr for each in psutil.Process().net_connections("all") if each.status == "LISTEN"
        ]
        return set(psutil.Process().children()), listening

    before = footprint()
    monkeypatch.setenv("OBSRAY_ADDRESS", f"ray://127.0.0.1:{free_port()},{relay.address}")
    assert obsray.init()["address"] == relay.url
    assert obsray.get(obsray.remote(abs).remote(-1)) == 1
    assert footprint() == before
    obsray.shutdown()
    wait_until(lambda: proxies(shared) == [])


def test_its_job_has_its_user_files_output_events_and_traces(relay, shared, tmp_path, monkeypatch, capfd):
    from opentelemetry import trace

    (tmp_path / "project").mkdir()
    (tmp_path / "project/words.txt").write_text("from the laptop")
    monkeypatch.setenv("OBSRAY_USER", "ada")
    config = JobConfig(
        priority=3, max_resources={"CPU": 1}, runtime_env={"working_dir": str(tmp_path / "project")}
    )
    obsray.init(relay.url, job_config=config)
    job = job_id()

    @obsray.remote
    def read():
        print("reading")
        with open("words.txt") as file:
            return file.read(), os.getcwd()

    with trace.get_tracer("test").start_as_current_span("outer") as span:
        words, folder = obsray.get(ref := read.remote())
    assert words == "from the laptop" and folder != str(tmp_path / "project")
    print("said on the laptop")
    obsray.events.emit("model.promoted", version=7)
    (event,) = events("user.model.promoted", job=job)
    assert (event.attributes["version"], event.source) == (7, "driver")
    named = obsray.events.record("user.named", None)
    assert events("user.named", job=job)[0].id == named
    assert events("task.finished", job=job)[0].trace_id == f"{span.get_span_context().trace_id:032x}"
    assert obsray.why(ref).state == "FINISHED"
    (started,) = events("job.running", job=job)
    wanted = {"user": "ada", "priority": 3, "remote_host": socket.gethostname(), "pid": os.getpid()}
    assert wanted.items() <= started.attributes.items()
    obsray.shutdown()

    assert "reading" in capfd.readouterr().out
    assert cli_json("why", job, "--address", relay.url)[0]["state"] == "SUCCEEDED"
    assert "said on the laptop" in run_cli("logs", "--for", job, env={"OBSRAY_ADDRESS": relay.url}).stdout
    (audit,) = cli_json("audit", "--address", relay.url)
    assert not audit["lost"] and not audit["unsealed"]


def test_an_uncaught_exception_fails_its_job(relay, shared, tmp_path):
    source = (
        f"import obsray\nobsray.init({relay.url!r})\nprint(obsray.get_runtime_context().get_job_id())\n1 / 0"
    )
    job = run_script(source, tmp_path, check=False).stdout.strip()
    assert "ZeroDivisionError" in on_the_head(shared, "job.failed", job)[0].message


def test_values_of_many_pieces_go_both_ways_and_are_freed(relay):
    obsray.init(relay.url)
    arrays = [np.arange(size) for size in (3000, 50_000, 131_072, 3_000_000)]
    refs = [obsray.put(array) for array in arrays]
    doubled = [obsray.remote(lambda array: array * 2).remote(ref) for ref in refs]
    for array, same, twice in zip(arrays, obsray.get(refs), obsray.get(doubled), strict=True):
        assert (same == array).all() and (twice == array * 2).all()
    assert len(stored_objects()) == 6
    del refs, doubled
    wait_until(lambda: not stored_objects())


def test_a_value_too_large_for_the_laptop_fails_only_that_get(relay, monkeypatch):
    def no_memory(*_):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    obsray.init(relay.url)
    ref = obsray.remote(lambda: bytes(3_000_000)).remote()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no room for a value"):
        patch.setattr("obsray.runtime.remote.objects.mmap", SimpleNamespace(mmap=no_memory, MAP_PRIVATE=0))
        obsray.get(ref)
    assert obsray.get(ref) == bytes(3_000_000)


def test_a_lost_value_is_made_again_or_is_an_error(relay, shared, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("OBSRAY_HOME", str(shared.head_node.folder.history.parent))
        node = shared.add_node(num_cpus=0)
    obsray.init(relay.url)
    make = obsray.remote(num_cpus=0, scheduling_strategy=on(node, soft=True))(lambda: np.arange(400_000))
    again, never = make.remote(), make.options(max_retries=0).remote()
    obsray.wait([again, never], num_returns=2)
    shared.remove_node(node, allow_graceful=False)
    assert (obsray.get(again) == np.arange(400_000)).all()
    with pytest.raises(exceptions.ObjectLostError):
        obsray.get(never)


def test_tensors_come_through_the_store(relay):
    obsray.init(relay.url)
    ref = Tally.remote().add.options(tensor_transport="shm").remote(np.arange(100_000))
    for _ in range(20):  # Only the reference keeps the actor alive.
        assert (obsray.get(ref) == np.arange(100_000)).all()
    with pytest.raises(ValueError, match="remote driver"):
        obsray.put(np.ones(3), _tensor_transport="shm")


@pytest.mark.parametrize("mode", ["closed", "silent"])
def test_a_broken_connection_is_resumed_with_nothing_run_twice_or_lost(relay, shared, tmp_path, mode, capfd):
    obsray.init(relay.url)
    job, gate, tally = job_id(), Gate(tmp_path), Tally.remote()

    def count():
        yield 0
        gate.wait()
        print("while you were away")
        yield from (1, 2)

    stream = obsray.remote(count).remote()
    gate.reached()
    calls = [tally.add.remote(number) for number in range(500)]
    relay.set(mode)
    gate.open()
    calls += [tally.add.remote(number) for number in range(500, 1000)]
    large = obsray.put(np.ones(100_000))
    obsray.events.emit("while.away")
    wait_until(lambda: on_the_head(shared, "job.disconnected", job))
    answer = obsray.why(job, cluster=shared.head_node.folder.history)
    assert (answer.state, answer.reason) == ("RUNNING", "DRIVER_DISCONNECTED")
    wait_until(lambda: not current.session.link.is_up)
    with pytest.raises(exceptions.GetTimeoutError, match="is being resumed"):
        obsray.get(calls[-1], timeout=0.01)

    relay.set("open")
    assert obsray.get(calls) == obsray.get(tally.all.remote()) == list(range(1000))
    assert [obsray.get(item) for item in stream] == [0, 1, 2] and len(gate.arrivals()) == 1
    assert obsray.get(obsray.remote(np.sum).remote(large)) == 100_000
    assert len(events("user.while.away", job=job)) == 1 and events("job.reconnected", job=job)
    assert not obsray.why(job).reason
    obsray.shutdown()
    assert capfd.readouterr().out.count("while you were away") == 1


def test_calls_and_values_survive_break_after_break(relay):
    obsray.init(relay.url)
    tally, array, done = Tally.remote(), np.arange(400_000), threading.Event()
    answered = threading.Event()

    def flap():
        """Less often while no call gets through, since a busy machine takes longer to connect."""
        pause = 0.05
        while not done.wait(pause):
            relay.set("closed")
            relay.set("open")
            pause = 0.05 if answered.is_set() else pause * 1.2
            answered.clear()

    (flapping := threading.Thread(target=flap)).start()
    try:
        for number in range(10):
            assert (obsray.get(obsray.put(array + number)) == array + number).all()
            for each in range(number * 20, number * 20 + 20):
                assert obsray.get(tally.add.remote(each)) == each
                answered.set()
    finally:
        done.set()
        flapping.join()
    assert obsray.get(tally.all.remote()) == list(range(200))


@pytest.mark.parametrize("mode", ["closed", "silent"])
def test_a_driver_that_stays_away_loses_its_job_and_all_that_it_held(
    relay, shared, tmp_path, monkeypatch, mode
):
    monkeypatch.setenv("OBSRAY_RECONNECT_TIMEOUT", "3s")
    obsray.init(relay.url)
    job, gate = job_id(), Gate(tmp_path)
    actor, stored = Tally.options(num_cpus=1).remote(), obsray.put(bytes(2_000_000))
    obsray.get(actor.all.remote())
    running = obsray.remote(Gate.wait).remote(gate)
    gate.reached()
    relay.set(mode)
    (failed,) = wait_until(lambda: on_the_head(shared, "job.failed", job))
    assert failed.reason == "DRIVER_DIED" and "OBSRAY_RECONNECT_TIMEOUT" in failed.message
    assert "lost its remote driver" in obsray.why(job, cluster=shared.head_node.folder.history).summary
    if mode == "closed":
        relay.set("open")
    with pytest.raises(
        exceptions.ConnectionLostError, match="job has ended" if mode == "closed" else "nothing was"
    ):
        obsray.get(running)
    with pytest.raises(ConnectionError):
        obsray.get(stored)
    obsray.shutdown()

    relay.set("open")
    obsray.init(relay.url)
    wait_until(lambda: obsray.available_resources().get("CPU") == 2 and not stored_objects())
    wait_until(lambda: len(proxies(shared) or ()) == 1)


def test_a_driver_that_holds_the_gil_keeps_its_job(relay, shared, monkeypatch):
    monkeypatch.setenv("OBSRAY_RECONNECT_TIMEOUT", "3s")
    obsray.init(f"ray://{shared.address}")
    tally = Tally.remote()
    assert obsray.get(tally.add.remote(0)) == 0
    make = obsray.remote(lambda: bytes(15_000))
    filling = [make.remote() for _ in range(1000)]  # More than its socket holds.
    obsray.wait(filling)
    ctypes.PyDLL(None).sleep(7)
    assert obsray.get(filling) == [bytes(15_000)] * 1000
    assert obsray.get(tally.all.remote()) == [0] and not events("job.disconnected", job=job_id())


@pytest.mark.parametrize(
    ("source", "destination", "own", "other", "direct"),
    [
        ("127.0.0.1", "127.0.0.1", "127.0.0.1", ("127.0.0.1", 1), True),
        ("192.168.0.2", "10.0.0.5", "10.0.0.5", ("10.9.9.9", 2), True),  # NAT at the laptop
        ("10.0.0.2", "203.0.113.5", "10.0.0.5", ("10.0.0.2", 1), True),  # NAT at the head
        ("127.0.0.1", "127.0.0.1", "127.0.0.1", ("127.0.0.1", 2), False),  # ssh -L 6379:localhost:6379
        ("192.168.0.2", "203.0.113.5", "10.0.0.5", ("10.0.0.9", 2), False),  # A load balancer
    ],
)
def test_a_tunnel_does_not_answer_for_the_driver(source, destination, own, other, direct):
    assert is_direct(Route((source, 1), (destination, 6379)), (own, 6379), other) == direct


def test_metrics_count_drivers_breaks_and_bytes(relay, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("OBSRAY_HOME", os.environ["OBSRAY_HOME"] + "-head")
        own = Cluster(initialize_head=True, head_node_args={"num_cpus": 1})
    with contextlib.ExitStack() as undo:
        undo.callback(own.shutdown)
        undo.callback(obsray.shutdown)
        wire = undo.enter_context(contextlib.closing(Relay(own.address)))
        monkeypatch.setenv("OBSRAY_TOKEN", own.head_node.folder.token())
        obsray.init(f"ray://{wire.address}")

        def counts():
            scrape = Scrape()
            return (
                *(scrape.total("obsray_remote_drivers", state=it) for it in ("connected", "disconnected")),
                scrape.total("obsray_remote_reconnects_total") or 0,
                *(
                    (scrape.total("obsray_remote_object_bytes_total", direction=it) or 0) // 1000
                    for it in ("from_driver", "to_driver")
                ),
            )

        assert (
            len(obsray.get(obsray.remote(lambda data: data * 2).remote(obsray.put(bytes(3_000_000))))) == 6e6
        )
        breaks = wait_until(lambda: (now := counts())[:2] + now[3:] == (1, 0, 3000, 6000) and now)[2]
        wire.set("closed")
        wait_until(lambda: counts()[:2] == (0, 1))
        wire.set("open")
        wait_until(lambda: counts() == (1, 0, breaks + 1, 3000, 6000))
        obsray.shutdown()


def test_a_tunnel_that_leads_nowhere_is_named(relay):
    with socket.create_server(("127.0.0.1", 0)) as tunnel:
        threading.Thread(target=lambda: tunnel.accept()[0].close()).start()
        with pytest.raises(ConnectionError, match="If it is a tunnel"):
            obsray.init(f"ray://127.0.0.1:{tunnel.getsockname()[1]}")


def test_a_restart_of_the_gcs_or_the_gateway_is_not_noticed(relay, shared):
    obsray.init(relay.url)
    tally = Tally.remote()
    for number, victim in enumerate((lambda gcs: gcs, lambda gcs: gcs.children()[0])):
        gcs = shared.head_node.pid_of("gcs")
        victim(psutil.Process(gcs)).kill()
        assert obsray.get(tally.add.remote(number)) == number
        assert obsray.cluster_resources()["CPU"] == 2
        wait_until(lambda: shared.head_node.pid_of("gcs") != gcs and obsray.nodes())  # noqa: B023
    relay.set("closed")
    relay.set("open")
    assert obsray.get(tally.all.remote()) == [0, 1]


def test_the_death_of_its_proxy_is_an_error_and_no_hang(relay, shared, tmp_path):
    wait_until(lambda: proxies(shared) == [])
    obsray.init(relay.url)
    running = obsray.remote(Gate.wait).remote(Gate(tmp_path))
    proxies(shared)[0].send_signal(signal.SIGKILL)
    with pytest.raises(exceptions.ConnectionLostError, match="no proxy"):
        obsray.get(running)


def test_the_death_of_the_heads_raylet_is_an_error_and_the_next_init_works(relay, shared, tmp_path):
    obsray.init(relay.url)
    running = obsray.remote(Gate.wait).remote(Gate(tmp_path))
    os.kill(shared.head_node.pid_of("raylet"), signal.SIGKILL)
    with pytest.raises(exceptions.RayError, match="this driver has lost"):
        obsray.get(running)
    obsray.shutdown()
    obsray.init(relay.url)
    assert obsray.get(obsray.remote(abs).remote(-1)) == 1


def test_mistakes_are_named(relay, shared, monkeypatch):
    def refused(kind, words, address=relay.url, **options):
        with pytest.raises(kind, match=words):
            obsray.init(address, **options)
        assert not obsray.is_initialized()

    refused(ValueError, "cannot set num_cpus", num_cpus=1)
    refused(ValueError, "Write ray://HOST:PORT", "ray://head")
    refused(ConnectionError, "cannot reach", f"ray://127.0.0.1:{free_port()}")
    refused(
        ConnectionError,
        "does not take remote drivers",
        f"ray://{shared.head_node.info.head.aggregator_address}",
    )
    for name, other in (("PYTHON", "3.2"), ("OBSRAY", "0.0.1")):
        with monkeypatch.context() as patch:
            patch.setattr(versions, name, other)
            refused(ConnectionError, f"this process runs .*{other}.*install the same versions")
    monkeypatch.setenv("OBSRAY_TOKEN", "wrong")
    refused(exceptions.AuthenticationError, "another token")
    assert "another token" in run_cli("why", "--address", relay.url, check=False).stderr
    monkeypatch.delenv("OBSRAY_TOKEN")
    refused(exceptions.AuthenticationError, "Set OBSRAY_TOKEN")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_without_the_token_nothing_is_read_and_no_driver_is_disturbed(relay, shared, tmp_path):
    obsray.init(relay.url)
    payload = frame(Blob(pickle.dumps(Touch(tmp_path / "touched"))))
    for name in (head_port.GATEWAY, current.session.worker_id, "0" * 16):
        with socket.create_connection(split_host(shared.address), 60) as stranger:
            stranger.sendall(head_port.OPENING + name.encode() + payload)
            with contextlib.suppress(ConnectionResetError), stranger.makefile("rb") as stream:
                assert stream.read() in (b"", head_port.PLAIN)
    assert obsray.get(obsray.remote(abs).remote(-1)) == 1
    assert not (tmp_path / "touched").exists() and not events("job.disconnected", job=job_id())


def test_tls(shared, tmp_path, monkeypatch):
    def use(files):
        for variable, path in files.items():
            monkeypatch.setenv(variable, path)

    use(ours := certify(tmp_path / "ours"))
    with pytest.raises(ConnectionError, match="has no TLS"):
        obsray.init(f"ray://{shared.address}")
    cluster = Cluster(initialize_head=True)
    try:
        with contextlib.closing(Relay(cluster.address)) as relay:
            monkeypatch.setenv("OBSRAY_TOKEN", cluster.head_node.folder.token())
            with obsray.init(f"ray://{relay.address}"):
                ref = obsray.remote(np.ones).remote(400_000)
                relay.set("closed")
                relay.set("open")
                assert obsray.get(ref).sum() == 400_000 and obsray.why(ref).state == "FINISHED"
        theirs = certify(tmp_path / "theirs")
        for files in (theirs, theirs | {"OBSRAY_TLS_CA": ours["OBSRAY_TLS_CA"]}):
            use(files)
            with pytest.raises(ConnectionError, match="certificate"):
                obsray.init(f"ray://{cluster.address}")
        use(dict.fromkeys(ours, ""))
        with pytest.raises(ConnectionError, match="has TLS"):
            obsray.init(f"ray://{cluster.address}")
    finally:
        cluster.shutdown()

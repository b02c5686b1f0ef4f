"""Receivers that take only small requests, answer slowly, or were set up for Python's SDK."""

import contextlib
import json
import socket
import threading
import time
import zlib

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from obsray.aggregator.export import pacing, resource, sinks
from obsray.aggregator.export.delivery import Delivery
from obsray.base.layout import ClusterFolder
from obsray.events.exporter import Unavailable
from obsray.history import sink_progress
from obsray_exporters import otlp
from obsray_exporters.otlp.settings import destinations
from tests.aggregator.export.rows import Store, ending, event
from tests.aggregator.export.test_otlp_sender import P, certificate, send
from tests.aggregator.export.test_sinks import batch
from tests.support.otlp import Receiver, Reply, Tls
from tests.support.programs import require_module, run_cli, run_script, write_plugin

LIMIT = 40_000


def deliver(tmp_path, sink, rows, metrics=None):
    folder, store = ClusterFolder(tmp_path / "cluster"), Store()
    store.add("events", rows)
    delivery = Delivery(folder, lambda: store)
    delivery.add(sink, sink.create(), sink_progress.load(folder, sink.name), metrics)
    delivery.finish(limit=120)
    return delivery.accounts()[0]


def refuse_large(receiver, reply):
    refused = []

    def respond(request):
        if len(request.body) > LIMIT:
            refused.append(request)
            return reply

    receiver.respond = respond
    return refused


@pytest.mark.parametrize(
    ("protocol", "reply"),
    [
        ("http/protobuf", Reply(413)),
        ("http/protobuf", Reply(400, body=b"http: request body too large")),
        (
            "grpc",
            Reply(grpc.StatusCode.OUT_OF_RANGE, body=b"decoded message length too large: found 9 bytes"),
        ),
    ],
)
def test_batches_are_split_and_the_size_is_remembered(tmp_path, protocol, reply):
    with Receiver(protocol) as receiver:
        refused = refuse_large(receiver, reply)
        account = deliver(tmp_path, sinks.Sink("otlp", "merged", receiver.env()), map(ending, range(3000)))
    assert (account["delivered"], account["rejected"]) == (3000, 0)
    assert [it.attributes["obsray.cursor"] for it in receiver.events()] == list(range(1, 3001))
    assert len(receiver.spans()) == 3000
    assert 0 < len(refused) < 20 < len(receiver.requests)


def test_grpcs_own_message_limit(tmp_path):
    with Receiver("grpc", max_message=LIMIT) as receiver:
        account = deliver(tmp_path, sinks.Sink("otlp", "merged", receiver.env()), map(ending, range(1000)))
    assert account["delivered"] == len(receiver.events()) == len(receiver.spans()) == 1000


def test_a_webhook_loses_only_the_record_that_is_too_large_by_itself(tmp_path):
    rows = [event("user.x", attributes={"text": "x" * (LIMIT if n == 7 else 1)}) for n in range(1000)]
    with Receiver() as receiver:
        refuse_large(receiver, Reply(413))
        account = deliver(tmp_path, sinks.at(f"webhook+{receiver.url}"), rows)
    assert (account["delivered"], account["rejected"]) == (999, 1)
    assert sum(len(json.loads(request.body)) for request in receiver.requests) == 999


def test_one_metric_with_many_series_is_split_too(tmp_path):
    totals = ExportMetricsServiceRequest()
    points = totals.resource_metrics.add().scope_metrics.add().metrics.add(name="rows").gauge.data_points
    for number in range(2000):
        points.add(as_int=number).attributes.add(key="file").value.string_value = f"{number:050}"
    with Receiver() as receiver:
        refuse_large(receiver, Reply(413))
        deliver(tmp_path, sinks.Sink("otlp", "merged", receiver.env()), [], totals.SerializeToString)
    got = {point.as_int for metric in receiver.items("metrics") for point in metric.gauge.data_points}
    assert got == set(range(2000))


def test_a_remembered_size_grows_back():
    limit = pacing.BatchLimit()
    limit.refused(1)
    for _ in range(21 * pacing.BATCHES_BEFORE_GROWING):
        assert limit.bytes < pacing.LARGEST_BATCH
        limit.accepted()
    assert limit.bytes == pacing.LARGEST_BATCH


@contextlib.contextmanager
def dripping(opening):
    """A server that sends `opening`, and then a byte every 50 ms until its client goes."""

    def serve():
        with contextlib.suppress(OSError), server.accept()[0] as connection:
            connection.recv(1 << 20)
            connection.sendall(opening)
            while True:
                connection.sendall(b"x")
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}"
        thread.join(30)
        assert not thread.is_alive(), "the connection was left open"


@pytest.mark.parametrize(
    "opening",
    [
        b"",
        b"HTTP/1.1 200 OK\r\nX-Slow: ",
        b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\n",
    ],
    ids=["status", "header", "body", "body without a length"],
)
def test_an_answer_that_comes_a_byte_at_a_time_times_out(opening):
    with dripping(opening) as url, pytest.raises(Unavailable, match=r"no whole answer in 0\.3 s"):
        send({P + "ENDPOINT": url, P + "TIMEOUT": "300"})


def test_a_webhooks_does_too():
    with dripping(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n") as url, pytest.raises(Unavailable):
        sinks.at(f"webhook+{url}#timeout=1").create().export(batch())


@pytest.mark.parametrize(("given", "seconds"), [("10", 10), ("2.5", 2.5), ("500", 0.5), ("10000", 10)])
def test_a_small_timeout_is_in_seconds(given, seconds):
    assert destinations("otlp", {P + "ENDPOINT": "http://a", P + "TIMEOUT": given})["logs"].timeout == seconds


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_timeout_that_could_mean_seconds_grows_until_the_receiver_has_answered(tmp_path, protocol):
    with Receiver(protocol) as receiver:
        receiver.respond = lambda request: time.sleep(0.3)
        sink = sinks.Sink("otlp", "merged", receiver.env() | {P + "TIMEOUT": "120"})
        assert deliver(tmp_path, sink, [event("user.x")])["delivered"] == 1


def test_the_sdks_names_for_exporters_and_compression():
    env = {
        P + "ENDPOINT": "http://a", P + "COMPRESSION": "deflate",
        "OTEL_TRACES_EXPORTER": "console, otlp_proto_grpc", "OTEL_LOGS_EXPORTER": "otlp_proto_http",
    }  # fmt: skip
    found = destinations("otlp", env)
    assert (found["traces"].protocol, found["logs"].protocol) == ("grpc", "http/protobuf")
    with Receiver() as receiver:
        send(env | receiver.env())
    assert b"task.finished" in zlib.decompress(receiver.requests[0].body)


def test_the_sdks_credential_providers(tmp_path, monkeypatch):
    require_module("requests")
    source = """if True:
        import grpc, requests
        def session():
            made = requests.Session()
            made.auth = ("me", "pw")
            return made
        def channel():
            token = grpc.access_token_call_credentials("t0ken")
            return grpc.composite_channel_credentials(grpc.ssl_channel_credentials(AUTHORITY), token)
    """
    server = certificate(tmp_path, "server")
    points = "[opentelemetry_otlp_credential_provider]\nweb = plugin:session\nrpc = plugin:channel"
    write_plugin(tmp_path, "plugin", source.replace("AUTHORITY", repr(server[0].read_bytes())), points)
    monkeypatch.syspath_prepend(tmp_path)
    env = {
        "OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "web",
        "OTEL_PYTHON_EXPORTER_OTLP_GRPC_LOGS_CREDENTIAL_PROVIDER": "rpc",
    }
    with Receiver() as web, Receiver("grpc", tls=Tls(*server)) as rpc:
        send(env | web.env())
        send(env | rpc.env())
    assert [it.requests[0].headers["authorization"] for it in (web, rpc)] == [
        "Basic bWU6cHc=",
        "Bearer t0ken",
    ]
    with dripping(b"") as url, pytest.raises(Unavailable, match="no whole answer"):
        send(env | {P + "ENDPOINT": url, P + "TIMEOUT": "300"})
    with pytest.raises(ValueError, match="no installed package provides 'other'"):
        otlp.create("otlp", web.env() | dict.fromkeys(env, "other"))


def test_the_sdks_detectors_describe_the_head_alone():
    env = {"OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "host,process", "OTEL_RESOURCE_ATTRIBUTES": "os.type=mine"}
    head, worker = (resource.attributes("c", component, "n", env) for component in ("gcs", "worker"))
    assert (head["host.name"], head["service.name"]) == (socket.gethostname(), "obsray-gcs")
    assert "process.pid" not in head and "host.name" not in worker
    assert worker["os.type"] == "mine"


def test_a_plug_in_sink_can_use_numpy(tmp_path):
    require_module("numpy")
    source = """if True:
        from obsray.events.exporter import Exporter
        class Sink(Exporter):
            def __init__(self, url, env):
                self.path = url.removeprefix("sum://")
            def export(self, batch):
                import numpy, pyarrow
                with open(self.path, "a") as file:
                    print(numpy.sum(pyarrow.array([1, 2]).to_numpy()), file=file)
    """
    write_plugin(tmp_path, "plugin", source, "[obsray.exporters]\nsum = plugin:Sink")
    env = {"PYTHONPATH": str(tmp_path)}
    live, later = tmp_path / "live", tmp_path / "later"
    run_script(
        "import obsray; obsray.init(num_cpus=1)", tmp_path, env=env | {"OBSRAY_EXPORTERS": f"sum://{live}"}
    )
    run_cli("export", "--to", f"sum://{later}", env=env)
    assert set(live.read_text().split()) == set(later.read_text().split()) == {"3"}

"""The OTLP sender against a receiver that answers in every way that the specification describes."""

import datetime
import email.utils
import ipaddress
import json
import threading
import time

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from obsray.aggregator.export import batches
from obsray.events.exporter import Refused, TooLarge, Unavailable
from obsray_exporters import otlp
from obsray_exporters.otlp.settings import destinations
from tests.aggregator.export.rows import ending, hex_id, resources, table
from tests.support.otlp import Receiver, Reply, Tls

ROUTES = {route.name: route for route in batches.routes("merged")}
PROTOCOLS = ["http/protobuf", "grpc"]
P = "OTEL_EXPORTER_OTLP_"


def send(env, route="events", rows=None, url="otlp"):
    exporter = otlp.create(url, env)
    try:
        exporter.export(batches.RowBatch(ROUTES[route], table("events", rows or [ending(1)]), resources))
    finally:
        exporter.close()


def outcome(receiver, reply):
    receiver.respond = lambda request: reply
    with pytest.raises((Refused, Unavailable)) as caught:
        send(receiver.env())
    return caught.value


@pytest.mark.parametrize("protocol", [*PROTOCOLS, "http/json"])
def test_records_arrive_with_headers_and_gzip(protocol):
    with Receiver(protocol) as receiver:
        env = receiver.env() | {P + "HEADERS": "X-Key=a%20b%3D, tenant=t=1", P + "COMPRESSION": "gzip"}
        send(env)
        send(env, "task_spans")
    assert [record.trace_id for record in receiver.events("task.finished")] == [hex_id(1)]
    assert [span.span_id for span in receiver.spans("work")] == [hex_id(1)[16:]]
    for request in receiver.requests:
        assert (request.headers["x-key"], request.headers["tenant"]) == ("a b=", "t=1")
        assert protocol == "grpc" or request.headers["content-encoding"] == "gzip"
    if protocol == "http/json":
        (span,) = json.loads(receiver.requests[1].body)["resourceSpans"][0]["scopeSpans"][0]["spans"]
        assert (span["traceId"], span["kind"]) == (hex_id(1), 1)


def test_which_http_answers_are_retried():
    statuses = [0, 301, 302, 307, 400, 401, 403, 404, 408, 429, 500, 501, 502, 503, 504]
    with Receiver() as receiver:
        retried = [
            s for s in statuses if isinstance(outcome(receiver, Reply(s, {"Location": "/"})), Unavailable)
        ]
        assert receiver.attempts == len(statuses)
    assert retried == [0, 301, 302, 307, 429, 502, 503, 504]


def test_which_grpc_answers_are_retried():
    with Receiver("grpc") as receiver:
        codes = [code for code in grpc.StatusCode if code.name != "OK"]
        retried = {code.name for code in codes if isinstance(outcome(receiver, Reply(code)), Unavailable)}
    assert retried == {
        "CANCELLED",
        "DEADLINE_EXCEEDED",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNAVAILABLE",
        "DATA_LOSS",
    }


def test_retry_after_is_seconds_or_a_date():
    with Receiver() as receiver:

        def delay(header):
            return outcome(receiver, Reply(429, {"Retry-After": header})).retry_after

        assert delay("7") == 7
        assert 500 < delay(email.utils.formatdate(time.time() + 600, usegmt=True)) <= 600
        assert delay("Thu, 01 Jan 1970 00:00:01 GMT") == 0
        assert [delay(text) for text in ("soon", "-1", "nan", "")] == [None] * 4


def test_retry_info_makes_exhaustion_temporary():
    status = Status(code=8)
    status.details.add().Pack(RetryInfo(retry_delay=datetime.timedelta(seconds=2.5)))
    with Receiver("grpc") as receiver:
        trailers = {"grpc-status-details-bin": status.SerializeToString()}
        error = outcome(receiver, Reply(grpc.StatusCode.RESOURCE_EXHAUSTED, trailers))
    assert isinstance(error, Unavailable)
    assert error.retry_after == 2.5


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("count", [0, 1])
def test_partial_success_is_a_refusal_of_some(protocol, count):
    body = ExportLogsServiceResponse(
        partial_success={"rejected_log_records": count, "error_message": "too old"}
    )
    with Receiver(protocol) as receiver:
        error = outcome(receiver, Reply(body=body.SerializeToString()))
    assert (type(error), error.count) == (Refused, count)
    assert "too old" in str(error)


def test_a_refusal_gives_the_servers_reason():
    with Receiver() as receiver:
        assert "400: no tenant" in str(
            outcome(receiver, Reply(400, body=Status(message="no tenant").SerializeToString()))
        )
        assert "404: page not found" in str(outcome(receiver, Reply(404, body=b"page not found")))


def test_a_login_page_is_not_an_acknowledgement():
    with Receiver() as receiver:
        assert isinstance(outcome(receiver, Reply(body=b"<!DOCTYPE html><p>Sign in")), Unavailable)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_silence_and_absence_are_temporary(protocol):
    released = threading.Event()
    with Receiver(protocol) as receiver:
        receiver.respond = lambda request: released.wait(60) and None
        with pytest.raises(Unavailable):
            send(receiver.env() | {P + "TIMEOUT": "100"})
        released.set()
    with pytest.raises(Unavailable, match="refused"):
        send(receiver.env())


def test_a_request_over_4_mib_is_never_sent():
    with Receiver() as receiver, pytest.raises(TooLarge):
        send(receiver.env(), rows=[ending(n, attributes={"text": "x" * 900_000}) for n in range(5)])
    assert receiver.attempts == 0


def certificate(folder, name):
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed = builder.add_extension(names, False).sign(key, hashes.SHA256())
    paths, pem = (folder / f"{name}.crt", folder / f"{name}.key"), serialization.Encoding.PEM
    paths[0].write_bytes(signed.public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tls_with_a_client_certificate(protocol, tmp_path):
    server, client = certificate(tmp_path, "server"), certificate(tmp_path, "client")
    trust = {P + "CERTIFICATE": str(server[0])}
    identity = {P + "CLIENT_CERTIFICATE": str(client[0]), P + "CLIENT_KEY": str(client[1])}
    with Receiver(protocol, tls=Tls(*server, client_ca=client[0])) as receiver:
        for half in (trust, identity):
            with pytest.raises(Unavailable):
                send(receiver.env() | half)
        assert receiver.attempts == 0
        send(receiver.env() | trust | identity)
    assert len(receiver.events()) == 1


def urls(env):
    return {kind: destination.url.geturl() for kind, destination in destinations("otlp", env).items()}


def test_a_shared_endpoint_gets_a_path_and_a_signals_own_does_not():
    env = {P + "ENDPOINT": "http://a:1/otlp/", P + "TRACES_ENDPOINT": "http://b:2", P + "LOGS_ENDPOINT": ""}
    assert urls(env) == {
        "logs": "http://a:1/otlp/v1/logs", "traces": "http://b:2", "metrics": "http://a:1/otlp/v1/metrics",
    }  # fmt: skip
    assert urls({P + "TRACES_ENDPOINT": "http://b:2/t"}) == {"traces": "http://b:2/t"}
    assert urls(env | {"OTEL_LOGS_EXPORTER": "none", "OTEL_METRICS_EXPORTER": "prometheus"}).keys() == {
        "traces"
    }


def test_a_signals_own_variables_win():
    env = {
        P + "ENDPOINT": "http://a:1", P + "HEADERS": "k=shared", P + "TIMEOUT": "2500",
        P + "LOGS_HEADERS": "other=own", P + "LOGS_PROTOCOL": "grpc", P + "LOGS_TIMEOUT": "0",
    }  # fmt: skip
    logs, traces, _ = destinations("otlp", env).values()
    assert (logs.headers, logs.protocol, logs.timeout) == ({"other": "own"}, "grpc", None)
    assert (traces.headers, traces.protocol, traces.timeout) == ({"k": "shared"}, "http/protobuf", 2.5)


@pytest.mark.parametrize(
    ("endpoint", "insecure", "scheme"),
    [("a:1", "", "https"), ("a:1", "TRUE", "http"), ("a:1", "1", "https"), ("https://a:1", "true", "https")],
)
def test_insecure_matters_only_without_a_scheme(endpoint, insecure, scheme):
    env = {P + "ENDPOINT": endpoint, P + "PROTOCOL": "grpc", P + "INSECURE": insecure}
    assert urls(env)["logs"] == f"{scheme}://a:1"


@pytest.mark.parametrize(("scheme", "protocol"), [("otlp+http", "http/protobuf"), ("otlp+grpc", "grpc")])
def test_a_url_brings_its_own_headers_and_gets_no_others(scheme, protocol):
    with Receiver(protocol) as receiver:
        url = f"{scheme}://me:pw@127.0.0.1:{receiver.port}?headers=tenant%3Dblue"
        send({P + "HEADERS": "api-key=for-another"}, url=url)
    headers = receiver.requests[0].headers
    assert (headers["tenant"], headers["authorization"]) == ("blue", "Basic bWU6cHc=")
    assert "api-key" not in headers

"""The OTLP client against servers on loopback that give each kind of reply, and our encoders against the SDK's."""

import contextlib
import json
import os
import random
import ssl
import threading
import time
import zlib
from email.utils import formatdate
from unittest import mock

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from harness import free_port
from opentelemetry.exporter.otlp.proto.common import metrics_encoder, trace_encoder
from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics, ScopeMetrics
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Link, StatusCode, set_span_in_context
from receiver import REQUESTS, GrpcReceiver, Receiver, accept, as_json, partial_success, self_signed, server
from telemetry import Telemetry

from otel_torch._export import encode, sdk_exporters
from otel_torch._export.producer import Producer
from otel_torch._otlp import build, messages
from otel_torch._otlp.client import Client
from otel_torch._otlp.refusal import Refused
from otel_torch._schema import names
from otel_torch._settings.config import load
from otel_torch._signals.metrics import Metrics

THREE_SPANS = REQUESTS["/v1/traces"](resource_spans=[{"scope_spans": [{"spans": [{"name": "one"}] * 3}]}])


@pytest.fixture(autouse=True)
def no_proxy_of_the_developers():
    others = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with mock.patch.dict(os.environ, others, clear=True):
        yield


def client_of(url, pauses=(0, 0), unattended=False, **settings):
    environ = {f"OTEL_EXPORTER_OTLP_{name}": str(value) for name, value in {"ENDPOINT": url, **settings}.items()}
    return contextlib.closing(Client(load(environ).traces.otlp, pauses, unattended))


def export(url, **options):
    """The receipt, or the refusal."""
    with client_of(url, **options) as client:
        try:
            return client.export(THREE_SPANS)
        except Refused as refusal:
            return refusal


@pytest.mark.parametrize("status", [429, 502, 503, 504, 300, 304, 400, 401, 404, 408, 413, 500, 501])
def test_only_the_four_statuses_of_the_specification_are_tried_again(status):
    with server(lambda path, number: (status, {}, b"")) as (url, seen):
        refusal = export(url)
    assert (f"HTTP {status}" in str(refusal), len(seen)) == (True, 3 if status in (429, 502, 503, 504) else 1)


JSON = {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    ("answer", "receipt"),
    [
        ((200, {}, b""), (3, 0, "")),
        ((202, {}, b"OK"), (3, 0, "")),
        ((204, {}, b""), (3, 0, "")),
        ((200, JSON, b'{"partialSuccess":{}}'), (3, 0, "")),
        ((200, JSON, b"[" * 100_000), (3, 0, "")),
        ((200, {}, partial_success(2, "too old")), (1, 2, "too old")),
        ((200, {}, partial_success(0, "slow down")), (3, 0, "slow down")),
        ((200, {}, partial_success(99, "key s3cret is over its quota")), (0, 3, "key *** is over its quota")),
        ((200, JSON, b'{"partialSuccess":{"rejectedSpans":"2","errorMessage":"too old"}}'), (1, 2, "too old")),
    ],
    ids=range(9),
)
def test_a_success_says_what_was_left_out_and_is_never_sent_again(answer, receipt):
    with server(lambda path, number: answer) as (url, seen):
        assert (export(url, HEADERS="authorization=Bearer%20s3cret"), len(seen)) == (receipt, 1)


def test_the_servers_own_explanation_is_passed_on():
    status = Status(message="tenant unknown").SerializeToString()
    with server(lambda path, number: (400, {"Content-Type": "application/x-protobuf"}, status)) as (url, _):
        assert str(export(url)) == "HTTP 400 Bad Request: tenant unknown"


@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_within_the_server_is_followed_with_the_body(status):
    def answer(path, number):
        return (200, {}, b"") if path == "/moved" else (status, {"Location": "/moved"}, b"")

    with server(answer) as (url, seen):
        assert export(url).accepted == 3
    assert [(path, body) for path, _, body in seen][1:] == [("/moved", THREE_SPANS.SerializeToString())]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_to_another_server_is_named_and_that_server_gets_nothing(status):
    with server(accept) as (other, reached), server(lambda *_: (status, {"Location": other}, b"")) as (url, _):
        refusal = export(url, HEADERS="key=s3cret")
    assert (f"a redirect to {other}" in str(refusal), reached) == (True, [])


def test_a_loop_of_redirects_ends():
    with server(lambda path, number: (307, {"Location": path}, b"")) as (url, seen):
        assert ("HTTP 307" in str(export(url)), len(seen)) == (True, 4)


def test_retry_after_is_obeyed_and_leaves_random_alone():
    times, state = [], random.getstate()

    def answer(path, number):
        times.append(time.monotonic())
        return (429, {"Retry-After": "1"}, b"") if number == 1 else accept(path, number)

    with server(answer) as (url, _):
        assert export(url, unattended=True, TIMEOUT=30).accepted == 3
    assert (times[1] - times[0] >= 1, random.getstate() == state) == (True, True)


@pytest.mark.parametrize(("header", "least", "most"), [(None, 500, 600), ("-5", 0, 0), ("soon", 0, 0), ("²", 0, 0)])
def test_retry_after_may_be_a_date_or_nonsense(header, least, most):
    header = header or formatdate(time.time() + 600, usegmt=True)
    with server(lambda path, number: (503, {"Retry-After": header}, b"")) as (url, _):
        assert least <= export(url, pauses=()).retry_after <= most


def test_a_pause_ends_when_it_is_cancelled():
    with server(lambda *_: (503, {}, b"")) as (url, seen), client_of(url, pauses=[3000]) as client:
        threading.Timer(0.05, client.cancel).start()
        with pytest.raises(Refused):
            client.export(THREE_SPANS)
    assert len(seen) == 1


def test_a_job_waits_for_a_server_that_is_down_but_only_for_its_timeout():
    port, late = free_port(), []
    assert export(f"127.0.0.1:{port}", pauses=[0.1, 3000], unattended=True).unreachable
    timer = threading.Timer(0.2, lambda: late.append(Receiver(port=port)))
    timer.start()
    try:
        assert export(f"127.0.0.1:{port}", pauses=[0.1] * 600, unattended=True, TIMEOUT=60).accepted == 3
    finally:
        timer.join()
        late[0].close()


def test_a_connection_is_kept_and_one_that_the_server_has_closed_is_replaced(receiver):
    with client_of(receiver.url, pauses=()) as client:
        assert [client.export(THREE_SPANS).accepted for _ in range(3)] == [3] * 3
    assert receiver.connections == 1
    # This server offers to keep the connection, and closes it.
    answer = (200, {"Connection": "keep-alive", "Content-Length": "0", "Keep-Alive": "timeout=0"}, b"")
    with server(lambda *_: answer) as (url, seen), client_of(url, pauses=()) as client:
        assert [client.export(THREE_SPANS).accepted for _ in range(3)] == [3] * 3
    assert len(seen) == 3


@pytest.mark.parametrize(("bypass", "through_proxy"), [("", True), ("127.0.0.1", False), ("a, 127.0.0.0/8", False)])
def test_the_proxy_variables_are_followed(bypass, through_proxy):
    with server(accept) as (proxy, proxied), server(accept) as (url, direct):
        os.environ.update(HTTP_PROXY=proxy.replace("//", "//me:pw@"), NO_PROXY=bypass)
        assert export(url).accepted == 3
    ((path, headers, _),) = proxied + direct
    expected = (f"{url}/v1/traces", "Basic bWU6cHc=") if through_proxy else ("/v1/traces", None)
    assert (path, headers["Proxy-Authorization"]) == expected


def test_a_proxy_of_another_kind_is_named_and_not_gone_around():
    with server(accept) as (url, seen):
        os.environ.update(ALL_PROXY=url.replace("http", "socks5"))
        assert ("not socks5://" in str(export(url)), seen) == (True, [])


def test_a_server_may_ask_for_the_clients_certificate_and_deflate_is_used_on_request(tmp_path):
    tls, certificate, key = self_signed(tmp_path)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_verify_locations(certificate)
    with server(accept, tls) as (url, seen):
        assert isinstance(export(url, CERTIFICATE=certificate), Refused)
        mine = {"CLIENT_CERTIFICATE": certificate, "CLIENT_KEY": key}
        assert export(url, CERTIFICATE=certificate, COMPRESSION="deflate", **mine).accepted == 3
    assert [zlib.decompress(body) for _, _, body in seen] == [THREE_SPANS.SerializeToString()]


@pytest.mark.parametrize(
    ("code", "says_when", "attempts"),
    [("UNAVAILABLE", False, 3), ("ABORTED", False, 3), ("INVALID_ARGUMENT", False, 1)]
    + [("RESOURCE_EXHAUSTED", says_when, 3 if says_when else 1) for says_when in (False, True)],
)
def test_grpc_codes_are_tried_again_as_the_specification_says(code, says_when, attempts):
    def answer(context, number):
        if says_when:
            status = Status()
            status.details.add().Pack(RetryInfo(retry_delay={"nanos": 10**7}))
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        context.abort(grpc.StatusCode[code], "no")

    with contextlib.closing(GrpcReceiver(answer)) as receiver:
        refusal = export(receiver.url, PROTOCOL="grpc")
    assert (str(refusal), len(receiver.requests)) == (f"{code}: no", attempts)
    assert not says_when or refusal.retry_after == 0.01


def test_grpc_has_partial_successes_too():
    with contextlib.closing(GrpcReceiver(lambda *_: partial_success(1, "too old"))) as receiver:
        assert export(receiver.url, PROTOCOL="grpc", COMPRESSION="gzip") == (2, 1, "too old")


RESOURCE = Resource({"service.name": "train", "list": ["a", "b"]}, names.SCHEMA_URL)


def test_spans_are_encoded_as_the_sdk_encodes_them():
    tracer = TracerProvider(resource=RESOURCE, shutdown_on_exit=False).get_tracer(names.SCOPE)
    parent = tracer.start_span("parent")
    values = {"text": "é", "int": -3, "zero": 0, "double": 0.5, "no": False, "ints": [1, 2], "none": []}
    child = tracer.start_span("child", set_span_in_context(parent), attributes=values, links=[Link(parent.context)])
    child.set_status(StatusCode.ERROR, "why")
    child.add_event("event", {"n": 1})
    child.end(), parent.end()
    theirs = as_json(trace_encoder.encode_spans([child, parent]))
    for ours in (
        as_json(messages.REQUESTS["traces"](**encode.spans(build.PROTOBUF, RESOURCE.attributes, [child, parent]))),
        json.loads(build.line(encode.spans(build.JSON, RESOURCE.attributes, [child, parent]))),
    ):
        assert Telemetry([ours]).spans == Telemetry([theirs]).spans
        first, expected = (each["resourceSpans"][0]["scopeSpans"][0]["spans"][0] for each in (ours, theirs))
        assert (first["events"], first["kind"]) == (expected["events"], expected["kind"])


@pytest.mark.parametrize("delta", [False, True])
def test_metrics_are_encoded_as_the_sdk_encodes_them(delta):
    metrics = Metrics()
    for metric in names.METRICS:
        if metric.kind == "histogram":
            metrics.observe(metric, [0.001, 2.5], (("key", "value"),))
        else:
            metrics.add(metric, 2, (("key", True),))
            metrics.add(metric, 0.5)
    families = Producer(dict, delta).produce(metrics.snapshot())
    request = messages.REQUESTS["metrics"](**encode.metrics(build.PROTOBUF, RESOURCE.attributes, families))
    ours = request.resource_metrics[0].scope_metrics[0]
    scope = ScopeMetrics(sdk_exporters.InstrumentationScope(names.SCOPE), [*map(sdk_exporters._metric, families)], "")
    theirs = metrics_encoder.encode_metrics(MetricsData([ResourceMetrics(RESOURCE, [scope], "")]))
    expected = theirs.resource_metrics[0].scope_metrics[0].metrics
    for metric in expected:
        for point in metric.gauge.data_points:  # The SDK leaves a gauge's start out.
            point.start_time_unix_nano = families[0].points[0].start
    assert [as_json(metric) for metric in ours.metrics] == [as_json(metric) for metric in expected]
    assert len(expected) == len(names.METRICS)

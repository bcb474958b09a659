"""`otel-torch send`, against OTLP servers on loopback."""

import contextlib
import gzip
import json

import pytest
from command_line import call
from harness import free_port
from receiver import GrpcReceiver, Receiver, accept, partial_success, self_signed, server
from synthetic import Writer, data_parallel
from telemetry import Telemetry

from otel_torch._commands import send


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job").mkdir()
    data_parallel(tmp_path / "job", 2, 3)
    return tmp_path / "job"


@pytest.mark.parametrize(("kind", "protocol"), [(Receiver, "http/protobuf"), (GrpcReceiver, "grpc")])
def test_every_span_and_point_arrives_unchanged(job, kind, protocol):
    with contextlib.closing(kind()) as receiver:
        variables = {"ENDPOINT": receiver.url, "PROTOCOL": protocol, "HEADERS": "api-key=s3cret"}
        result = call("send", job, OTEL_TORCH_DIR=job, **{f"OTEL_EXPORTER_OTLP_{k}": v for k, v in variables.items()})
    assert result.returncode == 0, result.stderr
    sent, recorded = receiver.telemetry, Telemetry.from_folder(job)
    assert sent.spans == recorded.spans
    assert [(p.name, p.value, p.raw["sum"]) for p in sent.points] == [
        (p.name, p.value, p.raw["sum"]) for p in recorded.points
    ]
    assert {headers["api-key"] for headers in receiver.headers} == {"s3cret"}
    assert result.stdout.startswith("Sent 34 spans to ")
    assert " and 6 metric points to " in result.stdout


def test_an_indented_request_of_another_library_is_sent(tmp_path, receiver):
    span = {"traceId": "AB" * 16, "spanId": "CD" * 8, "name": "checkout", "kind": 2}
    span |= {"startTimeUnixNano": "1700000000000000000", "endTimeUnixNano": "1700000002000000000"}
    scope = {"scope": {"name": "shop"}, "spans": [span]}
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}]}
    request = {"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]}
    (tmp_path / "trace.json").write_text(json.dumps(request, indent=2))
    assert call("send", tmp_path, "--endpoint", receiver.url).returncode == 0
    assert [(each.name, each.id, each.seconds) for each in receiver.telemetry.spans] == [("checkout", "cd" * 8, 2)]


def test_a_request_too_large_for_grpc_is_split(tmp_path):
    with Writer(tmp_path) as writer:
        for number in range(500):
            writer.span("stall", number, 1, {"code.stacktrace": "x" * 16_000})
    with contextlib.closing(GrpcReceiver()) as receiver:
        assert call("send", tmp_path, "--endpoint", receiver.url, "--protocol", "grpc").returncode == 0
    assert receiver.telemetry.spans == Telemetry.from_folder(tmp_path).spans


def test_bad_lines_are_named_and_the_rest_is_sent(job, receiver):
    path = min(job.glob("*.traces.jsonl"))
    good = path.read_text()
    path.write_text(good.replace('"traceId":"', '"traceId":"00') + good + good[:100])
    result = call("send", job, "--endpoint", receiver.url, "--only", "traces")
    assert "line 1 is not valid OTLP (a traceId has 17 bytes" in result.stderr
    assert "line 3 is cut off" in result.stderr
    assert (len(receiver.telemetry.spans), receiver.telemetry.points) == (34, [])


def test_a_server_without_metrics_still_gets_the_traces(job):
    with server(lambda path, number: (404 if "metrics" in path else 200, {}, b"")) as (url, seen):
        result = call("send", job, "--endpoint", url)
        assert [path for path, _, _ in seen] == ["/v1/metrics", "/v1/traces", "/v1/traces"]
        assert (result.returncode, "takes no metrics" in result.stderr) == (0, True)
        assert call("send", job, "--endpoint", url, "--only", "metrics").returncode == 1


def test_an_endpoint_for_traces_alone_gets_only_traces(job):
    with server(accept) as (url, seen):
        assert call("send", job, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{url}/custom").returncode == 0
    assert {path for path, _, _ in seen} == {"/custom"}


def test_a_busy_server_is_tried_again_but_not_for_ever(job, monkeypatch):
    monkeypatch.setattr(send, "_RETRY_SECONDS", (0, 0))
    with server(lambda path, number: (200 if number == 3 else 503, {}, b"")) as (url, seen):
        result = call("send", job, "--endpoint", url, "--only", "traces")
    assert (result.returncode, len(seen)) == (1, 6)
    assert "HTTP 503" in result.stderr
    assert "Sent before that: 17 spans" in result.stderr


def test_rejected_spans_are_counted_and_fail_the_command(job):
    with server(lambda path, number: (200, {}, partial_success(2, "too old"))) as (url, _):
        result = call("send", job, "--endpoint", url, "--only", "traces")
    assert (result.returncode, "rejected 4 spans: too old" in result.stderr) == (1, True)
    assert result.stdout.startswith("Sent 30 spans")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {}, b""), "OTEL_EXPORTER_OTLP_HEADERS"),
        ((302, {"Location": "/elsewhere"}, b""), "HTTP 302"),
        ((200, {"Content-Type": "text/html"}, b"<html>"), "answered with a web page"),
    ],
)
def test_a_refusal_gives_the_fix_and_no_secret(job, answer, message):
    with server(lambda path, number: answer) as (url, seen):
        result = call("send", job, "--endpoint", url.replace("//", "//me:pa55word@"))
    assert (result.returncode, message in result.stderr, "pa55word" in result.stderr) == (1, True, False)
    assert [headers["Authorization"] for _, headers, _ in seen] == ["Basic bWU6cGE1NXdvcmQ="]


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_closed_port_fails_at_once(job, protocol):
    result = call("send", job, "--endpoint", f"127.0.0.1:{free_port()}", "--protocol", protocol)
    assert (result.returncode, "refused" in result.stderr) == (1, True)


def test_a_server_that_hangs_is_given_up_on(job, receiver):
    receiver.mode = "hang"
    result = call("send", job, "--endpoint", receiver.url, OTEL_EXPORTER_OTLP_TIMEOUT="0.2")
    assert (result.returncode, "timed out" in result.stderr) == (1, True)


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1:1", "http://"])
def test_an_endpoint_that_is_no_url_is_refused_before_anything_is_read(tmp_path, url):
    result = call("send", tmp_path, "--endpoint", url)
    assert (result.returncode, "not a URL" in result.stderr) == (2, True)


def test_tls_trusts_only_the_named_certificate_and_gzip_is_used_on_request(job, tmp_path):
    tls, certificate, _ = self_signed(tmp_path)
    with server(accept, tls) as (url, seen):
        assert "OTEL_EXPORTER_OTLP_CERTIFICATE" in call("send", job, "--endpoint", url).stderr
        assert seen == []
        trusting = {"OTEL_EXPORTER_OTLP_CERTIFICATE": certificate, "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
        assert call("send", job, "--endpoint", url, **trusting).returncode == 0
    assert b"all_reduce" in gzip.decompress(seen[-1][2])

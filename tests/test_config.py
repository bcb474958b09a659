"""Settings as people type them."""

import random

import pytest

from otel_torch._settings import config as _config
from otel_torch._settings.config import load


def test_defaults():
    config = load({})
    assert (config.traces.otlp.endpoint, config.traces.otlp.protocol) == (
        "http://localhost:4318/v1/traces",
        "http/protobuf",
    )
    assert (config.metric_interval, config.detail, config.step_interval, config.slow_wait) == (10, "normal", 100, 1)
    assert (config.stall_timeout, config.compile_lease, config.stall_action) == (120, 1800, "report")
    assert (config.redact, config.delta, config.problems) == (False, False, ())


def test_a_folder_alone_keeps_everything_off_the_network():
    config = load({"OTEL_TORCH_DIR": "'/data/run 1'"})
    assert (config.directory, config.traces.otlp, config.metrics.otlp) == ("/data/run 1", None, None)
    config = load({"OTEL_TORCH_DIR": "out", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://jaeger:4318"})
    assert (config.traces.otlp.endpoint, config.metrics.otlp) == ("http://jaeger:4318/v1/traces", None)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("90s", 90), (" 5M ", 300), ('"1h"', 3600), ("2.5", 2.5), ("30 min", 1800), ("45s\r", 45)],
)
def test_durations(text, seconds):
    config = load({"OTEL_TORCH_STALL_TIMEOUT": text})
    assert (config.stall_timeout, config.problems) == (seconds, ())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("OTEL_TORCH_STALL_TIMEOUT", value) for value in ("soon", "-1", "0", "nan", "inf", "1e999", "1,5", "5 days")),
        ("OTEL_TORCH_STEP_INTERVAL", "0"),
        ("OTEL_TORCH_STEP_INTERVAL", "²"),
        ("OTEL_TORCH_DETAIL", "verbose"),
        ("OTEL_TORCH_STALL_ACTION", "kill"),
        ("OTEL_TORCH_FILE_LIMIT", "12"),
        ("OTEL_TORCH_DISABLED_PROBES", "compiles"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "often"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "never"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("TRACEPARENT", "abc"),
    ],
)
def test_a_bad_value_is_named_once_and_the_default_is_used(name, value):
    config = load({name: value})
    (problem,) = config.problems
    assert name in problem
    assert value in problem
    assert vars(config) | {"problems": ()} == vars(load({}))


def test_a_mistyped_redact_errs_on_the_side_of_redacting():
    config = load({"OTEL_TORCH_REDACT": "ture"})
    assert (config.redact, len(config.problems)) == (True, 1)


def test_a_misspelt_name_gets_a_suggestion():
    (problem,) = load({"OTEL_TORCH_STALL_TIMOUT": "5"}).problems
    assert "OTEL_TORCH_STALL_TIMOUT" in problem
    assert "OTEL_TORCH_STALL_TIMEOUT?" in problem


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("collector:4318", "http://collector:4318/v1/metrics"),
        ("collector:443", "https://collector:443/v1/metrics"),
        ("http://collector:4318/", "http://collector:4318/v1/metrics"),
        ("HTTPS://collector/otlp/v1/traces/", "https://collector/otlp/v1/metrics"),
        ("[::1]:4318", "http://[::1]:4318/v1/metrics"),
    ],
)
def test_endpoints(given, used):
    assert load({"OTEL_EXPORTER_OTLP_ENDPOINT": given}).metrics.otlp.endpoint == used


@pytest.mark.parametrize("given", ["ftp://host", "http://", "http://user:hunter2@host:port", "http://[::1"])
def test_a_bad_endpoint_sends_nothing_anywhere(given):
    config = load({"OTEL_EXPORTER_OTLP_ENDPOINT": given})
    assert (config.traces.otlp, config.metrics.otlp, len(config.problems)) == (None, None, 1)
    assert "hunter2" not in config.problems[0]


@pytest.mark.parametrize(
    ("port", "protocol", "fix"), [(4317, "http/protobuf", "PROTOCOL=grpc"), (4318, "grpc", "use 4317")]
)
def test_the_other_protocols_port_is_named_as_the_cause(port, protocol, fix):
    config = load({"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://host:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": protocol})
    assert fix in config.traces.otlp.advice


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10000", 10), ("500", 0.5), ("30", 30), ("300", 300), ("0.2", 0.2), ("200ms", 0.2), ("2h", 300), ("9" * 9, 300)],
)
def test_a_timeout_may_be_in_the_specifications_milliseconds_or_pythons_seconds(text, seconds):
    config = load({"OTEL_EXPORTER_OTLP_TIMEOUT": "7", "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT": text})
    assert (config.traces.otlp.timeout, config.metrics.otlp.timeout, config.problems) == (seconds, 7, ())


def test_a_credential_provider_of_the_sdk_is_said_not_to_be_used():
    (problem,) = load({"OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "gcp_http_credentials"}).problems
    assert "CREDENTIAL_PROVIDER is not used" in problem


def test_secrets_are_never_shown():
    config = load(
        {
            "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer hunter2,hunter2 alone",
            "OTEL_EXPORTER_OTLP_ENDPOINT": "https://me:hunter2@host/?key=hunter2",
        }
    )
    assert config.traces.otlp.headers == {"authorization": "Bearer hunter2"}
    assert len(config.problems) == 1
    assert "hunter2" not in repr(config) + config.traces.otlp.shown


def test_no_value_raises():
    chance = random.Random(0)
    names = [*_config.VARIABLES, *(f"OTEL_EXPORTER_OTLP_{name}" for name in ("ENDPOINT", "HEADERS", "PROTOCOL"))]
    pieces = ["", " ", "'", '"', "1", "9" * 400, "e", ".", "ms", ",", "=", "%", "://", "[", ":", "\udcff", "http", "~"]
    for _ in range(2000):
        config = load({chance.choice(names): "".join(chance.choices(pieces, k=4)) for _ in range(3)})
        assert min(config.stall_timeout, config.slow_wait, config.step_interval) > 0

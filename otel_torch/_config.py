"""Environment variables to settings: a pure function that never raises. Faults go in `Config.problems`."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import unquote as percent_decode
from urllib.parse import urlsplit

T = TypeVar("T")

PROBES = ("wait_counters", "compile", "steps", "dataloader", "collectives", "stall")
VARIABLES = (
    "OTEL_TORCH_ENABLED",
    "OTEL_TORCH_DIR",
    "OTEL_TORCH_FILE_LIMIT",
    "OTEL_TORCH_DETAIL",
    "OTEL_TORCH_DISABLED_PROBES",
    "OTEL_TORCH_REDACT",
    "OTEL_TORCH_JOB_ID",
    "OTEL_TORCH_STEP_INTERVAL",
    "OTEL_TORCH_SLOW_WAIT",
    "OTEL_TORCH_STALL_TIMEOUT",
    "OTEL_TORCH_COMPILE_LEASE",
    "OTEL_TORCH_STALL_ACTION",
    "OTEL_TORCH_REQUIRE_NATIVE",  # Read by the build.
)
HTTP = "http/protobuf"
GRPC = "grpc"

_NUMBER_AND_UNIT = re.compile(r"(\d+\.?\d*(?:e-?\d+)?|\.\d+)\s*([a-z]*)")
_SECONDS = {"": 1, "us": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_HEADER_NAME = re.compile(r"[\w!#$%&*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class Otlp:
    """Where one signal is sent over the network."""

    endpoint: str = field(repr=False)
    protocol: str
    headers: Mapping[str, str] = field(repr=False)

    @property
    def shown(self) -> str:
        """The endpoint without the credentials that a URL may hold."""
        return re.sub(r"//[^/]*@", "//", self.endpoint).partition("?")[0]

    @property
    def advice(self) -> str:
        """What to try when the endpoint takes no data."""
        port = urlsplit(self.endpoint).port
        if (port, self.protocol) == (4317, HTTP):
            return "4317 is the gRPC port: use 4318, or set OTEL_EXPORTER_OTLP_PROTOCOL=grpc"
        if (port, self.protocol) == (4318, GRPC):
            return f"4318 is the HTTP port: use 4317, or set OTEL_EXPORTER_OTLP_PROTOCOL={HTTP}"
        return (
            f"check the collector, OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_PROTOCOL (now {self.protocol}), "
            "or set OTEL_TORCH_DIR to write files"
        )


@dataclass(frozen=True)
class Route:
    otlp: Otlp | None
    console: bool


@dataclass(frozen=True)
class Config:
    sdk_disabled: bool
    traces: Route
    metrics: Route
    directory: str | None
    file_limit: int
    service_name: str | None
    traceparent: str | None
    tracestate: str | None
    span_delay: float
    metric_interval: float
    delta: bool
    detail: str
    disabled_probes: frozenset[str]
    redact: bool
    job_id: str | None
    step_interval: int
    slow_wait: float
    stall_timeout: float
    compile_lease: float
    stall_action: str
    problems: tuple[str, ...]


def load(environ: Mapping[str, str]) -> Config:
    env = _Reader(environ)
    env.check_spelling()
    directory = env.get("OTEL_TORCH_DIR", lambda path: os.path.abspath(os.path.expanduser(path)), None)
    temporality = _choice("cumulative", "delta", "lowmemory")
    return Config(
        sdk_disabled=env.get("OTEL_SDK_DISABLED", parse_switch, False),
        traces=_route(env, "traces", files=directory is not None),
        metrics=_route(env, "metrics", files=directory is not None),
        directory=directory,
        file_limit=env.get("OTEL_TORCH_FILE_LIMIT", _size, 256 * 10**6),
        service_name=env.text("OTEL_SERVICE_NAME"),
        traceparent=env.get("TRACEPARENT", _traceparent, None),
        tracestate=env.text("TRACESTATE"),
        span_delay=env.get("OTEL_BSP_SCHEDULE_DELAY", _milliseconds, 1.0),
        metric_interval=env.get("OTEL_METRIC_EXPORT_INTERVAL", _milliseconds, 10.0),
        delta=env.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", temporality, "") in ("delta", "lowmemory"),
        detail=env.get("OTEL_TORCH_DETAIL", _choice("basic", "normal", "full"), "normal"),
        disabled_probes=env.choices("OTEL_TORCH_DISABLED_PROBES", (*PROBES, "none")),
        # Whoever sets it at all has secrets, so a typo must not export them.
        redact=env.get("OTEL_TORCH_REDACT", parse_switch, False, on_error=(True, "redaction is on")),
        job_id=env.text("OTEL_TORCH_JOB_ID"),
        step_interval=env.get("OTEL_TORCH_STEP_INTERVAL", _count, 100),
        slow_wait=env.get("OTEL_TORCH_SLOW_WAIT", parse_duration, 1.0),
        stall_timeout=env.get("OTEL_TORCH_STALL_TIMEOUT", parse_duration, 120.0),
        compile_lease=env.get("OTEL_TORCH_COMPILE_LEASE", parse_duration, 1800.0),
        stall_action=env.get("OTEL_TORCH_STALL_ACTION", _choice("report", "abort"), "report"),
        problems=tuple(dict.fromkeys(env.problems)),
    )


def unquote(value: str) -> str:
    """Strip spaces, and the quotes that `docker --env-file` leaves in a value."""
    value = value.strip()
    return value[1:-1].strip() if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


# Each parser raises ValueError with a description of what it expects.


def parse_switch(value: str) -> bool:
    if value.lower() in ("1", "true", "yes", "on"):
        return True
    if value.lower() in ("", "0", "false", "no", "off"):
        return False
    raise ValueError("one of 1, true, yes, on, 0, false, no, off")


def parse_duration(value: str) -> float:
    return _quantity(value, _SECONDS, "a positive duration such as 500ms, 90s, 5m or 1h")


def _milliseconds(value: str) -> float:
    return _quantity(value, {**_SECONDS, "": 1e-3}, "a positive number of milliseconds")


def _size(value: str) -> int:
    size = int(_quantity(value, _BYTES, "a size such as 256MB"))
    if size < 100_000:
        raise ValueError("a size of at least 100KB")
    return size


def _quantity(value: str, units: Mapping[str, float], expected: str) -> float:
    match = _NUMBER_AND_UNIT.fullmatch(value.lower())
    if not match or match[2] not in units or not 0 < float(match[1]) < math.inf:
        raise ValueError(expected)
    return min(float(match[1]) * units[match[2]], 1e12)


def _count(value: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", value) or int(value) < 1:
        raise ValueError("a whole number from 1 up")
    return int(value)


def _choice(*options: str) -> Callable[[str], str]:
    def parse(value: str) -> str:
        if value.lower() not in options:
            raise ValueError(f"one of {', '.join(options)}")
        return value.lower()

    return parse


def _protocol(value: str) -> str:
    return HTTP if value.lower() == "http" else _choice(HTTP, GRPC)(value)


def _traceparent(value: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-.*)?", value.lower()):
        raise ValueError("a W3C traceparent (00-<32 hex digits>-<16 hex digits>-01)")
    return value.lower()


class _Reader:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.problems: list[str] = []

    def text(self, name: str) -> str | None:
        return unquote(self._environ.get(name, "")) or None

    def get(self, name: str, parse: Callable[[str], T], default: T, on_error: tuple[T, str] | None = None) -> T:
        value = self.text(name)
        if value is None:
            return default
        try:
            return parse(value)
        except ValueError as expected:
            fallback, consequence = on_error or (default, "the default is used")
            self.problems.append(f"{name}={value[:80]!r} is not {expected}; {consequence}")
            return fallback

    def choices(self, name: str, options: tuple[str, ...]) -> frozenset[str]:
        given = frozenset(filter(None, re.split(r"[,\s]+", (self.text(name) or "").lower())))
        if unknown := sorted(given.difference(options)):
            self.problems.append(f"{name} holds {', '.join(unknown)}, which is ignored; use {', '.join(options)}")
        return given.intersection(options)

    def otlp_name(self, signal: str, setting: str) -> str:
        specific = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}"
        return specific if self.text(specific) else f"OTEL_EXPORTER_OTLP_{setting}"

    def check_spelling(self) -> None:
        for name in sorted(self._environ):
            if name.upper().startswith("OTEL_TORCH_") and name not in VARIABLES:
                close = difflib.get_close_matches(name.upper(), VARIABLES, n=1, cutoff=0.8)
                fix = f"did you mean {close[0]}?" if close else "see docs/configuration.md for the names"
                self.problems.append(f"{name} is not a setting and is ignored; {fix}")


def _route(env: _Reader, signal: str, files: bool) -> Route:
    exporters = env.choices(f"OTEL_{signal.upper()}_EXPORTER", ("otlp", "console", "none")) or {"otlp"}
    has_endpoint = env.text(env.otlp_name(signal, "ENDPOINT")) is not None
    network = "otlp" in exporters and (has_endpoint or not files)
    return Route(_otlp(env, signal) if network else None, "console" in exporters)


def _otlp(env: _Reader, signal: str) -> Otlp | None:
    protocol = env.get(env.otlp_name(signal, "PROTOCOL"), _protocol, HTTP)
    name = env.otlp_name(signal, "ENDPOINT")
    url = env.text(name) or f"http://localhost:{4317 if protocol == GRPC else 4318}"
    if "://" not in url:
        insecure = env.get(env.otlp_name(signal, "INSECURE"), parse_switch, not url.endswith(":443"))
        url = f"{'http' if insecure else 'https'}://{url}"
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in url:
            raise ValueError(url)
    except ValueError:
        # The value is not shown, because a URL may hold a password.
        env.problems.append(f"{name} is not a URL such as http://host:4318; nothing is sent to it")
        return None
    if protocol == GRPC:
        path = ""
    elif name == "OTEL_EXPORTER_OTLP_ENDPOINT":
        path = re.sub(r"(/v1/(traces|metrics|logs))?/*$", "", parts.path, count=1) + f"/v1/{signal}"
    else:
        path = parts.path or f"/v1/{signal}"
    return Otlp(parts._replace(path=path).geturl(), protocol, _headers(env, env.otlp_name(signal, "HEADERS")))


def _headers(env: _Reader, name: str) -> dict[str, str]:
    headers = {}
    for position, pair in enumerate((env.text(name) or "").split(","), 1):
        key, equals, value = (percent_decode(part.strip()) for part in pair.partition("="))
        if equals and _HEADER_NAME.fullmatch(key) and value.isascii() and value.isprintable():
            headers[key.lower()] = unquote(value)
        elif pair.strip():
            env.problems.append(f"entry {position} of {name} is not name=value, and is ignored")
    return headers

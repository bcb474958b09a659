"""Environment variables to settings: a function that never raises. Faults go in `Config.problems`."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from otel_torch._schema import probes
from otel_torch._settings import endpoint, variables
from otel_torch._settings.endpoint import GRPC as GRPC
from otel_torch._settings.endpoint import HTTP as HTTP
from otel_torch._settings.endpoint import Otlp as Otlp
from otel_torch._settings.values import Reader, choice, parse_count, parse_milliseconds, parse_size
from otel_torch._settings.values import parse_duration as parse_duration
from otel_torch._settings.values import parse_switch as parse_switch
from otel_torch._settings.values import unquote as unquote

PROBES = tuple(probe.name for probe in probes.PROBES)
VARIABLES = tuple(variables.OWN)


@dataclass(frozen=True)
class Route:
    otlp: Otlp | None  # For our own client.
    exporters: tuple[str, ...]  # The names of entry points.

    @property
    def is_sent(self) -> bool:
        return self.otlp is not None or any(name != "console" for name in self.exporters)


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
    packages: frozenset[str]
    job_id: str | None
    step_interval: int
    slow_wait: float
    stall_timeout: float
    compile_lease: float
    stall_action: str
    busy_timeouts: int
    device: bool
    debug: bool
    sdk_config_file: str | None
    problems: tuple[str, ...]


def load(environ: Mapping[str, str]) -> Config:
    env = Reader(environ)
    env.problems += _misspellings(environ)
    directory = env.get("OTEL_TORCH_DIR", lambda path: os.path.abspath(os.path.expanduser(path)), None)
    temporality = choice("cumulative", "delta", "lowmemory")
    return Config(
        sdk_disabled=env.get("OTEL_SDK_DISABLED", parse_switch, False),
        traces=_route(env, "traces", files=directory is not None),
        metrics=_route(env, "metrics", files=directory is not None),
        directory=directory,
        file_limit=env.get("OTEL_TORCH_FILE_LIMIT", parse_size, 256 * 10**6),
        service_name=env.text("OTEL_SERVICE_NAME"),
        traceparent=env.get("TRACEPARENT", _traceparent, None),
        tracestate=env.text("TRACESTATE"),
        span_delay=env.get("OTEL_BSP_SCHEDULE_DELAY", parse_milliseconds, 1.0),
        metric_interval=env.get("OTEL_METRIC_EXPORT_INTERVAL", parse_milliseconds, 10.0),
        delta=env.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", temporality, "") in ("delta", "lowmemory"),
        detail=env.get("OTEL_TORCH_DETAIL", choice("basic", "normal", "full"), "normal"),
        disabled_probes=env.choices("OTEL_TORCH_DISABLED_PROBES", (*PROBES, "none")),
        # Whoever sets it at all has secrets, so a typo must not export them.
        redact=env.get("OTEL_TORCH_REDACT", parse_switch, False, on_error=(True, "redaction is on")),
        packages=env.get("OTEL_TORCH_PACKAGES", _packages, frozenset()),
        job_id=env.text("OTEL_TORCH_JOB_ID"),
        step_interval=env.get("OTEL_TORCH_STEP_INTERVAL", parse_count, 100),
        slow_wait=env.get("OTEL_TORCH_SLOW_WAIT", parse_duration, 1.0),
        stall_timeout=env.get("OTEL_TORCH_STALL_TIMEOUT", parse_duration, 120.0),
        compile_lease=env.get("OTEL_TORCH_COMPILE_LEASE", parse_duration, 1800.0),
        stall_action=env.get("OTEL_TORCH_STALL_ACTION", choice("report", "abort"), "report"),
        busy_timeouts=env.get("OTEL_TORCH_BUSY_TIMEOUTS", parse_count, 10),
        device=env.get("OTEL_TORCH_DEVICE", parse_switch, False),
        debug=env.get("OTEL_TORCH_DEBUG", parse_switch, False),
        sdk_config_file=env.text("OTEL_CONFIG_FILE"),
        problems=tuple(dict.fromkeys(env.problems)),
    )


def _traceparent(value: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-.*)?", value.lower()):
        raise ValueError("a W3C traceparent (00-<32 hex digits>-<16 hex digits>-01)")
    return value.lower()


def _packages(value: str) -> frozenset[str]:
    found = frozenset(name.partition(".")[0] for name in value.lower().replace("-", "_").replace(",", " ").split())
    if not all(name.isidentifier() for name in found):
        raise ValueError("a comma list of packages, as you import them")
    return found


def _misspellings(environ: Mapping[str, str]) -> Iterator[str]:
    for name in sorted(environ):
        if name.upper().startswith("OTEL_TORCH_") and name not in VARIABLES:
            close = difflib.get_close_matches(name.upper(), VARIABLES, n=1, cutoff=0.8)
            fix = f"did you mean {close[0]}?" if close else "see docs/configuration.md for the names"
            yield f"{name} is not a setting and is ignored; {fix}"


def exporters_group(signal: str) -> str:
    return f"opentelemetry_{signal}_exporter"


def _route(env: Reader, signal: str, files: bool) -> Route:
    variable, known = f"OTEL_{signal.upper()}_EXPORTER", ["otlp", "console", "none"]
    if not set(re.findall(r"[^,\s]+", (env.text(variable) or "").lower())) <= set(known):
        from importlib.metadata import entry_points  # Only now, because searching the packages is slow.

        known += sorted({each.name.lower() for each in entry_points(group=exporters_group(signal))} - set(known))
    chosen = env.choices(variable, tuple(known)) or {"otlp"}
    others = sorted(chosen - {"otlp", "none"})
    if "otlp" not in chosen or (files and not endpoint.is_set(env, signal)):
        return Route(None, tuple(others))
    if env.get("OTEL_TORCH_OTLP_CLIENT", choice("own", "sdk"), "own") == "own":
        return Route(endpoint.parse(env, signal), tuple(others))
    protocol = env.text(f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL") or env.text("OTEL_EXPORTER_OTLP_PROTOCOL")
    return Route(None, tuple(sorted({*others, "otlp_proto_grpc" if protocol == GRPC else "otlp_proto_http"})))

"""`otel-torch send`."""

from __future__ import annotations

import base64
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError

from otel_torch import _config
from otel_torch._commands import FAILED, CommandError
from otel_torch._commands.endpoint import REQUESTS, SIGNALS, Endpoint, Refused
from otel_torch.report import files, terminal
from otel_torch.report.otlp import MALFORMED
from otel_torch.report.wording import counted, first_line, plain

# Below the 4 MiB that a gRPC server takes by default.
MAX_REQUEST_BYTES = 3 * 2**20
_RETRY_SECONDS = (0.5, 1, 2, 4, 8)
_LONGEST_RETRY_SECONDS = 60
_KEYS = {"traces": "resourceSpans", "metrics": "resourceMetrics"}
_NOUNS = {"traces": "span", "metrics": "metric point"}
_ID_BYTES = {"traceId": 16, "spanId": 8, "parentSpanId": 8}


def send(paths: Sequence[Path], environ: Mapping[str, str], only: str | None) -> int:
    found = files.find_files(paths)
    replay = _Replay(_endpoints(dict(environ), [only] if only else SIGNALS), optional_metrics=only is None)
    with terminal.progress("Sending", files.total_bytes(found)) as advance:
        for request in files.read_requests(found, _warn, advance):
            replay.add(request)
    return replay.finish()


def _warn(message: str) -> None:
    terminal.say(message, "warning:", "yellow")


def _endpoints(environ: dict[str, str], signals: Sequence[str]) -> dict[str, Endpoint]:
    # These say where a job's own telemetry goes, and would switch the network off.
    for name in ("OTEL_TORCH_DIR", "OTEL_TRACES_EXPORTER", "OTEL_METRICS_EXPORTER"):
        environ.pop(name, None)
    # With one signal's own endpoint set and no general one, the other signal has nowhere that the user chose.
    chosen = [s for s in signals if any(environ.get(f"OTEL_EXPORTER_OTLP_{p}ENDPOINT") for p in ("", f"{s.upper()}_"))]
    config = _config.load(environ)
    for problem in config.problems:
        if problem.startswith("OTEL_EXPORTER_OTLP") and problem.split()[0].endswith("ENDPOINT"):
            raise CommandError(problem)
        if "OTEL_EXPORTER_OTLP" in problem:
            _warn(problem)
    return {signal: Endpoint(signal, getattr(config, signal).otlp, environ) for signal in chosen or signals}


class _Replay:
    def __init__(self, endpoints: dict[str, Endpoint], optional_metrics: bool) -> None:
        self._endpoints = endpoints
        self._optional_metrics = optional_metrics
        self._sent: Counter[str] = Counter()
        self._rejected: Counter[str] = Counter()
        self._reason = ""
        self._no_metrics: str | None = None
        self._malformed: set[Path] = set()
        self._first_start = float("inf")

    def add(self, request: files.Request) -> None:
        for signal in self._endpoints:
            if not request.body.get(_KEYS[signal]) or (signal == "metrics" and self._no_metrics):
                continue
            try:
                body = {_KEYS[signal]: _with_base64_ids(request.body[_KEYS[signal]])}
                message = ParseDict(body, REQUESTS[signal](), ignore_unknown_fields=True)
            except (ParseError, *MALFORMED) as error:
                if request.path not in self._malformed:
                    self._malformed.add(request.path)
                    why = first_line(str(error), 100)
                    _warn(f"{request.path}: line {request.line} is not valid OTLP ({why}); such lines are skipped.")
                continue
            for piece in _pieces(signal, message):
                self._deliver(signal, piece)

    def _deliver(self, signal: str, message: Any) -> None:
        endpoint = self._endpoints[signal]
        for pause in (*_RETRY_SECONDS, None):
            try:
                rejected, reason = endpoint.export(message)
                break
            except Refused as refusal:
                if refusal.unsupported and signal == "metrics" and self._optional_metrics:
                    self._no_metrics = str(refusal)
                    return
                if refusal.retry_after is None or pause is None:
                    so_far = f" Sent before that: {self._totals()}." if self._sent else ""
                    text = f"cannot send {signal} to {endpoint.shown} ({refusal}); {refusal.fix}.{so_far}"
                    raise CommandError(text, FAILED) from None
                time.sleep(min(max(pause, refusal.retry_after), _LONGEST_RETRY_SECONDS))
        items = [item for group in _groups(signal, message) for item in group]
        if signal == "traces":
            count = len(items)
            self._first_start = min([self._first_start, *(span.start_time_unix_nano for span in items)])
        else:
            count = sum(len(getattr(m, kind).data_points) for m in items if (kind := m.WhichOneof("data")))
        self._sent[signal] += count - rejected
        self._rejected[signal] += rejected
        self._reason = reason or self._reason

    def _totals(self) -> str:
        return " and ".join(
            f"{counted(self._sent[signal], _NOUNS[signal])} to {endpoint.shown}"
            for signal, endpoint in self._endpoints.items()
            if signal in self._sent
        )

    def finish(self) -> int:
        if self._no_metrics:
            shown = self._endpoints["metrics"].shown
            _warn(f"{shown} takes no metrics ({self._no_metrics}), as is normal for Jaeger, so none were sent.")
        if not self._sent:
            what = " or ".join(signal for signal in self._endpoints if not (signal == "metrics" and self._no_metrics))
            raise CommandError(f"found no {what or 'traces'} to send. {files.HOW_TO_RECORD}")
        print(plain(f"Sent {self._totals()}."))
        if self._first_start < float("inf"):
            began = datetime.fromtimestamp(self._first_start / 1e9, timezone.utc)
            print(f"The spans keep their own times: search from {began:%Y-%m-%d %H:%M} UTC.")
        for signal, count in (+self._rejected).items():
            terminal.say(f"the endpoint rejected {counted(count, _NOUNS[signal])}: {self._reason or 'no reason given'}")
        return FAILED if +self._rejected else 0


def _with_base64_ids(node: Any) -> Any:
    """OTLP JSON has hex ids, where protobuf's JSON parser expects base64."""
    for child in node if isinstance(node, list) else node.values():
        if isinstance(child, (list, dict)):
            _with_base64_ids(child)
    for key, size in _ID_BYTES.items():
        if isinstance(node, dict) and node.get(key):
            raw = bytes.fromhex(node[key])
            if len(raw) != size:
                raise ValueError(f"a {key} has {len(raw)} bytes, not {size}")
            node[key] = base64.b64encode(raw).decode()
    return node


def _groups(signal: str, message: Any) -> Iterator[Any]:
    """Each scope's list of spans or metrics."""
    items = "spans" if signal == "traces" else "metrics"
    for resource in getattr(message, f"resource_{items}"):
        for scope in getattr(resource, f"scope_{items}"):
            yield getattr(scope, items)


def _pieces(signal: str, message: Any) -> Iterator[Any]:
    """The request, in halves until each is small enough or holds one item."""
    count = sum(len(items) for items in _groups(signal, message))
    if count < 2 or message.ByteSize() <= MAX_REQUEST_BYTES:
        if count:
            yield message
        return
    second = REQUESTS[signal].FromString(message.SerializeToString())
    left = count // 2
    for head, tail in zip(_groups(signal, message), _groups(signal, second), strict=True):
        cut = min(left, len(head))
        del head[cut:], tail[:cut]
        left -= cut
    yield from _pieces(signal, message)
    yield from _pieces(signal, second)

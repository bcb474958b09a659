"""`otel-torch send`."""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.json_format import ParseDict, ParseError

from otel_torch._base.wording import counted, first_line, plain
from otel_torch._commands import FAILED, CommandError
from otel_torch._otlp import messages
from otel_torch._otlp.client import RETRY_SECONDS, Client
from otel_torch._otlp.refusal import Refused
from otel_torch._report.read import files
from otel_torch._report.read.errors import HOW_TO_RECORD
from otel_torch._report.read.otlp import MALFORMED
from otel_torch._report.show import terminal
from otel_torch._settings import endpoint
from otel_torch._settings.values import Reader

_RETRY_SECONDS = RETRY_SECONDS
_KEYS = {"traces": "resourceSpans", "metrics": "resourceMetrics"}
_ID_BYTES = {"traceId": 16, "spanId": 8, "parentSpanId": 8}


def send(paths: Sequence[Path], environ: Mapping[str, str], only: str | None) -> int:
    """It follows the `OTEL_EXPORTER_OTLP_*` variables for headers, certificates, timeout and compression.

    Spans keep their ids and times, so widen Jaeger's lookback to the time that `send` prints. Metrics are skipped
    with a warning if the server takes none, and Prometheus sees only their final values. A busy server is retried
    five times.
    """
    found = files.find_files(paths)
    replay = _Replay(
        clients_for(environ, [only] if only else endpoint.SIGNALS, _RETRY_SECONDS), optional_metrics=only is None
    )
    with closing(replay), terminal.progress("Sending", files.total_bytes(found)) as advance:
        for request in files.read_requests(found, _warn, advance):
            replay.add(request)
    return replay.finish()


def _warn(message: str) -> None:
    terminal.say(message, "warning:", "yellow")


def clients_for(environ: Mapping[str, str], signals: Sequence[str], pauses: Sequence[float]) -> dict[str, Client]:
    env, clients = Reader(environ), {}
    # With one signal's own endpoint set and no general one, the other signal has nowhere that the user chose.
    for signal in [signal for signal in signals if endpoint.is_set(env, signal)] or signals:
        if (otlp := endpoint.parse(env, signal)) is None:
            raise CommandError(env.problems[-1])
        clients[signal] = Client(otlp, pauses)
    for problem in dict.fromkeys(env.problems):
        _warn(problem)
    return clients


class _Replay:
    def __init__(self, clients: dict[str, Client], optional_metrics: bool) -> None:
        self._clients = clients
        self._optional_metrics = optional_metrics
        self._sent: Counter[str] = Counter()
        self._rejected: Counter[str] = Counter()
        self._reason = ""
        self._no_metrics: str | None = None
        self._malformed: set[Path] = set()
        self._first_start = float("inf")

    def add(self, request: files.Request) -> None:
        for signal in self._clients:
            if _KEYS[signal] not in request.body or (signal == "metrics" and self._no_metrics):
                continue
            try:
                body = {_KEYS[signal]: _with_base64_ids(msgspec.json.decode(request.body[_KEYS[signal]]) or [])}
                message = ParseDict(body, messages.REQUESTS[signal](), ignore_unknown_fields=True)
            except (ParseError, *MALFORMED) as error:
                if request.path not in self._malformed:
                    self._malformed.add(request.path)
                    why = first_line(str(error), 100)
                    _warn(f"{request.path}: line {request.line} is not valid OTLP ({why}); such lines are skipped.")
                continue
            for piece in messages.pieces(signal, message):
                self._deliver(signal, piece)

    def _deliver(self, signal: str, message: Any) -> None:
        client = self._clients[signal]
        try:
            receipt = client.export(message)
        except Refused as refusal:
            if refusal.unsupported and signal == "metrics" and self._optional_metrics:
                self._no_metrics = str(refusal)
                return
            so_far = f" Sent before that: {self._totals()}." if self._sent else ""
            text = f"cannot send {signal} to {client.otlp.shown} ({refusal}); {refusal.fix}.{so_far}"
            raise CommandError(text, FAILED) from None
        if signal == "traces":
            starts = (span.start_time_unix_nano for spans in messages.groups(signal, message) for span in spans)
            self._first_start = min([self._first_start, *starts])
        self._sent[signal] += receipt.accepted
        self._rejected[signal] += receipt.rejected
        self._reason = receipt.reason or self._reason

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def _totals(self) -> str:
        return " and ".join(
            f"{counted(self._sent[signal], messages.NOUNS[signal])} to {client.otlp.shown}"
            for signal, client in self._clients.items()
            if signal in self._sent
        )

    def finish(self) -> int:
        if self._no_metrics:
            shown = self._clients["metrics"].otlp.shown
            _warn(f"{shown} takes no metrics ({self._no_metrics}), as is normal for Jaeger, so none were sent.")
        if not self._sent:
            what = " or ".join(signal for signal in self._clients if not (signal == "metrics" and self._no_metrics))
            raise CommandError(f"found no {what or 'traces'} to send. {HOW_TO_RECORD}")
        print(plain(f"Sent {self._totals()}."))
        if self._first_start < float("inf"):
            began = datetime.fromtimestamp(self._first_start / 1e9, timezone.utc)
            print(f"The spans keep their own times: search from {began:%Y-%m-%d %H:%M} UTC.")
        for signal, count in (+self._rejected).items():
            terminal.say(
                f"the endpoint rejected {counted(count, messages.NOUNS[signal])}: {self._reason or 'no reason given'}"
            )
        if self._reason and not +self._rejected:
            _warn(f"the endpoint took everything, and says: {self._reason}")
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

"""Hands ready-made OTLP requests to an endpoint, and says why it refused.

The SDK's exporters take only their own span objects, and report no more than success or failure.
"""

from __future__ import annotations

import base64
import gzip
import http.client
import importlib
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

from otel_torch import __version__, _config
from otel_torch.report.wording import first_line

SIGNALS = ("traces", "metrics")
REQUESTS: dict[str, Any] = {
    "traces": trace_service_pb2.ExportTraceServiceRequest,
    "metrics": metrics_service_pb2.ExportMetricsServiceRequest,
}
_RESPONSES: dict[str, Any] = {
    "traces": trace_service_pb2.ExportTraceServiceResponse,
    "metrics": metrics_service_pb2.ExportMetricsServiceResponse,
}
_STUBS = {
    "traces": ("trace.v1.trace_service_pb2_grpc", "TraceServiceStub"),
    "metrics": ("metrics.v1.metrics_service_pb2_grpc", "MetricsServiceStub"),
}
_CREDENTIALS = "set the credentials in OTEL_EXPORTER_OTLP_HEADERS, as in authorization=Bearer%20TOKEN"
_TLS = "check the scheme (http or https), and name the server's CA file in OTEL_EXPORTER_OTLP_CERTIFICATE"


class Refused(Exception):
    def __init__(self, cause: str, fix: str, *, retry_after: float | None = None, unsupported: bool = False) -> None:
        super().__init__(cause)
        self.fix = fix
        self.retry_after = retry_after  # None if trying again is of no use.
        self.unsupported = unsupported  # The server is there, and has no such signal.


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the credentials to another host, and lose the body."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class Endpoint:
    def __init__(self, signal: str, otlp: _config.Otlp, environ: Mapping[str, str]) -> None:
        self.shown = otlp.shown
        self._signal = signal
        self._otlp = otlp
        self._url = urlsplit(otlp.endpoint)
        self._environ = environ
        self._timeout = 10.0
        with suppress(ValueError):  # Python's exporters read this variable as seconds.
            self._timeout = min(_config.parse_duration(self._setting("TIMEOUT") or ""), 3600)
        self._client: Any = None

    def export(self, request: Any) -> tuple[int, str]:
        """How many items the server rejected, and its reason. Raises Refused if it took none."""
        try:
            response = self._over_grpc(request) if self._otlp.protocol == _config.GRPC else self._over_http(request)
        except (OSError, http.client.HTTPException, ValueError) as error:
            reason = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(reason, (ssl.SSLError, FileNotFoundError)):
                raise Refused(self._safe(reason), _TLS) from None
            dropped = isinstance(reason, ConnectionResetError)
            raise Refused(self._safe(reason), self._otlp.advice, retry_after=0 if dropped else None) from None
        partial = response.partial_success
        rejected = partial.rejected_spans if self._signal == "traces" else partial.rejected_data_points
        return rejected, self._safe(partial.error_message)

    def _setting(self, name: str) -> str | None:
        for variable in (f"OTEL_EXPORTER_OTLP_{self._signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}"):
            if value := _config.unquote(self._environ.get(variable, "")):
                return value
        return None

    def _safe(self, cause: object) -> str:
        text = str(cause)
        for secret in filter(None, (*self._otlp.headers.values(), self._url.password, self._url.query)):
            text = text.replace(secret, "***")
        return first_line(text, 300)

    def _over_http(self, request: Any) -> Any:
        if self._client is None:
            handlers: list[urllib.request.BaseHandler] = [_NoRedirects()]
            if self._url.scheme == "https":
                context = ssl.create_default_context(cafile=self._setting("CERTIFICATE"))
                if certificate := self._setting("CLIENT_CERTIFICATE"):
                    context.load_cert_chain(certificate, self._setting("CLIENT_KEY"))
                handlers.append(urllib.request.HTTPSHandler(context=context))
            self._client = urllib.request.build_opener(*handlers)
        body = request.SerializeToString()
        headers = {"content-type": "application/x-protobuf", "user-agent": f"otel-torch/{__version__}"}
        if (self._setting("COMPRESSION") or "").lower() == "gzip":
            body, headers["content-encoding"] = gzip.compress(body), "gzip"
        login, _, host = self._url.netloc.rpartition("@")
        if login:
            headers["authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        post = urllib.request.Request(self._url._replace(netloc=host).geturl(), body, {**headers, **self._otlp.headers})
        try:
            with self._client.open(post, timeout=self._timeout) as reply:
                kind, answer = reply.headers.get_content_type(), reply.read(2**20)
        except urllib.error.HTTPError as error:
            with error:
                wait = error.headers.get("Retry-After", "")
                raise Refused(
                    self._safe(f"HTTP {error.code} {error.reason}"),
                    _CREDENTIALS if error.code in (401, 403) else self._otlp.advice,
                    retry_after=(int(wait) if wait.isdecimal() else 0) if error.code in (429, 502, 503, 504) else None,
                    unsupported=error.code in (404, 405, 501),
                ) from None
        if kind == "text/html" and answer:  # Jaeger's UI port answers every path with its page.
            raise Refused("it answered with a web page", "give the OTLP port, usually 4318, not the port of a UI")
        with suppress(DecodeError):  # Some servers answer in JSON.
            return _RESPONSES[self._signal].FromString(answer)
        return _RESPONSES[self._signal]()

    def _over_grpc(self, request: Any) -> Any:
        import grpc

        if self._client is None:
            target = self._url.netloc.rpartition("@")[2]
            if self._url.scheme == "https":
                paths = map(self._setting, ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
                keys = grpc.ssl_channel_credentials(*(Path(path).read_bytes() if path else None for path in paths))
                channel = grpc.secure_channel(target, keys)
            else:
                channel = grpc.insecure_channel(target)
            module, stub = _STUBS[self._signal]
            self._client = getattr(importlib.import_module(f"opentelemetry.proto.collector.{module}"), stub)(channel)
        try:
            return self._client.Export(request, timeout=self._timeout, metadata=tuple(self._otlp.headers.items()))
        except grpc.RpcError as error:
            code, details = error.code().name, error.details() or ""
            busy = code in ("RESOURCE_EXHAUSTED", "ABORTED") or (code == "UNAVAILABLE" and "connect" not in details)
            raise Refused(
                self._safe(f"{code}: {details}"),
                _CREDENTIALS if code in ("UNAUTHENTICATED", "PERMISSION_DENIED") else self._otlp.advice,
                retry_after=0 if busy else None,
                unsupported=code == "UNIMPLEMENTED",
            ) from None

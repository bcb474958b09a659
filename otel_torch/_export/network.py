"""The SDK's OTLP exporters, kept away from the job's logging and its random stream."""

import encodings.idna  # noqa: F401  Imported now: a fork during a late import would leave its lock held.
import importlib
import logging
import netrc  # noqa: F401  As above, for `requests`.
import random
import re
import sys
import threading
from typing import Any
from urllib.parse import urlsplit

from otel_torch._config import GRPC, Otlp
from otel_torch._patch import Patches
from otel_torch._text import clean
from otel_torch._torch.invisible import hide_all

_MODULES = {"traces": ("trace_exporter", "OTLPSpanExporter"), "metrics": ("metric_exporter", "OTLPMetricExporter")}
_JITTER_MODULES = ("opentelemetry.exporter.otlp.common.http", "opentelemetry.exporter.otlp.proto.grpc.exporter")
# The gist of the exporters' log lines, the most telling first.
_CAUSES = (r"\[Errno -?\d+\] ([^\"')]+)", r"code: (\d+, reason: .*)", r"Transient error (.*) encountered")
_LOGGERS = ("opentelemetry.util.re", "urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry")


class ExportFailed(Exception):
    pass


class _Ours(threading.local):
    exporter: "NetworkExporter | None" = None  # Set while this thread is inside one of our exporters.


_ours = _Ours()


class _Jitter:
    """Stands in for the `random` module, from which the exporters draw on every request."""

    def __init__(self) -> None:
        self._private = random.Random()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._private if _ours.exporter else random, name)


def _capture(record: logging.LogRecord) -> bool:
    """A log filter. The exporters log each retry, and the header parser logs header values."""
    exporter = _ours.exporter
    if exporter is not None and record.levelno >= logging.WARNING and ".exporter." in record.name:
        exporter.cause = exporter.cause or record.getMessage()
    return exporter is None


class NetworkExporter:
    def __init__(self, signal: str, otlp: Otlp, patches: Patches) -> None:
        self._otlp = otlp
        self.cause: str | None = None
        module, name = _MODULES[signal]
        transport = "grpc" if otlp.protocol == GRPC else "http"
        module = f"opentelemetry.exporter.otlp.proto.{transport}.{module}"
        self._make = getattr(importlib.import_module(module), name)
        self._exporter: Any = None
        hide_all(_capture, _Jitter.__getattr__)  # The job's own requests and exporters run these too.
        for name in (module, *_JITTER_MODULES, *_LOGGERS):
            logger = logging.getLogger(name)
            logger.addFilter(_capture)
            patches.on_undo(lambda logger=logger: logger.removeFilter(_capture))  # type: ignore[misc]
        for name in _JITTER_MODULES:
            if getattr(sys.modules.get(name), "random", None) is random:
                patches.replace(sys.modules[name], "random", _Jitter())

    def __call__(self, batch: Any) -> None:
        _ours.exporter, self.cause = self, None
        try:
            # Made on first use, so that a process with nothing to say opens no channel.
            self._exporter = self._exporter or self._make(
                endpoint=self._otlp.endpoint, headers=dict(self._otlp.headers)
            )
            if self._exporter.export(batch).name != "SUCCESS":
                raise ExportFailed(self.cause or "the export failed")
        finally:
            _ours.exporter = None

    def close(self) -> None:
        if self._exporter is not None:
            self._exporter.shutdown()

    def explain(self, fallback: str) -> str:
        """Why the latest export is failing, with nothing secret in it."""
        text = self.cause or fallback
        text = next((match[1] for pattern in _CAUSES if (match := re.search(pattern, text))), text)
        parts = urlsplit(self._otlp.endpoint)
        for secret in filter(None, (*self._otlp.headers.values(), parts.password, parts.query)):
            text = text.replace(secret, "***")
        return clean(text, 400)

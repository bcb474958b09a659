"""What the .pth file imports. It waits for `import torch`, and loads nothing else until then."""

from __future__ import annotations

import os
import sys

from otel_torch._imports import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from otel_torch._runtime import Runtime

_cancels: list[Callable[[], None]] = []


def from_environment() -> None:
    # A .pth file runs twice in a virtual environment.
    if not _cancels:
        _once_torch_is_imported(_start_from_environment)


def from_call(tracer_provider: TracerProvider | None, meter_provider: MeterProvider | None) -> None:
    def start() -> None:
        from otel_torch import _runtime

        _runtime.start(tracer_provider, meter_provider, use_globals=True)

    # The call supersedes the variable, so that no pipeline is built only to be replaced.
    _cancel()
    _once_torch_is_imported(start)


def stop() -> None:
    _cancel()
    runtime: Runtime | None = getattr(sys.modules.get("otel_torch._runtime"), "current", None)
    if runtime is not None:
        runtime.stop()


def _cancel() -> None:
    while _cancels:
        _cancels.pop()()


def _start_from_environment() -> None:
    from otel_torch._config import parse_switch, unquote
    from otel_torch._guard import warn_once

    value = unquote(os.environ.get("OTEL_TORCH_ENABLED", "1"))
    try:
        enabled = parse_switch(value)
    except ValueError as error:
        warn_once("enabled", f"OTEL_TORCH_ENABLED={value!r} is not {error}; the plugin stays off")
        return
    if enabled:
        from otel_torch import _runtime

        _runtime.start(None, None, use_globals=False)


def _once_torch_is_imported(start: Callable[[], None]) -> None:
    def guarded(torch: object) -> None:
        from otel_torch._guard import Guard

        with Guard("starting", "there is no telemetry"):
            start()

    _cancels.append(when_imported("torch", guarded))

"""Which providers the application has given us. This imports no SDK."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from opentelemetry import trace

from otel_torch._base.guard import warn_once

if TYPE_CHECKING:
    from opentelemetry import metrics


class Providers(NamedTuple):
    """None means that the signal goes through our own pipeline."""

    tracer: trace.TracerProvider | None = None
    meter: metrics.MeterProvider | None = None

    @classmethod
    def checked(cls, tracer: trace.TracerProvider | None, meter: metrics.MeterProvider | None) -> Providers:
        def usable(provider: object, parameter: str, method: str) -> bool:
            if provider is not None and not hasattr(provider, method):
                kind = type(provider).__name__
                warn_once(
                    parameter, f"instrument({parameter}=...) got a {kind}, which has no {method}(); it is ignored"
                )
            return hasattr(provider, method)

        return cls(
            tracer if usable(tracer, "tracer_provider", "get_tracer") else None,
            meter if usable(meter, "meter_provider", "get_meter") else None,
        )

    def or_globals(self) -> Providers:
        from opentelemetry import metrics

        tracer, meter = trace.get_tracer_provider(), metrics.get_meter_provider()
        # Until the application sets one, the API returns a placeholder, which cannot be flushed.
        return Providers(
            self.tracer or (tracer if hasattr(tracer, "force_flush") else None),
            self.meter or (meter if hasattr(meter, "force_flush") else None),
        )

"""Every use of a private name of OpenTelemetry or logfire, and what differs between SDK 1.27 and the newest.

Importing this module loads only the API of traces.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from opentelemetry import context, trace

from otel_torch._base.interruptions import suppress

if TYPE_CHECKING:
    from opentelemetry import metrics

_SUPPRESS = context._SUPPRESS_INSTRUMENTATION_KEY
# Where the API's proxy and logfire's keep the tracer that they pass calls on to.
_INNER_TRACER = ("_real_tracer", "tracer")


def no_exemplar() -> dict[str, Any]:
    """For `record`, `add` and `Observation`. SDK 1.27 has neither exemplars nor this argument.

    With no span in the context the SDK takes no exemplar, for which it would draw from `random`.
    """
    from opentelemetry.metrics import Observation

    return {"context": context.Context({"otel_torch": True})} if hasattr(Observation, "context") else {}


def is_suppressed() -> bool:
    """Whether the application has switched instrumentation off here. The SDK's tracer does not check."""
    return any(context.get_value(key) for key in (_SUPPRESS, "suppress_instrumentation"))


@contextmanager
def suppressed() -> Iterator[None]:
    """Keeps HTTP and gRPC instrumentations from tracing our own requests."""
    token = context.attach(context.set_value(_SUPPRESS, True))
    try:
        yield
    finally:
        context.detach(token)


def detach(token: Any) -> None:
    """For the job's threads. The API's own would also swallow what a signal's handler raises in it."""
    with suppress(ValueError, RuntimeError):  # The token is from another context, or has been used.
        context._RUNTIME_CONTEXT.detach(token)


def steered(tracer: Any, ids: object, wrap_sampler: Callable[[Any], object]) -> trace.Tracer | None:
    """A copy of the tracer that takes its ids and its sampling from us, or None if it is not built on the SDK's.

    Being a copy, it leaves the provider and its other tracers as they are.
    """
    if hasattr(tracer, "id_generator") and hasattr(tracer, "sampler"):
        changes = {"id_generator": ids, "sampler": wrap_sampler(tracer.sampler)}
    else:
        name = next((name for name in _INNER_TRACER if isinstance(getattr(tracer, name, None), trace.Tracer)), None)
        if name is None or (inner := steered(getattr(tracer, name), ids, wrap_sampler)) is None:
            return None
        changes = {name: inner}
    copied: trace.Tracer = copy.copy(tracer)
    vars(copied).update(changes)
    return copied


def private_tracer_provider() -> Any:
    """An SDK provider that does nothing by itself at exit or at a fork."""
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider

    class Private(TracerProvider):
        def _handle_fork(self) -> None:
            """A forked child abandons this provider. The SDK would run resource detectors on new threads."""

    return Private(resource=Resource.get_empty(), shutdown_on_exit=False)


def has_shut_down(provider: object) -> bool:
    return getattr(provider, "_shutdown", False) is True


def create_histogram(
    provider: Any, meter: "metrics.Meter", name: str, unit: str, description: str, bounds: tuple[float, ...]
) -> "metrics.Histogram":
    """A histogram with these buckets, unless the application has chosen others for it."""
    from opentelemetry.metrics import Meter

    if "explicit_bucket_boundaries_advisory" in inspect.signature(Meter.create_histogram).parameters:
        return meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=list(bounds))
    # Before SDK 1.30 only a view can choose them, and the default ones put every wait under 5 seconds together.
    histogram: Any = meter.create_histogram(name, unit, description)
    settings = getattr(provider, "_sdk_config", None)
    if settings is not None and not any(view._match(histogram) for view in settings.views):
        from opentelemetry.sdk.metrics.view import ExplicitBucketHistogramAggregation, View

        buckets = ExplicitBucketHistogramAggregation(bounds)
        settings.views = (*settings.views, View(instrument_name=name, meter_name=meter.name, aggregation=buckets))
    return cast("metrics.Histogram", histogram)
